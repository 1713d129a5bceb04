"""The test session's environment, and the small datasets that many tests share."""

import logging
import os
import sys
from itertools import islice

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

import data_prep
from data_prep.logging_setup import LOGGER_NAMES
from pipeline.distributed.environment import configure_ray_environment
from pipeline.tracking.environment import configure_mlflow_environment

# Before any test module imports Ray or MLflow.
configure_ray_environment(joins_cluster=False)
configure_mlflow_environment()
# With one test worker per core, further OpenMP threads would only spin while they wait.
os.environ["OMP_NUM_THREADS"] = "1"
# Otherwise each of the hundreds of subprocesses compiles the project again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


def pytest_configure():
    """Without a GPU, run Triton's kernels in its interpreter. Triton reads this on import."""
    # Not at the top, since torch reads OMP_NUM_THREADS on import.
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """Start the long tests on Ray first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("tuning", "gpu_scheduling"))


@pytest.fixture(scope="session", autouse=True)
def isolated_stores(tmp_path_factory):
    """Keep the tests away from the user's cache and MLflow server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWSHOT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)
        yield


@pytest.fixture(autouse=True)
def reset_loggers():
    """Undo an earlier test's `configure_logging`, which would hide records from `caplog`."""
    for logger in map(logging.getLogger, LOGGER_NAMES):
        logger.setLevel(logging.NOTSET)
        logger.handlers, logger.propagate = [], True


@pytest.fixture
def info_log(caplog):
    """`caplog` with this project's loggers at level INFO."""
    for name in LOGGER_NAMES:
        caplog.set_level(logging.INFO, name)
    return caplog


def write_split_directories(root, iter_class_images):
    """Write 12 train, 7 val and 8 test classes of 24 images each, as `SPLIT/CLASS/INDEX.png`.

    `iter_class_images(rng, class_index, class_count)` yields one class's arrays [16, 16, 3].
    """
    rng = np.random.default_rng(0)
    for split_name, class_count in (("train", 12), ("val", 7), ("test", 8)):
        for class_index in range(class_count):
            directory = root / split_name / f"{split_name}_kind_{class_index}"
            directory.mkdir(parents=True)
            images = iter_class_images(rng, class_index, class_count)
            for index, pixels in enumerate(islice(images, 24)):
                image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
                image.save(directory / f"{index}.png")
    return root


def iter_blob_images(rng, class_index, class_count):
    pattern = rng.normal(128, 22, (2, 2, 3)).repeat(8, 0).repeat(8, 1)
    while True:
        yield pattern + rng.normal(0, 40, pattern.shape) + rng.normal(0, 14, 3)


def iter_hue_images(rng, class_index, class_count):
    while True:
        hue = 2 * np.pi * (class_index + rng.normal(0, 0.25)) / class_count
        chroma = 12 * np.cos(hue + 2 * np.pi * np.arange(3) / 3)
        luminance = rng.uniform(-55, 55, (4, 4, 1)).repeat(4, 0).repeat(4, 1)
        # Without independent fine detail, data_prep would take some images for near-duplicates.
        yield 128 + chroma + luminance + rng.uniform(-55, 55) + rng.normal(0, 20, (16, 16, 1))


@pytest.fixture(scope="session")
def blobs_source(tmp_path_factory):
    """Class directories of 16 px images. Each class is one coarse pattern plus strong noise.

    An untrained model already scores far above chance here. To test learning, use `hues`.
    """
    return write_split_directories(tmp_path_factory.mktemp("source") / "blobs", iter_blob_images)


@pytest.fixture(scope="session")
def blobs(blobs_source, tmp_path_factory):
    """The shards of `blobs_source`."""
    return data_prep.prepare(blobs_source, tmp_path_factory.mktemp("shards") / "blobs", size=16)


@pytest.fixture(scope="session")
def hues_source(tmp_path_factory):
    """Class directories of 16 px images. Each class is a faint hue under strong luminance noise.

    A model scores poorly until it has learned to ignore luminance, which takes about 40 episodes.
    """
    return write_split_directories(tmp_path_factory.mktemp("source") / "hues", iter_hue_images)


@pytest.fixture(scope="session")
def hues(hues_source, tmp_path_factory):
    """The shards of `hues_source`."""
    return data_prep.prepare(hues_source, tmp_path_factory.mktemp("shards") / "hues", size=16)
