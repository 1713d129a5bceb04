"""This project's workloads, and the table of all implementations of each stage."""

import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import data_prep
from benchmarks.baselines import expert, plain
from benchmarks.timing import Workload
from pipeline.core.devices import configure_training_process
from pipeline.evaluation.scores import score_split
from pipeline.models.factory import create_model
from pipeline.schemas.config import Config
from pipeline.training.job import TrainingJob
from pipeline.training.pretrainer import Pretrainer
from pipeline.training.protocols import create_trainer
from search_spaces import ConfigValues

WorkloadFactory = Callable[[Config, Path, torch.device], Workload]
"""Takes the configuration, a directory of {train,val,test}/CLASS/*.jpg, and the device."""

_WARMUP_TEST_EPISODES = 50


def _load_split(config: Config, image_directory: Path, name: str) -> data_prep.Split:
    return data_prep.load(image_directory).resized(config.data.size).split(name)


def _get_unused_path() -> Path:
    """Return a checkpoint path that does not exist. `train_step` never writes to it."""
    return Path(tempfile.gettempdir(), f"{uuid.uuid4().hex}.pt")


def create_training_workload(
    config: Config, image_directory: Path, device: torch.device
) -> Workload:
    """Return a workload whose step is the trainer's, on one episode."""
    configure_training_process()
    train_split, val_split = (_load_split(config, image_directory, n) for n in ("train", "val"))
    job = TrainingJob(config, train_split, val_split, _get_unused_path(), _get_unused_path())
    return Workload(create_trainer(job, device).train_step)


def create_pretraining_workload(
    config: Config, image_directory: Path, device: torch.device
) -> Workload:
    """Return a workload whose step is the pre-trainer's, on `pretrain.batch` images."""
    configure_training_process()
    split = _load_split(config, image_directory, "train")
    pretrainer = Pretrainer(config, split, device, _get_unused_path())
    return Workload(pretrainer.train_step, items_per_step=config.pretrain.batch)


def create_test_workload(config: Config, image_directory: Path, device: torch.device) -> Workload:
    """Return a workload whose step samples, embeds and scores `eval.test_episodes` episodes."""
    configure_training_process()
    split, episode_count = _load_split(config, image_directory, "test"), config.eval.test_episodes
    run_test = partial(
        score_split, create_model(config, split.channels, device), split, config.eval
    )
    run_test(min(episode_count, _WARMUP_TEST_EPISODES))
    return Workload(partial(run_test, episode_count), episode_count, needs_warmup=False)


def _run_with_values(
    factory: WorkloadFactory,
    values: ConfigValues,
    config: Config,
    image_directory: Path,
    device: torch.device,
) -> Workload:
    return factory(config.with_values(values), image_directory, device)


def _list_our_variants(factory: WorkloadFactory) -> dict[str, WorkloadFactory]:
    values_by_name = {
        "eager": {"train.capture": False, "train.fused_kernels": False},
        "captured": {"train.capture": True, "train.fused_kernels": False},
        "fused": {"train.capture": True, "train.fused_kernels": True},
    }
    return {name: partial(_run_with_values, factory, v) for name, v in values_by_name.items()}


WORKLOAD_FACTORIES: dict[str, dict[str, WorkloadFactory]] = {
    "training": {
        **_list_our_variants(create_training_workload),
        "plain": plain.create_training_workload,
        "tuned": partial(plain.create_training_workload, tuned=True),
        "expert": expert.create_training_workload,
        "easyfsl": plain.create_easyfsl_workload,
    },
    "pretraining": {
        **_list_our_variants(create_pretraining_workload),
        "plain": plain.create_pretraining_workload,
        "tuned": partial(plain.create_pretraining_workload, tuned=True),
        "expert": expert.create_pretraining_workload,
    },
    "test": {
        "eager": create_test_workload,
        "plain": plain.create_test_workload,
        "tuned": partial(plain.create_test_workload, tuned=True),
        "expert": expert.create_test_workload,
    },
}
"""By stage, then by implementation. `eager`, `captured` and `fused` are this project's."""
