"""Compares the `lda` and `linear` heads with float64 reference implementations."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import create_test_model

# Unsorted, and with unequal shots.
LABELS = torch.tensor([2, 0, 1, 0, 2, 2, 1, 2, 2, 2, 0, 2])
WAY = 3
# With fewer and with more dimensions than support vectors, the heads solve different systems.
parametrize_dimensions = pytest.mark.parametrize("dimensions", [5, 40])


def create_vectors(labels, dimensions):
    """Return unit vectors around one mean per class, with a common offset as in real features."""
    means = torch.randn(WAY, dimensions, generator=torch.Generator().manual_seed(0)) + 2
    return F.normalize(means[labels].double() + torch.randn(len(labels), dimensions), dim=1)


def compute_logits(head_name, support, labels, queries, **options):
    head = create_test_model(head=head_name, **options).heads[0].to(support.dtype)
    # The heads must normalize their input.
    support, queries = (head.as_support(7 * x[:, :, None, None]) for x in (support, queries))
    return head(head.adapt(support, labels, int(labels.max()) + 1), queries)


@parametrize_dimensions
@pytest.mark.parametrize("shrinkage", [0.1, 3.0])
def test_lda_matches_mahalanobis_distances(dimensions, shrinkage):
    support, queries = create_vectors(LABELS, dimensions), create_vectors(LABELS, dimensions)
    means = torch.stack([support[label == LABELS].mean(0) for label in range(WAY)])
    scatter = sum(torch.outer(residual, residual) for residual in support - means[LABELS])
    variance = scatter.trace() / (len(LABELS) - WAY)
    precision = (torch.eye(dimensions) + scatter / (shrinkage * variance)).inverse()
    differences = queries[:, None] - means
    expected = -30 * ((differences @ precision) * differences).sum(2) / 2
    actual = compute_logits("lda", support, LABELS, queries, shrinkage=shrinkage, scale=30)
    torch.testing.assert_close(actual.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)


def test_lda_is_nearest_neighbor_at_one_shot():
    labels = torch.arange(WAY)
    support, queries = create_vectors(labels, 40), create_vectors(LABELS, 40)
    actual = compute_logits("lda", support.float(), labels, queries.float(), scale=30)
    expected = (30 * queries @ support.T).log_softmax(1).float()
    torch.testing.assert_close(actual.log_softmax(1), expected, atol=1e-4, rtol=0)


@parametrize_dimensions
@pytest.mark.parametrize(("l2_penalty", "tolerance"), [(0.03, 5e-3), (1.0, 1e-5)])
def test_linear_matches_minimum_of_class_balanced_loss(dimensions, l2_penalty, tolerance):
    support, queries = create_vectors(LABELS, dimensions), create_vectors(LABELS, dimensions)
    weights = len(LABELS) / (WAY * LABELS.bincount()[LABELS].double())
    center = (weights[:, None] * support).mean(0)
    deviation = (weights * (support - center).square().sum(1)).mean().sqrt()
    classifier = torch.nn.Linear(dimensions, WAY).double()
    optimizer = torch.optim.LBFGS(
        classifier.parameters(), max_iter=500, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def compute_loss():
        optimizer.zero_grad()
        losses = F.cross_entropy(
            classifier((support - center) / deviation), LABELS, reduction="none"
        )
        penalty = sum(parameter.square().sum() for parameter in classifier.parameters())
        loss = weights @ losses + l2_penalty / 2 * penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    expected = classifier((queries - center) / deviation).softmax(1)
    actual = compute_logits("linear", support, LABELS, queries, l2_penalty=l2_penalty).softmax(1)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("head", ["lda", "linear"])
def test_frozen_model_has_no_trainable_parameter(head):
    model = create_test_model(head=head, frozen=True)
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.integration
@pytest.mark.parametrize("head", ["lda", "linear"])
@pytest.mark.parametrize(("way", "shot", "dimensions"), [(200, 25, 64), (5, 5, 100_000)])
def test_large_problem_is_solved_in_float32(head, way, shot, dimensions):
    """A d x d system would need 40 GB in the second case."""
    labels, means = torch.arange(way).repeat(shot), torch.randn(way, dimensions)
    support, queries = means[labels] + torch.randn(way * shot, dimensions), means
    logits = compute_logits(head, support, labels, queries)
    assert torch.equal(logits.argmax(1), torch.arange(way))
