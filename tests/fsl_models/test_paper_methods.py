"""Compares LMPNet, ProtoNet and layerwise fusion with float64 reference implementations."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fsl_models.heads.best_match import compute_best_matches
from tests.fsl_models.reference_ops import (
    LABELS,
    WAY,
    assert_values_and_gradients_close,
    cosine,
    list_descriptors,
    perturb_parameters,
)
from tests.support import create_test_model


def score_lmpnet(head, class_support, query, *, reduce):
    descriptors = [y for feature_map in class_support for y in list_descriptors(feature_map)]
    biases = torch.zeros(len(head.gates.weight)) if head.gates.bias is None else head.gates.bias
    prototypes = [
        sum(torch.sigmoid(w @ y + b) * y for y in descriptors)
        for w, b in zip(head.gates.weight, biases, strict=True)
    ]
    max_cosines = [max(cosine(x, p) for p in prototypes) for x in list_descriptors(query)]
    return sum(max_cosines) / (len(max_cosines) if reduce == "mean" else 1)


def score_protonet(head, class_support, query, *, reduce="mean", distance="squared"):
    prototype = sum(class_support) / len(class_support)
    if distance == "cosine":
        return cosine(query.flatten(), prototype.flatten())
    return -((query - prototype) ** 2).sum() / (query.numel() if reduce == "mean" else 1)


def compute_reference_probabilities(score_class, head, features):
    """Return probabilities [queries, way], given the support's `features`, then the queries'."""
    support, queries = features[: len(LABELS)], features[len(LABELS) :]
    scores = [
        torch.stack([score_class(head, support[label == LABELS], query) for label in range(WAY)])
        for query in queries
    ]
    return (head.log_scale.exp() * torch.stack(scores)).softmax(1)


def compute_log_probabilities(model, images):
    embedding = model.embed(images)
    state = model.adapt([features[: len(LABELS)] for features in embedding.as_support], LABELS, WAY)
    return model.score(state, [features[len(LABELS) :] for features in embedding.as_query])


@pytest.mark.parametrize(
    ("head_name", "score_options", "other_options"),
    [
        ("lmpnet", {"reduce": "mean"}, {}),
        ("lmpnet", {"reduce": "sum"}, {"gates": "paper", "scale": 1, "learn_scale": False}),
        ("protonet", {"reduce": "mean"}, {}),
        ("protonet", {"reduce": "sum"}, {"scale": 0.01}),
        ("protonet", {"distance": "cosine"}, {}),
    ],
)
@pytest.mark.parametrize("weights", [[1], [1, 2, 5]])
def test_heads_and_probability_fusion_match_reference(
    head_name, score_options, other_options, weights
):
    model = create_test_model(
        head=head_name, layers=len(weights), layer_weights=weights, **score_options, **other_options
    ).double()
    images = torch.randn(len(LABELS) + 2, 3, 8, 8, dtype=torch.float64)
    score_class = {"lmpnet": score_lmpnet, "protonet": score_protonet}[head_name]
    score_class = partial(score_class, **score_options)
    layers = zip(weights, model.heads, model.backbone(images, len(weights)), strict=True)
    expected = sum(
        weight / sum(weights) * compute_reference_probabilities(score_class, head, feature_maps)
        for weight, head, feature_maps in layers
    ).log()
    actual = compute_log_probabilities(model, images)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)

    query_labels = torch.tensor([1, 2])
    loss = model.loss(images, LABELS, query_labels, WAY)
    expected_loss = -expected[[0, 1], query_labels].mean()
    torch.testing.assert_close(loss, expected_loss, atol=1e-6, rtol=1e-6)
    parameters = [p for p in model.parameters() if p.requires_grad]
    gradients = (torch.autograd.grad(value, parameters) for value in (loss, expected_loss))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


def test_layerwise_projections_and_learned_weights_match_reference():
    model = create_test_model(backbone="conv3", head="protonet", layers=3, grid=2, projection=2048)
    model = perturb_parameters(model)
    assert [neck.out_channels for neck in model.necks] == [512, 1024, 2048]
    images = torch.randn(len(LABELS) + 2, 3, 16, 16, dtype=torch.float64)
    weights = model.fusion.log_weights.exp()
    expected = 0
    for index, feature_maps in enumerate(model.backbone(images, 3)):
        window_size = feature_maps.shape[2] // 2
        window_means = [
            feature_maps[:, :, y : y + window_size, x : x + window_size].mean((2, 3))
            for y in (0, window_size)
            for x in (0, window_size)
        ]
        projection = model.necks[index].projection
        vectors = torch.cat(window_means, 1) @ projection.weight.T + projection.bias
        probabilities = compute_reference_probabilities(score_protonet, model.heads[index], vectors)
        expected = expected + weights[index] / weights.sum() * probabilities
    actual = compute_log_probabilities(model, images)
    assert_values_and_gradients_close(actual, expected.log(), model)


def test_embedding_fusion_matches_reference():
    options = {"layers": 3, "grid": 1, "projection": 8, "fusion": "embeddings"}
    model = perturb_parameters(create_test_model(backbone="conv3", head="protonet", **options))
    images = torch.randn(len(LABELS) + 2, 3, 16, 16, dtype=torch.float64)
    weights = model.fusion.log_weights.exp()
    layers = zip(weights, model.necks, model.backbone(images, 3), strict=True)
    fused = sum(
        weight / weights.sum() * neck.projection(feature_maps.mean((2, 3)))
        for weight, neck, feature_maps in layers
    )
    expected = compute_reference_probabilities(score_protonet, model.heads[0], fused).log()
    assert_values_and_gradients_close(compute_log_probabilities(model, images), expected, model)


def test_fixed_layer_weights_are_normalized_and_not_trainable():
    fusion = create_test_model(layers=2, layer_weights=[1, 3]).fusion
    assert fusion.get_weights().tolist() == pytest.approx([0.25, 0.75])
    assert not fusion.log_weights.requires_grad
    assert create_test_model(layers=2, layer_weights="learned").fusion.log_weights.requires_grad


@given(st.integers(1, 40), st.floats(-3, 3), st.integers(0, 100))
def test_best_matches_are_exact_in_bf16_with_ties_and_negative_values(prototype_count, shift, seed):
    generator = torch.Generator().manual_seed(seed)
    # With small integers, the products are exact in bf16 and are often tied.
    prototypes = (torch.randn(prototype_count, 3, 2, generator=generator) + shift).round()
    queries = torch.randn(4, 5, 2, generator=generator).round()
    inputs = [tensor.bfloat16().requires_grad_() for tensor in (prototypes, queries)]
    actual = compute_best_matches(*inputs)
    expected = torch.einsum("pwc,ndc->pwnd", *(tensor.double() for tensor in inputs)).amax(0)
    assert torch.equal(actual.double(), expected)
    gradients = (torch.autograd.grad(output.sum(), inputs) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=0.1, rtol=0.02)


def test_prototype_diversity_is_one_minus_mean_pairwise_cosine():
    head = create_test_model().heads[0]
    prototypes = F.normalize(torch.randn(4, 2, 6), dim=2)
    pairs = [(i, j) for i in range(4) for j in range(i)]
    cosines = [cosine(prototypes[i, c], prototypes[j, c]).item() for i, j in pairs for c in (0, 1)]
    diversity = head.diagnostics([prototypes])["prototype_diversity"]
    assert diversity == pytest.approx(1 - sum(cosines) / len(cosines), abs=1e-5)


def test_diversity_penalty_adds_mean_pairwise_cosine_to_loss():
    images = torch.randn(len(LABELS) + 2, 3, 8, 8)
    model, penalized_model = (create_test_model(diversity=weight) for weight in (0, 2))
    state = model.adapt([model.embed(images).as_support[0][: len(LABELS)]], LABELS, WAY)
    mean_cosine = 1 - model.diagnostics(state)["prototype_diversity/block4"]
    loss, penalized_loss = (
        m.loss(images, LABELS, LABELS[:2], WAY).item() for m in (model, penalized_model)
    )
    assert mean_cosine > 0.01
    assert penalized_loss - loss == pytest.approx(2 * mean_cosine, abs=1e-5)
