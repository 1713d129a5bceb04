import gc

import pytest

from pipeline import load_model
from pipeline.prediction.adapted_state import write_model_without_images
from tests.pipeline.prediction.models import SHOT_COUNTS, copy_test_images, save_test_model


@pytest.fixture(scope="session", autouse=True)
def unfreeze_gc():
    """Undo the workflows' `gc.freeze`, after which Triton would report leaks at exit."""
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def model(blobs, tmp_path_factory):
    """A calibrated model directory without a support set."""
    return save_test_model(blobs, tmp_path_factory.mktemp("model") / "best", calibrate=True)


@pytest.fixture(scope="session")
def support(blobs_source, tmp_path_factory):
    indices = {name: range(shot_count) for name, shot_count in SHOT_COUNTS.items()}
    return copy_test_images(blobs_source, tmp_path_factory.mktemp("support"), indices)


@pytest.fixture(scope="session")
def queries(blobs_source, tmp_path_factory):
    indices = dict.fromkeys(SHOT_COUNTS, range(20, 24))
    return copy_test_images(blobs_source, tmp_path_factory.mktemp("queries"), indices)


@pytest.fixture(scope="session")
def classifier(model, support):
    return load_model(model, device="cpu").with_support(support)


@pytest.fixture(scope="session")
def model_with_support(classifier, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model_with_support") / "best"
    classifier.save(directory)
    return directory


@pytest.fixture(scope="session")
def model_without_images(model_with_support, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model_without_images")
    write_model_without_images(model_with_support, directory)
    return directory
