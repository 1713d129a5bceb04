"""The inputs and the output paths of one training run."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from data_prep.cache import compute_digest
from pipeline.schemas.config import BACKBONE_PLUGIN_PREFIX, KEYS, Config, get_space_keys
from search_spaces import Space

if TYPE_CHECKING:
    from data_prep import Split

PRETRAINING_CACHE_KEYS = tuple(name for name, key in KEYS.items() if key.affects_pretraining)
"""Trials that agree on these keys, and on a plug-in backbone's, share one pre-trained backbone."""

# Stored runs name their backbone files by these values in this order. Never edit this.
_POSITIONAL_KEYS = (
    *("model.backbone", "model.width", "train.augment", "train.optimizer", "pretrain.epochs"),
    *("pretrain.classifier", "pretrain.batch", "pretrain.lr", "pretrain.first_size"),
    *("pretrain.size", "pretrain.seed"),
)


@dataclass(frozen=True)
class TrainingJob:
    """Everything that a trial can access. This excludes the test split."""

    config: Config
    train_split: Split
    val_split: Split
    """Unused by the closed-set protocol."""
    checkpoint_path: Path
    pretrained_directory: Path
    time_budget: float | None = None
    """If given, the stage that is run adjusts its length to take this many seconds."""

    @property
    def pretrained_path(self) -> Path:
        """The file of the pre-trained backbone that the job starts from."""
        return get_pretrained_path(self.pretrained_directory, self.config)


def get_pretrained_path(directory: Path, config: Config) -> Path:
    """Return the file in `directory` for the backbone that `config` pre-trains.

    A newer key enters the name only if it differs from its default, so that adding a key does
    not rename the files of existing runs.
    """
    values = config.to_values()
    named_values = [
        (name, values[name])
        for name in sorted(set(PRETRAINING_CACHE_KEYS) - set(_POSITIONAL_KEYS))
        if values[name] != KEYS[name].default
    ]
    named_values += sorted(i for i in values.items() if i[0].startswith(BACKBONE_PLUGIN_PREFIX))
    digest = compute_digest(*(values[name] for name in _POSITIONAL_KEYS), *named_values)
    backbone_name = re.sub(r"\W", "_", config.model.backbone)
    return directory / f"{backbone_name}-{digest[:12]}.safetensors"


def list_pretraining_keys(space: Space) -> list[str]:
    """Return `PRETRAINING_CACHE_KEYS`, and the keys of the plug-in backbones of `space`."""
    return [name for name, key in get_space_keys(space).items() if key.affects_pretraining]
