"""Compares each baseline method with a float64 reference implementation of its equations.

A `compute_*_logits` function returns the logits [way] of one query. A `score_*` function returns
the unscaled score of one query for one class.
"""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from tests.fsl_models.reference_ops import (
    LABELS,
    WAY,
    assert_values_and_gradients_close,
    batch_norm,
    conv2d,
    cosine,
    leaky_relu,
    list_descriptors,
    max_pool,
    perturb_parameters,
)
from tests.support import create_test_model


def select_class(support, label):
    return [support[index] for index in range(len(LABELS)) if LABELS[index] == label]


def list_class_descriptors(support, label):
    return [
        y for feature_map in select_class(support, label) for y in list_descriptors(feature_map)
    ]


def flatten_map(feature_map):
    return torch.cat(list_descriptors(feature_map))


def mean(values):
    return sum(values) / len(values)


def make_logits_function(score_class):
    def compute_logits(head, support, query, options):
        scores = [score_class(head, support, label, query, options) for label in range(WAY)]
        return head.log_scale.exp() * torch.stack(scores)

    return compute_logits


def score_kmeans(head, support, label, query, options):
    points = [y / y.norm() for y in list_class_descriptors(support, label)]
    centers = points
    max_point_count = max(LABELS.bincount()) * len(list_descriptors(query))
    if max_point_count > options["prototypes"]:
        centers = [sum(points)]
        while len(centers) < options["prototypes"]:
            centers.append(min(points, key=lambda y: max(cosine(y, c) for c in centers)))
        for _ in range(options["inner_steps"]):
            clusters = [[] for _ in centers]
            for y in points:
                clusters[torch.stack([cosine(y, c) for c in centers]).argmax()].append(y)
            centers = [
                sum(cluster) if cluster else center
                for cluster, center in zip(clusters, centers, strict=True)
            ]
    return mean([max(cosine(x, c) for c in centers) for x in list_descriptors(query)])


def score_dn4(head, support, label, query, options):
    bank = torch.stack(list_class_descriptors(support, label))
    scores = []
    for x in list_descriptors(query):
        cosines = (bank @ x / (bank.norm(dim=1) * x.norm())).sort(descending=True).values
        scores.append(cosines[: options["neighbours"]].mean())
    return options["neighbours"] * sum(scores) if options.get("reduce") == "sum" else mean(scores)


def score_covamnet(head, support, label, query, options):
    covariance = torch.stack(list_class_descriptors(support, label)).T.cov()
    query = torch.stack([channel / channel.norm() for channel in query])
    log_weights = head.log_position_weights.view(1, 1, 21, 21)
    weights = F.interpolate(log_weights, query.shape[1:], mode="bilinear").exp().flatten()
    forms = [w * x @ covariance @ x for w, x in zip(weights, list_descriptors(query), strict=True)]
    return sum(forms) / len(query)


def score_frn(head, support, label, query, options):
    """Use the paper's first formulation, which inverts a matrix of the support's size."""
    s, q = torch.stack(list_class_descriptors(support, label)), torch.stack(list_descriptors(query))
    ridge = len(s) * head.log_ridge.exp() * torch.eye(len(s), dtype=s.dtype)
    reconstruction = head.log_gain.exp() * q @ s.T @ (s @ s.T + ridge).inverse() @ s
    return -(reconstruction - q).square().mean()


def score_relation(head, support, label, query, options):
    pair = torch.cat([mean(select_class(support, label)), query])[None]
    first_weight = torch.cat([head.support_conv.weight, head.query_conv.weight], 1)
    for weight, norm in ((first_weight, head.blocks[0]), (head.blocks[3].weight, head.blocks[4])):
        pair = max_pool(leaky_relu(batch_norm(conv2d(pair, weight), norm), 0))
    hidden_layer, _, output_layer = head.judge
    hidden = leaky_relu(hidden_layer.weight @ flatten_map(pair[0]) + hidden_layer.bias, 0)
    return (output_layer.weight @ hidden)[0] / 30


def score_imp(head, support, label, query, options):
    points, query = [flatten_map(y) for y in select_class(support, label)], flatten_map(query)
    variance = len(query) / (2 * head.log_scale.exp())
    means = torch.stack([flatten_map(mean(select_class(support, c))) for c in range(WAY)])
    between_class_variance = means.var(0, correction=0).mean()
    threshold = -2 * variance * math.log(options["concentration"])
    threshold = threshold + len(query) * variance * torch.log(1 + between_class_variance / variance)
    centers, candidates = [mean(points)], list(points)
    while candidates:
        distances = torch.stack([min((y - c).square().sum() for c in centers) for y in candidates])
        if distances.max() <= threshold:
            break
        centers.append(candidates.pop(distances.argmax()))
    log_likelihoods = [[-(y - c).square().sum() / (2 * variance) for c in centers] for y in points]
    assignments = torch.stack([torch.stack(row).softmax(0) for row in log_likelihoods])
    centers = [weights @ torch.stack(points) / weights.sum() for weights in assignments.T]
    return max(-(query - c).square().mean() for c in centers)


