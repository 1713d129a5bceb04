"""Small saved models, and image directories for them to classify."""

import io
import shutil

import numpy as np

from fsl_models import HEADS, build_model
from pipeline.evaluation.calibration import calibrate_on_episodes
from pipeline.models.factory import copy_state_dict
from pipeline.models.serialization import save_model
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.training.protocols import create_trainer
from pipeline.workflows.predict import predict_images
from tests.support import CPU, create_job

# Without training, these give nearly the same output for every image.
_NEARLY_UNIFORM_HEADS = ("relation", "covamnet", "frn", "deepbdc", "variational")
SHOT_COUNTS = {"test_kind_0": 1, "test_kind_1": 3, "test_kind_2": 7}


def save_test_model(dataset, directory, values=None, *, calibrate=False):
    """Save a model with the overrides in `values`. It is trained only if its head needs that."""
    if values and (head := HEADS.get(values.get("model.head"))) and head.has_fixed_way:
        values = {"eval.way": len(SHOT_COUNTS)} | values
    job = create_job(dataset, directory, values)
    trainer = create_trainer(job, CPU)
    if job.config.model.head in _NEARLY_UNIFORM_HEADS:
        trainer.train_until(trainer.total_steps)
    calibration = None
    if calibrate:
        calibration = calibrate_on_episodes(trainer.model, dataset.split("val"), job.config)
    return _save_test_model(trainer.model, job.config, dataset, directory, calibration)


def save_timm_model(dataset, directory, name):
    """Save a model with a randomly initialized timm backbone, which needs no download."""
    values = {"model.backbone": f"timm/{name}", "model.layers": 1}
    config = create_job(dataset, directory).config.with_values(values)
    model = build_model(config.model, dataset.channels, pretrained=False)
    return _save_test_model(model, config, dataset, directory, None)


def _save_test_model(model, config, dataset, directory, calibration):
    identity = {"name": dataset.name, "fingerprint": dataset.fingerprint}
    metadata = ModelMetadata(
        config, dataset.channels, dataset.preprocessing, identity, [], calibration
    )
    save_model(directory, copy_state_dict(model), metadata)
    return directory


def copy_test_images(source, target, indices_by_class):
    """Copy the selected images of `source`'s test classes into class directories in `target`."""
    for name, indices in indices_by_class.items():
        (target / name).mkdir(parents=True)
        for index in indices:
            shutil.copy(source / "test" / name / f"{index}.png", target / name)
    return target


def run_predict(model, *images, **options):
    stream = io.StringIO()
    predict_images(str(model), list(map(str, images)), stream, **options)
    return stream.getvalue()


def assert_no_support_image(path, support):
    """Search a file, or all files in a directory, for the first row of each support image."""
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    content = b"".join(file.read_bytes() for file in files)
    for pixels in support.pixels:
        normalized = pixels[0].astype(np.float32) / np.float32(127.5) - 1
        for row in (pixels[0], normalized, normalized[:, 0]):
            assert row.tobytes() not in content


def assert_same_probabilities(actual, expected, tolerance=0.01):
    """Compare in log space, relative to the variation between images.

    An absolute tolerance would accept any output of a model whose predictions are nearly uniform.
    """
    actual, expected = np.log(np.maximum(actual, 1e-20)), np.log(np.maximum(expected, 1e-20))
    variation = np.ptp(expected, axis=0).max()
    assert variation > 1e-4, "the predictions do not depend on the image"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * variation + 1e-6)
