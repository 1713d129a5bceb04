"""Compares refinement by unlabelled images with float64 reference implementations."""

import pytest
import torch
import torch.nn.functional as F

from fsl_models import HEADS, ModelError, choose_refinement
from fsl_models.refinement import refine_state
from tests.fsl_models.reference_ops import LABELS, WAY
from tests.support import create_test_model


def refine_in_two_batches(head, method):
    """Return the model, both sets' embeddings, the soft assignments and both states."""
    model = create_test_model(head=head, layers=2, scale=3).double().eval()
    maps = [torch.randn(len(LABELS) + 5, 6, size, size, dtype=torch.float64) for size in (3, 2)]
    support = model.embed([layer[: len(LABELS)] for layer in maps]).as_support
    batches = [model.embed([layer[part] for layer in maps]) for part in (slice(6, 8), slice(8, 11))]
    unlabelled = model.embed([layer[len(LABELS) :] for layer in maps])
    state = model.adapt(support, LABELS, WAY)
    weights = model.score(state, unlabelled.as_query).exp()
    refined_state = refine_state(model, state, support, LABELS, iter(batches), method)
    return model, support, unlabelled, weights, state, refined_state


@pytest.mark.parametrize("head", [name for name, e in HEADS.items() if "means" in e.refinements])
def test_means_are_one_step_of_soft_k_means(head):
    model, support, unlabelled, weights, state, actual = refine_in_two_batches(head, "means")

    def compute_means(image_weights):
        image_weights = torch.cat([F.one_hot(LABELS, WAY), image_weights]).T
        layers = map(torch.cat, zip(support, unlabelled.as_support, strict=True))
        return [
            torch.stack([sum(map(torch.mul, row, layer)) / row.sum() for row in image_weights])
            for layer in layers
        ]

    classes = torch.arange(WAY)
    torch.testing.assert_close(actual, model.adapt(compute_means(weights), classes, WAY))
    # The method is valid only for a head that uses nothing but the class means.
    torch.testing.assert_close(state, model.adapt(compute_means(0 * weights), classes, WAY))


@pytest.mark.parametrize("head", ["lmpnet", "kmeans"])
def test_each_descriptor_moves_its_nearest_prototype_in_every_class(head):
    _, _, unlabelled, weights, state, actual = refine_in_two_batches(head, "descriptors")
    for prototypes, images, refined in zip(state, unlabelled.as_query, actual, strict=True):
        for label in range(WAY):
            centers = prototypes[:, label]
            sums = centers * (label == LABELS).sum() * images.shape[1] / len(centers)
            for descriptors, weight in zip(images, weights[:, label], strict=True):
                for descriptor in descriptors:
                    sums[(centers @ descriptor).argmax()] += weight * descriptor
            torch.testing.assert_close(refined[:, label], F.normalize(sums))


def test_unsupported_refinement_is_rejected():
    assert choose_refinement("protonet", None) == "means"
    with pytest.raises(ModelError, match="protonet supports --refinement means"):
        choose_refinement("protonet", "descriptors")
    with pytest.raises(ModelError, match=r"maml cannot use unlabelled images.*lmpnet, protonet"):
        choose_refinement("maml", None)