def run_lstm_step(weights, inputs, hidden, cell):
    input_weight, hidden_weight, *biases = weights
    gates = input_weight @ inputs + hidden_weight @ hidden + sum(biases)
    input_gate, forget_gate, cell_gate, output_gate = gates.chunk(4)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_gate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def embed_with_full_context(context, support, query, attention_steps):
    order = sorted(range(len(support)), key=lambda index: support[index].norm())
    encoded_support = list(support)
    directions = zip(context.support_lstm.all_weights, (order, order[::-1]), strict=True)
    for weights, indices in directions:
        hidden = cell = torch.zeros_like(query)
        for index in indices:
            hidden, cell = run_lstm_step(weights, support[index], hidden, cell)
            encoded_support[index] = encoded_support[index] + hidden
    hidden, cell = query, torch.zeros_like(query)
    for _ in range(attention_steps):
        attention = torch.stack([hidden @ y for y in encoded_support]).softmax(0)
        readout = sum(a * y for a, y in zip(attention, encoded_support, strict=True))
        weights = context.query_lstm.parameters()
        output, cell = run_lstm_step(weights, torch.cat([query, readout]), hidden, cell)
        hidden = output + query
    return encoded_support, hidden


def compute_matching_logits(head, support, query, options):
    if options.get("context"):
        support, query = embed_with_full_context(
            head.context,
            [mean(list_descriptors(feature_map)) for feature_map in support],
            mean(list_descriptors(query)),
            options["inner_steps"],
        )
    cosines = torch.stack([cosine(query.flatten(), y.flatten()) for y in support])
    attention = (head.log_scale.exp() * cosines).softmax(0)
    return torch.stack([mean(select_class(attention, label)) for label in range(WAY)]).log()


def compute_baselinepp_logits(head, support, query, options):
    def classify(weights, feature_map):
        cosines = [cosine(flatten_map(feature_map), w) for w in weights]
        return head.log_scale.exp() * torch.stack(cosines)

    weights = [sum(flatten_map(y) / y.norm() for y in select_class(support, c)) for c in range(WAY)]
    for _ in range(options["inner_steps"]):
        weights = [w / w.norm() for w in weights]
        loss = sum(
            mean([-classify(weights, y).log_softmax(0)[c] for y in select_class(support, c)])
            for c in range(WAY)
        )
        gradients = torch.autograd.grad(loss, weights, create_graph=True)
        weights = [w - options["inner_lr"] * g for w, g in zip(weights, gradients, strict=True)]
    return classify(weights, query)


