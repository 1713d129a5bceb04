"""Helpers for the tests of more than one package."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from pipeline.models.factory import create_model
from pipeline.planning.auto_config import resolve_auto_values
from pipeline.schemas.config import SCHEMA, Config
from pipeline.training.job import TrainingJob
from pipeline.training.protocols import create_protocol, create_trainer
from search_spaces import load_space

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[1]
QUICK_OVERRIDES = {
    "model.width": 8,
    "pretrain.epochs": 0,
    "train.episodes": 18,
    "eval.episodes": 10,
    "eval.pool": 1000,
    "eval.test_episodes": 60,
}
LEARNING_OVERRIDES = QUICK_OVERRIDES | {"train.episodes": 45}
"""Enough training to learn the `hues` dataset."""
UNTRAINED_OVERRIDES = {"pretrain.epochs": 0, "train.episodes": 45, "train.lr": 1e-12}
"""Keeps the initial weights, but updates the batch norm statistics, which alone adds accuracy."""
MIN_TRAINING_GAIN = 20
"""Accuracy points over `UNTRAINED_OVERRIDES` on `hues`. The measured gains are 23 to 60."""


def write_image_collection(directory, class_sizes, contrast=40):
    """Write one directory per class, whose images are one coarse pattern plus noise."""
    rng = np.random.default_rng(0)
    for label, image_count in enumerate(class_sizes):
        (class_directory := directory / f"kind {label}").mkdir(parents=True)
        pattern = rng.normal(128, contrast, (2, 2, 3)).repeat(16, 0).repeat(16, 1)
        for index in range(image_count):
            pixels = (pattern + rng.normal(0, 30, pattern.shape)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(class_directory / f"{index}.png")
    return directory


def create_test_model(channels=3, precision="fp32", way=3, shot=1, **options):
    """Return a small untrained model. `options` are `model.*` keys without the prefix."""
    options = {"width": 6, "prototypes": 4} | options
    values = {f"model.{name}": value for name, value in options.items()}
    return create_model(
        Config.from_values(
            values | {"train.precision": precision, "eval.way": way, "eval.shot": shot}
        ),
        channels,
        CPU,
    )


def compute_untrained_test_accuracy(config_values, dataset):
    """Return the test accuracy of a flat configuration under `UNTRAINED_OVERRIDES`."""
    config = Config.from_values(config_values | UNTRAINED_OVERRIDES)
    with tempfile.TemporaryDirectory() as name:
        splits = dataset.split("train"), dataset.split("val")
        job = TrainingJob(config, *splits, Path(name, "checkpoint.pt"), Path(name))
        list(create_trainer(job, CPU).iter_validations())
        return create_protocol(job).score_test(dataset.split("test"), CPU).mean


def format_overrides(values):
    """Convert a dictionary to `KEY=VALUE` strings."""
    return [f"{key}={value}" for key, value in values.items()]


def format_set_options(values):
    """Convert a dictionary to `--set KEY=VALUE` arguments."""
    return [argument for override in format_overrides(values) for argument in ("--set", override)]


def create_job(dataset, directory, values=None, space="lmpnet"):
    """Return a short job for the space's reference, with `values` as further overrides."""
    loaded_space = load_space(space, SCHEMA, format_overrides(QUICK_OVERRIDES | (values or {})))
    config = Config.from_values(resolve_auto_values(loaded_space, dataset).reference)
    splits = dataset.split("train"), dataset.split("val")
    return TrainingJob(config, *splits, directory / "checkpoint.pt", directory / "pretrained")


@contextmanager
def use_single_thread():
    """Run torch on one thread, to reproduce the floating-point sums of a one-thread trial."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def start_module(module, *arguments, cwd, env=None, **options):
    """Start `python -m MODULE` without a GPU. None in `env` unsets a variable."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""} | (env or {})
    environment = {name: value for name, value in environment.items() if value is not None}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, cwd=cwd, env=environment, text=True, **options)


def run_module(module, *arguments, cwd, env=None, status=0):
    """Run `python -m MODULE`, and assert that it exits with `status` and without a traceback."""
    with start_module(module, *arguments, cwd=cwd, env=env) as process:
        try:
            stdout, stderr = process.communicate(timeout=600)
        finally:
            process.kill()
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)
