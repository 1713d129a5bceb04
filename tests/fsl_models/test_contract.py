"""Properties that every registered backbone and head must have."""

import pytest
import safetensors.torch
import torch

from fsl_models import HEADS
from pipeline.models.factory import copy_state_dict
from tests.fsl_models.contract_cases import (
    IMAGES,
    LABELS,
    QUERIES,
    QUERY_LABELS,
    SUPPORT,
    WAY,
    create_case_model,
    create_images,
    get_case_entry,
    parametrize_heads,
    parametrize_heads_and_backbones,
    parametrize_precisions,
)
from tests.support import create_test_model


@torch.no_grad()
def adapt_to_images(model, support=SUPPORT, labels=LABELS):
    return model.eval().adapt(model.embed(support).as_support, labels, int(labels.max()) + 1)


@torch.no_grad()
def score_images(model, state, queries=QUERIES):
    return model.score(state, model.embed(queries).as_query)


def compute_loss(model, inputs=IMAGES):
    return model.loss(inputs, LABELS, QUERY_LABELS, WAY)


@parametrize_heads_and_backbones
@parametrize_precisions
def test_prediction_is_independent_of_other_queries(case, precision):
    model = create_case_model(case, precision=precision)
    state = adapt_to_images(model)
    batched = score_images(model, state)
    individual = torch.cat([score_images(model, state, query[None]) for query in QUERIES])
    with_distractors = score_images(model, state, torch.cat([QUERIES, 5 * SUPPORT]).flip(0)).flip(0)
    assert batched.shape == (len(QUERIES), WAY)
    assert all(tensor.isfinite().all() for tensor in state)
    torch.testing.assert_close(batched.exp().sum(1), torch.ones(len(QUERIES)))
    # The comparisons below are meaningful only if predictions vary by more than the tolerance.
    assert batched.std(0).max() > 1e-3
    tolerance = {"atol": 1e-4 if precision == "fp32" else 0.06, "rtol": 1e-4}
    torch.testing.assert_close(individual, batched, **tolerance)
    torch.testing.assert_close(with_distractors[: len(QUERIES)], batched, **tolerance)


@parametrize_heads_and_backbones
def test_prediction_is_independent_of_support_order_and_class_order(case):
    """The registry declares the exceptions, which are checked to be real."""
    model, support, queries = create_case_model(case).double(), SUPPORT.double(), QUERIES.double()
    image_order, class_order = torch.tensor([4, 2, 0, 5, 1, 3]), torch.tensor([1, 2, 0])
    expected = score_images(model, adapt_to_images(model, support), queries)
    if (entry := get_case_entry(case)).depends_on_support_order:
        state = adapt_to_images(model, support[image_order], LABELS[image_order])
        assert not torch.allclose(score_images(model, state, queries), expected)
        return
    class_order = torch.arange(WAY) if entry.has_fixed_way else class_order
    state = adapt_to_images(model, support[image_order], class_order[LABELS[image_order]])
    torch.testing.assert_close(score_images(model, state, queries)[:, class_order], expected)
    assert expected.std(1).max() > 1e-3


@parametrize_heads_and_backbones
@parametrize_precisions
def test_every_trainable_parameter_gets_a_finite_nonzero_gradient(case, precision):
    model = create_case_model(case, precision=precision)
    compute_loss(model).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            assert parameter.grad is not None and parameter.grad.isfinite().all(), name
            # A bias can cancel out, in a distance or in a following batch norm.
            assert parameter.grad.any() or name.endswith("bias"), name


@parametrize_heads
def test_saved_weights_work_at_another_way_shot_and_image_size(case):
    model = create_case_model(case)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    compute_loss(model).backward()
    optimizer.step()
    loaded_model = create_case_model(case)
    serialized = safetensors.torch.save(copy_state_dict(model))
    loaded_model.load_state_dict(safetensors.torch.load(serialized))
    way = model.fixed_way or 7
    images, labels = create_images(9, size=33), torch.arange(7) % way
    expected, actual = (
        score_images(m, adapt_to_images(m, images[:7], labels), images[7:])
        for m in (model, loaded_model)
    )
    assert expected.shape == (2, way) and expected.isfinite().all()
    assert torch.equal(actual, expected)


@parametrize_heads
def test_evaluation_does_not_modify_model_and_works_in_inference_mode(case):
    model = create_case_model(case)
    initial_state_dict = copy_state_dict(model)
    state = adapt_to_images(model)
    with torch.inference_mode():
        actual = score_images(model, adapt_to_images(model, SUPPORT.clone(), LABELS.clone()))
    torch.testing.assert_close(actual, score_images(model, state))
    torch.testing.assert_close(copy_state_dict(model), initial_state_dict, atol=0, rtol=0)
    assert not any(tensor.requires_grad for tensor in state)
    metrics = model.diagnostics(state)
    assert metrics and torch.tensor(list(metrics.values())).isfinite().all()


@parametrize_heads
def test_score_is_differentiable_with_respect_to_last_feature_map(case):
    """Grad-CAM requires this gradient."""
    model, backbone_outputs = create_case_model(case), []
    state = adapt_to_images(model)
    model.backbone.register_forward_hook(lambda _, __, output: backbone_outputs.append(output[-1]))
    scores = model.score(state, model.embed(QUERIES.clone().requires_grad_()).as_query)
    (gradient,) = torch.autograd.grad(scores[0, 1], backbone_outputs[-1])
    assert gradient[0].any() and not gradient[1:].any()
    torch.testing.assert_close(scores, score_images(model, state), atol=1e-4, rtol=0)


@parametrize_heads_and_backbones
def test_all_zero_features_give_finite_scores(case):
    model, zero_images = create_case_model(case), torch.zeros_like(SUPPORT)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.reset_running_stats()
    assert score_images(model, adapt_to_images(model, zero_images), zero_images).isfinite().all()


@parametrize_heads
def test_nan_weights_give_non_finite_loss_without_raising(case):
    model = create_case_model(case)
    next(model.backbone.parameters()).data.fill_(torch.nan)
    assert not compute_loss(model).isfinite()


@pytest.mark.parametrize("case", [n for n, entry in HEADS.items() if not entry.adapts_backbone])
def test_frozen_backbone_is_unchanged_and_its_feature_maps_replace_images(case):
    model = create_test_model(head=case, layers=2, frozen=True).train()
    initial_state_dict = copy_state_dict(model.backbone)
    loss = compute_loss(model)
    assert torch.equal(loss, compute_loss(model, model.backbone(IMAGES, model.layers)))
    loss.backward()
    torch.testing.assert_close(copy_state_dict(model.backbone), initial_state_dict, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in model.backbone.parameters())


def test_mirror_does_not_affect_training_and_makes_predictions_flip_invariant():
    models = [create_case_model("lmpnet", mirror=mirror) for mirror in (True, False)]
    assert torch.equal(*(compute_loss(model) for model in models))
    for model, is_invariant in zip(models, (True, False), strict=True):
        state = adapt_to_images(model)
        difference = score_images(model, state) - score_images(model, state, QUERIES.flip(3))
        assert (difference.abs().max() < 1e-4) == is_invariant