def compute_gnn_logits(head, support, query, options):
    vectors = [mean(list_descriptors(feature_map)) for feature_map in (*support, query)]
    features = [(v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt() for v in vectors]
    labels = [*LABELS.tolist(), None]
    label_features = [torch.tensor([[c == label] for c in range(WAY)]).double() for label in labels]

    def concatenate_message(edge_mlp, node, values):
        weights = {}
        for neighbor in set(range(len(support))) - {node}:
            same_label = torch.tensor([labels[node] == labels[neighbor]])
            logit = edge_mlp(torch.cat([(features[node] - features[neighbor]).abs(), same_label]))
            weights[neighbor] = logit.exp() / labels.count(labels[neighbor])
        message = sum(w * values[index] for index, w in weights.items()) / sum(weights.values())
        return torch.cat([values[node], message], -1)

    def append_channels(edge_mlp, linear, values):
        messages = [concatenate_message(edge_mlp, node, values) for node in range(len(values))]
        return [
            torch.cat([value, leaky_relu(linear(message), 0.01)], -1)
            for value, message in zip(values, messages, strict=True)
        ]

    for layer in head.layers:
        features, label_features = (
            append_channels(layer.edges, layer.features, features),
            append_channels(layer.edges, layer.evidence, label_features),
        )
    query_message = concatenate_message(head.edges, len(support), label_features)
    return head.log_scale.exp() * head.readout(query_message)[:, 0]


REFERENCE_HEADS = {
    "kmeans": make_logits_function(score_kmeans),
    "dn4": make_logits_function(score_dn4),
    "covamnet": make_logits_function(score_covamnet),
    "frn": make_logits_function(score_frn),
    "relation": make_logits_function(score_relation),
    "imp": make_logits_function(score_imp),
    "matching": compute_matching_logits,
    "baselinepp": compute_baselinepp_logits,
    "gnn": compute_gnn_logits,
}


@pytest.mark.parametrize(
    ("head_name", "map_size", "options"),
    [
        ("kmeans", 3, {"prototypes": 4, "inner_steps": 2}),
        ("kmeans", 2, {"prototypes": 12}),
        ("dn4", 3, {"neighbours": 3, "reduce": "sum"}),
        ("dn4", 7, {"neighbours": 3}),
        ("dn4", 1, {"neighbours": 2}),
        ("covamnet", 3, {}),
        ("covamnet", 2, {"width": 9}),
        ("frn", 3, {}),
        ("frn", 1, {}),
        ("relation", 12, {}),
        ("imp", 2, {"concentration": 1e-5}),
        ("imp", 2, {"concentration": 0.1, "scale": 3}),
        ("imp", 2, {"concentration": 1e9}),
        ("matching", 2, {"scale": 5}),
        ("matching", 2, {"context": True, "inner_steps": 2}),
        ("baselinepp", 2, {"inner_steps": 3, "inner_lr": 0.3, "scale": 3}),
        ("gnn", 2, {"scale": 1}),
    ],
)
def test_head_matches_reference(head_name, map_size, options, monkeypatch):
    monkeypatch.setattr("fsl_models.tensors._CPU_CHUNK_ELEMENTS", 5000)
    head = create_test_model(head=head_name, **options).heads[0]
    head = perturb_parameters(head, noise_scale=0.2).eval()
    shape = (len(LABELS) + 2, options.get("width", 6), map_size, map_size)
    feature_maps = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    support, queries = feature_maps[: len(LABELS)], feature_maps[len(LABELS) :]

    def run_head():
        state = head.adapt(head.as_support(support), LABELS, WAY)
        return head(state, head.as_query(queries)).log_softmax(1)

    logits = [REFERENCE_HEADS[head_name](head, support, query, options) for query in queries]
    expected = torch.stack(logits).log_softmax(1)
    assert_values_and_gradients_close(run_head(), expected, head, feature_maps)
    with torch.no_grad():
        torch.testing.assert_close(run_head(), expected)


def test_imp_creates_a_cluster_for_each_mode_of_a_class():
    head = create_test_model(head="imp").heads[0]
    support = torch.tensor([[9.0, 0], [-9, 0], [9, 0.1], [0, 1], [0, 1.1]])
    state = head.adapt(support, torch.tensor([0, 0, 0, 1, 1]), 2)
    assert head.diagnostics(state)["clusters_per_class"] == 2
    assert head(state, torch.tensor([[-8.0, 0], [8, 0], [0, 2]])).argmax(1).tolist() == [0, 0, 1]


def extract_maml_features(weights, support, queries):
    """Run Conv-64F with the support's batch statistics, and subtract the mean of class means."""
    activations = torch.cat([support, queries])
    for block in range(4):
        kernel, norm_weight, norm_bias = weights[3 * block : 3 * block + 3]
        activations = conv2d(activations, kernel).permute(0, 2, 3, 1)
        samples = activations[: len(support)].flatten(0, 2)
        activations = (activations - samples.mean(0)) / (samples.var(0, correction=0) + 1e-5).sqrt()
        activations = leaky_relu((activations * norm_weight + norm_bias).permute(0, 3, 1, 2), 0.2)
        activations = max_pool(activations) if block < 2 else activations
    features = activations.flatten(1) / activations[0].numel() ** 0.5
    return features - mean([mean(select_class(features, c)) for c in range(WAY)])


@pytest.mark.parametrize("head_name", ["maml", "meta_sgd"])
@pytest.mark.parametrize("first_order", [False, True])
def test_gradient_based_model_matches_reference(head_name, first_order):
    inner_steps, inner_lr = 2, 0.1
    model = create_test_model(
        head=head_name, inner_steps=inner_steps, inner_lr=inner_lr, scale=3, first_order=first_order
    )
    model = perturb_parameters(model, noise_scale=0.2)
    images = torch.randn(len(LABELS) + 2, 3, 8, 8, dtype=torch.float64)
    support, queries = images[: len(LABELS)], images[len(LABELS) :]
    weights = list(model.backbone.parameters())
    sizes = [w.numel() for w in weights]
    factors = model.rate_factors if head_name == "meta_sgd" else torch.ones(sum(sizes)).double()
    lrs = [inner_lr * f.view(w.shape) for f, w in zip(factors.split(sizes), weights, strict=True)]
    classifier = torch.zeros(WAY, 6 * 2 * 2, dtype=torch.float64, requires_grad=True)
    # Step 0, from the zero classifier, is not counted in `inner_steps` and is always second-order.
    for step in range(1 + inner_steps):
        # Differentiate with respect to views, to get partial instead of total derivatives.
        views = [tensor.view_as(tensor) for tensor in (classifier, *weights)]
        logits = extract_maml_features(views[1:], support, queries[:0]) @ views[0].T
        loss = -mean([mean(select_class(logits.log_softmax(1), c))[c] for c in range(WAY)])
        classifier_gradient, *gradients = torch.autograd.grad(
            loss, views, create_graph=step == 0 or not first_order
        )
        classifier = classifier - model.log_scale.exp() * WAY * classifier_gradient
        weights = [w - lr * g for w, lr, g in zip(weights, lrs, gradients, strict=True)]
        if step == 0:
            assert not any(gradient.any() for gradient in gradients)
    query_features = extract_maml_features(weights, support, queries)[len(LABELS) :]
    expected = (query_features @ classifier.T).log_softmax(1)
    loss = model.loss(images, LABELS, torch.tensor([1, 2]), WAY)
    assert_values_and_gradients_close(loss, -(expected[0, 1] + expected[1, 2]) / 2, model)
    with torch.no_grad():
        eval_model = copy.deepcopy(model).eval()
        state = eval_model.adapt([support], LABELS, WAY)
        torch.testing.assert_close(eval_model.score(state, [queries]), expected)
