"""The configurations and the untrained models that the speed benchmarks run."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch

import data_prep
from pipeline.models.factory import copy_state_dict, create_model
from pipeline.models.serialization import save_model
from pipeline.planning.auto_config import resolve_auto_values
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.model_metadata import ModelMetadata
from search_spaces import load_space

_PAPER_EPISODE = ("train.way=5", "train.shot=5", "train.query=15")
# More steps than any measurement runs, so that no learning rate schedule ends.
_LONG_SCHEDULE = 1_000_000


def create_config(image_directory: Path, space_name: str, overrides: Iterable[str] = ()) -> Config:
    """Return the space's reference, with 5-way 5-shot 15-query episodes of uncropped size."""
    dataset = data_prep.load(image_directory)
    defaults = ["pretrain.epochs=0", f"train.episodes={_LONG_SCHEDULE}", *_PAPER_EPISODE]
    all_overrides = [*defaults, f"train.size={dataset.default_size}", *overrides]
    space = resolve_auto_values(load_space(space_name, SCHEMA, all_overrides), dataset)
    return Config.from_values(space.reference)


def with_fixed_size_pretraining(config: Config) -> Config:
    """Return `config` with a long pre-training that uses the final crop size throughout."""
    return config.with_values(
        {"pretrain.epochs": _LONG_SCHEDULE, "pretrain.first_size": config.pretrain.size}
    )


def save_untrained_model(config: Config, image_directory: Path, model_directory: Path) -> None:
    """Save a model with its initial weights, which cost as much to run as trained ones."""
    dataset = data_prep.load(image_directory)
    metadata = ModelMetadata(
        config=config,
        channels=dataset.channels,
        preprocessing=dataset.preprocessing,
        dataset={"name": dataset.name, "fingerprint": dataset.fingerprint},
        train_classes=[],
    )
    model = create_model(config, dataset.channels, torch.device("cpu"))
    save_model(model_directory, copy_state_dict(model), metadata)


def prepare_evaluation_command(
    config: Config, image_directory: Path, temp_directory: Path
) -> list[str]:
    """Save an untrained model, and return the arguments of `python -m` that evaluate it."""
    model_directory = temp_directory / "model"
    save_untrained_model(config, image_directory, model_directory)
    shard_directory = data_prep.load(image_directory).path
    return ["pipeline.evaluate", str(model_directory), "--data", str(shard_directory)]


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `create_stage_config` reads."""
    parser.add_argument("--data", type=Path, required=True, help="{train,val,test}/CLASS/*.jpg")
    parser.add_argument("--test-episodes", type=int, default=10_000)
    parser.add_argument("--set", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE")


def create_stage_config(arguments: argparse.Namespace, stage: str, backbone: str) -> Config:
    """Return LMPNet's configuration for the `training`, `pretraining` or `test` workload."""
    overrides = [f"model.backbone={backbone}", f"eval.test_episodes={arguments.test_episodes}"]
    config = create_config(arguments.data, "lmpnet", [*overrides, *arguments.overrides])
    return with_fixed_size_pretraining(config) if stage == "pretraining" else config
