"""Compares DeepBDC, MCL, SNAIL, MTL, the Meta-Learner LSTM and the two approximated methods with
float64 reference implementations of their equations."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from fsl_models import ModelError
from fsl_models.heads.snail import AttentionBlock
from fsl_models.meta_lstm import encode_magnitude_and_sign
from pipeline.schemas.config import SCHEMA
from search_spaces import SpaceError, load_space
from tests.fsl_models.reference_ops import (
    LABELS,
    WAY,
    assert_values_and_gradients_close,
    batch_norm,
    conv2d,
    cosine,
    list_descriptors,
    max_pool,
    perturb_parameters,
)
from tests.support import create_test_model

QUERY_LABELS = torch.tensor([1, 0, 2, 0])


def create_feature_maps(count):
    return torch.randn(count, 6, 2, 3, dtype=torch.float64, requires_grad=True)


def normalize_vector(vector):
    return vector / vector.norm()


def select_class(values, label, labels=LABELS):
    return torch.stack([value for value, y in zip(values, labels, strict=True) if y == label])


def compute_bdc_vectors(head, feature_maps):
    if isinstance(head.reduction, torch.nn.Sequential):
        convolution, norm, _ = head.reduction
        feature_maps = batch_norm(conv2d(feature_maps, convolution.weight), norm).relu()
    vectors = []
    for channels in feature_maps.flatten(2):
        size, position_count = channels.shape
        temperature = (head.log_temperature + math.log(1 / (2 * position_count))).exp()
        matrix = (temperature * (channels[:, None] - channels).square().sum(2) + 1e-5).sqrt()
        matrix = matrix - matrix.mean(0) - matrix.mean(1, keepdim=True) + matrix.mean()
        vectors.append(torch.cat([matrix[row, row:] for row in range(size)]))
    return vectors


def compute_deepbdc_logits(head, support, query):
    vectors, (point,) = compute_bdc_vectors(head, support), compute_bdc_vectors(head, query[None])
    means = torch.stack([select_class(vectors, label).mean(0) for label in range(WAY)])
    return -head.log_scale.exp() * (point - means).square().mean(1)


def compute_mcl_logits(head, support, query):
    """Invert the matrix of the whole graph, as the paper does."""
    class_maps = [select_class(support, label).mean(0) for label in range(WAY)]
    nodes = [y for class_map in class_maps for y in list_descriptors(class_map)]
    cosines = torch.stack([cosine(x, y) for x in list_descriptors(query) for y in nodes])
    cosines, scale = cosines.view(-1, len(nodes)), head.log_scale.exp()
    transitions = cosines.new_zeros(sum(cosines.shape), sum(cosines.shape))
    transitions[: len(nodes), len(nodes) :] = (scale * cosines).softmax(1).T
    transitions[len(nodes) :, : len(nodes)] = (scale / 2 * cosines.T).softmax(1).T
    identity = torch.eye(len(transitions), dtype=torch.float64)
    centrality = (torch.linalg.inv(identity - 0.5 * transitions) - identity).sum(1)[: len(nodes)]
    return (centrality / centrality.sum()).view(WAY, -1).sum(1).log()


def compute_snail_logits(head, support, query):
    """Run the whole sequence, of the support and this one query."""
    labels = torch.cat([F.one_hot(LABELS, WAY), torch.zeros(1, WAY)]).double()
    items = torch.cat([torch.cat([support, query[None]]).mean((2, 3)), labels], 1)
    for block in head.blocks:
        if isinstance(block, AttentionBlock):
            mask = torch.ones(len(items), len(items), dtype=torch.bool).tril()
            mask[-1, -1] = False
            projections = (layer(items) for layer in (block.query, block.key, block.value))
            features = F.scaled_dot_product_attention(*projections, attn_mask=mask)
        else:
            kernel = torch.stack([block.earlier.weight, block.current.weight], 2)
            padded = F.pad(items.T, (block.dilation, 0))
            outputs = F.conv1d(padded, kernel, block.current.bias, dilation=block.dilation).T
            features = outputs[:, :128].tanh() * outputs[:, 128:].sigmoid()
        items = torch.cat([items, features], 1)
    return head.log_scale.exp() * head.readout(items[-1])


def compute_balanced_loss(logits, labels):
    """Return the sum over classes of the mean cross-entropy."""
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (losses / labels.bincount()[labels]).sum()


def compute_mtl_logits(head, support, query, labels=LABELS):
    vectors, scale = (
        torch.stack([normalize_vector(x.flatten()) for x in support]),
        head.log_scale.exp(),
    )
    weights = vectors.new_zeros(int(labels.max()) + 1, vectors.shape[1], requires_grad=True)
    for _ in range(head.inner_steps):
        loss = compute_balanced_loss(vectors @ weights.T, labels)
        (gradient,) = torch.autograd.grad(loss, weights, create_graph=True)
        weights = weights - head.inner_lr * gradient
    return scale * weights @ normalize_vector(query.flatten())


def lift_to_sphere(head, feature_map):
    return normalize_vector(head.lift.weight @ normalize_vector(feature_map.mean((1, 2))))


def compute_shot_free_logits(head, support, query):
    points = torch.stack([lift_to_sphere(head, feature_map) for feature_map in support])

    def compute_logits(inputs, prototypes):
        squared_distances = (inputs[:, None] - F.normalize(prototypes)).square().sum(2)
        return -head.log_scale.exp() / 2 * squared_distances

    prototypes = F.normalize(torch.stack([select_class(points, k).mean(0) for k in range(WAY)]))
    for _ in range(head.inner_steps):
        loss = compute_balanced_loss(compute_logits(points, prototypes), LABELS)
        (gradient,) = torch.autograd.grad(loss, prototypes, create_graph=True)
        prototypes = F.normalize(prototypes - head.inner_lr * gradient)
    return compute_logits(lift_to_sphere(head, query)[None], prototypes)[0]


def merge_gaussians(head, feature_maps):
    vectors = feature_maps.mean((2, 3))
    means, variances = head.mean(vectors), head.variance(vectors).exp().log1p() + 0.01
    total_precision = (1 / variances).sum(0)
    mean = (means / variances).sum(0) / total_precision
    return Normal(mean, (len(vectors) / total_precision).sqrt())


def compute_variational_logits(head, support, query):
    point = head.mean(query.mean((1, 2)))
    classes = [merge_gaussians(head, select_class(support, label)) for label in range(WAY)]
    return head.log_scale.exp() * torch.stack([c.log_prob(point).mean() for c in classes])


@pytest.mark.parametrize(
    ("options", "compute_logits"),
    [
        ({"head": "deepbdc"}, compute_deepbdc_logits),
        ({"head": "deepbdc", "embedding_size": 4}, compute_deepbdc_logits),
        ({"head": "mcl"}, compute_mcl_logits),
        ({"head": "snail"}, compute_snail_logits),
        ({"head": "mtl"}, compute_mtl_logits),
        ({"head": "shot_free", "embedding_size": 9}, compute_shot_free_logits),
        ({"head": "variational", "embedding_size": 4}, compute_variational_logits),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_head_matches_its_reference(options, compute_logits):
    head = perturb_parameters(create_test_model(scale=3, **options).heads[0], 0.3).eval()
    support, queries = create_feature_maps(len(LABELS)), create_feature_maps(2)
    actual = head(head.adapt(head.as_support(support), LABELS, WAY), head.as_query(queries))
    expected = torch.stack([compute_logits(head, support, query) for query in queries])
    assert_values_and_gradients_close(
        actual.log_softmax(1), expected.log_softmax(1), head, support, queries
    )


def test_snail_has_the_papers_blocks_for_a_sequence_of_26():
    blocks = create_test_model(head="snail", way=5, shot=5).heads[0].blocks
    sizes = [b.key.out_features if isinstance(b, AttentionBlock) else b.dilation for b in blocks]
    assert sizes == [64, 2, 4, 8, 16, 32, 256, 2, 4, 8, 16, 32, 512]


def test_shot_free_loss_classifies_each_image_against_all_others():
    model = perturb_parameters(create_test_model(head="shot_free", scale=3), 0.3)
    head, labels = model.heads[0], torch.cat([LABELS, QUERY_LABELS])
    feature_maps = create_feature_maps(len(labels))
    points, losses = torch.stack([lift_to_sphere(head, x) for x in feature_maps]), []
    for index, label in enumerate(labels):
        is_other = torch.arange(len(labels)) != index
        means = [points[is_other & (labels == k)].mean(0) for k in range(WAY)]
        cosines = torch.stack([cosine(points[index], mean) for mean in means])
        losses.append(F.cross_entropy(head.log_scale.exp() * cosines, label))
    actual = model.loss([feature_maps], LABELS, QUERY_LABELS, WAY)
    assert_values_and_gradients_close(actual, torch.stack(losses).mean(), model, feature_maps)


def test_variational_loss_adds_the_kl_divergence():
    model = perturb_parameters(create_test_model(head="variational", kl_weight=0.7), 0.3)
    head, labels = model.heads[0], torch.cat([LABELS, QUERY_LABELS])
    feature_maps = create_feature_maps(len(labels))
    support, queries = feature_maps.split([len(LABELS), len(QUERY_LABELS)])
    logits = torch.stack([compute_variational_logits(head, support, query) for query in queries])
    divergences = [
        kl_divergence(
            merge_gaussians(head, select_class(feature_maps, label, labels)),
            merge_gaussians(head, select_class(support, label)),
        )
        for label in range(WAY)
    ]
    expected = F.cross_entropy(logits, QUERY_LABELS) + 0.7 * torch.stack(divergences).mean()
    actual = model.loss([feature_maps], LABELS, QUERY_LABELS, WAY)
    assert_values_and_gradients_close(actual, expected, model, feature_maps)


def test_mtl_loss_adds_a_task_of_the_hardest_classes():
    model = perturb_parameters(create_test_model(head="mtl", scale=3, inner_steps=2), 0.3)
    labels, feature_maps = torch.arange(7), create_feature_maps(14)
    support, queries = feature_maps.split(7)

    def compute_task_losses(classes):
        task_labels, head = torch.arange(len(classes)), model.heads[0]
        logits = [
            compute_mtl_logits(head, support[classes], q, task_labels) for q in queries[classes]
        ]
        losses = F.cross_entropy(torch.stack(logits), task_labels, reduction="none")
        return dict(zip(classes, losses, strict=True))

    losses = compute_task_losses([0, 2, 4, 6]) | compute_task_losses([1, 3, 5])
    hard_losses = compute_task_losses(sorted(losses, key=losses.get)[-WAY:])
    expected = sum(losses.values()) / 7 + sum(hard_losses.values()) / WAY
    actual = model.loss([feature_maps], labels, labels, 7)
    assert_values_and_gradients_close(actual, expected, model, feature_maps)
    model.uses_hard_tasks = False
    expected = sum(compute_task_losses(list(range(7))).values()) / 7
    torch.testing.assert_close(model.loss([feature_maps], labels, labels, 7), expected)


def test_mtl_scales_and_shifts_a_frozen_backbone():
    model = create_test_model(head="mtl", backbone="conv3", frozen=True)
    model = perturb_parameters(model, 0.3).train()
    images = expected = torch.randn(2, 3, 8, 8, dtype=torch.float64)
    scales, shifts = model.kernel_scales.split([18, 36, 36]), model.bias_shifts.split(6)
    for block, scale, shift in zip(model.backbone.blocks, scales, shifts, strict=True):
        convolved = conv2d(expected, block.conv.weight * scale.view(6, -1, 1, 1))
        expected = max_pool((batch_norm(convolved, block.norm) + shift[:, None, None]).relu())
    assert_values_and_gradients_close(model.run_backbone(images)[0], expected, model)
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())


def encode_scalar(value):
    if abs(value) > math.exp(-10):
        return [math.log(abs(value)) / 10, math.copysign(1, value)]
    return [-1, math.exp(10) * value]


def test_meta_lstm_encodes_small_and_large_values():
    values = [0, 1e-6, -1e-5, 1e-3, -40]
    actual = encode_magnitude_and_sign(torch.tensor(values))
    torch.testing.assert_close(actual, torch.tensor(list(map(encode_scalar, values))))


def compute_learner_logits(model, weights, support, images):
    """Normalize every layer, and center the features, with the statistics of `support`."""
    classifier, *backbone_weights = weights
    features, shot_weights = torch.cat([support, images]), 1 / LABELS.bincount()[LABELS].double()
    for index in range(0, len(backbone_weights), 3):
        kernel, gain, bias = backbone_weights[index : index + 3]
        features = conv2d(features, kernel).movedim(1, 3)
        samples = features[: len(support)].flatten(0, 2)
        features = (features - samples.mean(0)) / (samples.var(0, correction=0) + 1e-5).sqrt()
        features = max_pool((features * gain + bias).movedim(3, 1).relu())
    features = features.mean((2, 3)) / math.sqrt(features.shape[1])
    centered = features[len(support) :] - shot_weights / WAY @ features[: len(support)]
    return model.log_scale.exp() * centered @ classifier.T


def test_meta_lstm_matches_its_reference():
    options = {"backbone": "conv3", "width": 3, "grid": 1, "inner_steps": 3, "scale": 3}
    model = perturb_parameters(create_test_model(head="meta_lstm", **options), 0.3)
    model.classifier.data.normal_()
    images = torch.randn(len(LABELS) + len(QUERY_LABELS), 3, 16, 16, dtype=torch.float64)
    support, queries = images.split([len(LABELS), len(QUERY_LABELS)])
    weights, lstm = [model.classifier, *model.backbone.parameters()], model.lstm
    flat = torch.cat([weight.flatten() for weight in weights])
    hidden = cell = flat.new_zeros(len(flat), 20)
    gate_logits = [flat.new_zeros(len(flat))] * 2
    for _ in range(3):
        leaves = [weight.detach().requires_grad_() for weight in weights]
        loss = compute_balanced_loss(
            compute_learner_logits(model, leaves, support, support), LABELS
        )
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss / WAY, leaves)])
        codes = [encode_scalar(loss.item() / WAY) + encode_scalar(g) for g in gradient.tolist()]
        activations = F.linear(flat.new_tensor(codes), lstm.weight_ih, lstm.bias_ih)
        activations = activations + F.linear(hidden, lstm.weight_hh, lstm.bias_hh)
        input_gate, forget_gate, candidate, output_gate = activations.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        gate_logits = [
            hidden @ model.gates.weight[index]
            + model.weight_coefficients[index] * flat
            + model.recurrent_coefficients[index] * gate_logits[index]
            + model.gates.bias[index]
            for index in range(2)
        ]
        flat = gate_logits[0].sigmoid() * flat - gate_logits[1].sigmoid() * gradient
        parts = flat.split([weight.numel() for weight in weights])
        weights = [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
    expected = F.cross_entropy(
        compute_learner_logits(model, weights, support, queries), QUERY_LABELS
    )
    actual = model.loss(images, LABELS, QUERY_LABELS, WAY)
    assert_values_and_gradients_close(actual, expected, model)


@pytest.mark.parametrize("head", ["meta_lstm", "snail"])
def test_another_way_is_rejected(head):
    model, labels = create_test_model(head=head, grid=1), torch.arange(4)
    with pytest.raises(ModelError, match="exactly 3 classes at a time, but got 4"):
        model.loss(torch.randn(8, 3, 8, 8), labels, labels, 4)
    with pytest.raises(SpaceError, match=r"train\.way must equal eval\.way"):
        load_space(head, SCHEMA, ["eval.way=5", "train.way=10"])


def test_mtl_rejects_a_timm_backbone():
    with pytest.raises(SpaceError, match="does not support the timm backbone"):
        load_space("mtl", SCHEMA, ["model.backbone=timm/resnet18"])
