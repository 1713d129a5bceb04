"""The operation counts stay within their limits, and increase when batching is lost."""

import pytest

from benchmarks.image_directories import generate_images
from benchmarks.operation_counts import IMAGE_SHAPES, LIMITS, count_operations
from pipeline.evaluation import evaluator
from pipeline.training import optimizer

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return generate_images(tmp_path_factory.mktemp("generated"), IMAGE_SHAPES)


def find_exceeded_limits(backbone, image_directory):
    counts = count_operations(backbone, image_directory)
    assert counts.keys() == LIMITS[backbone].keys() and all(counts.values())
    return {phase: count for phase, count in counts.items() if count > LIMITS[backbone][phase]}


@pytest.mark.parametrize("backbone", LIMITS)
def test_counts_are_within_their_limits(backbone, image_directory):
    assert find_exceeded_limits(backbone, image_directory) == {}


def test_less_batching_exceeds_the_limits(image_directory, monkeypatch):
    monkeypatch.setattr(optimizer, "orthogonalize_in_batches", optimizer.orthogonalize_each)
    monkeypatch.setattr(evaluator, "_GPU_BATCH_BYTES", evaluator._GPU_BATCH_BYTES // 2)
    assert find_exceeded_limits("conv4", image_directory).keys() == {"optimizer", "test episode"}
