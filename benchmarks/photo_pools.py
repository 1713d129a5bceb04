"""Fixed pools of photos, from which the benchmarks of the `pretrained` space draw collections."""

import argparse
import random
import shutil
from collections.abc import Sequence
from glob import glob
from pathlib import Path
from typing import NamedTuple

import numpy as np

import data_prep
from pipeline.core.devices import select_device
from pipeline.data.episodes import Indices, split_rows_by_class
from pipeline.data.folds import Fold, expand_labels, make_full_folds
from pipeline.evaluation.embedded_split import EmbeddedSplit
from pipeline.evaluation.nested_cross_validation import RowClassifier
from pipeline.evaluation.scores import CrossValidationScore
from pipeline.models.factory import create_model
from pipeline.planning.auto_config import resolve_auto_values
from pipeline.schemas.config import SCHEMA, Config
from search_spaces import load_space

_FOLD_COUNT = 8


class Draw(NamedTuple):
    """A user's collection, as rows of a pool."""

    support: Indices
    queries: Indices
    """The other rows, without near-duplicates of `support`."""
    folds: list[Fold]
    """The search's folds of `support`."""


class Pool:
    """A fixed sample of each class directory that `pattern` matches, copied to `directory`."""

    def __init__(self, pattern: str, photos_per_class: int, directory: Path) -> None:
        for class_directory in map(Path, sorted(glob(pattern))):  # noqa: PTH207 (it is absolute)
            photos = sorted(class_directory.glob("[!.]*"))
            random.Random(0).shuffle(photos)
            for photo in photos[:photos_per_class]:
                copy_photo(photo, directory)
        self.dataset = data_prep.prepare(directory, None, dataset="custom", closed_set=True)
        self.split = self.dataset.split("train")
        self.paths = [directory / path for path in self.split.get_paths(np.arange(len(self.split)))]
        self.labels = expand_labels(self.split.counts)

    def draw_rows(self, shot: int, seed: int) -> Draw:
        """Draw `shot` photos of each class."""
        rng, groups = np.random.default_rng(seed), self.split.groups
        classes = split_rows_by_class(self.split.counts)
        support = np.sort(np.concatenate([rng.permutation(rows)[:shot] for rows in classes]))
        folds = make_full_folds(np.bincount(self.labels[support]), _FOLD_COUNT, 0, groups[support])
        return Draw(
            support,
            np.flatnonzero(~np.isin(groups, groups[support])),
            [Fold(support[train_rows], support[held_out]) for train_rows, held_out in folds],
        )

    def embed_variant(self, overrides: str) -> EmbeddedSplit:
        """Embed the pool with the space's reference and `overrides`, through the feature cache."""
        space = resolve_auto_values(
            load_space("pretrained", SCHEMA, overrides.split()), self.dataset
        )
        config = Config.from_values(space.reference)
        model = create_model(config, self.dataset.channels, select_device())
        return EmbeddedSplit(model, self.split, config)

    def cross_validate(self, classify: RowClassifier, draw: Draw) -> CrossValidationScore:
        """Return the score that a trial gets on `draw`."""
        outputs = [classify(*fold) for fold in draw.folds]
        return CrossValidationScore.from_folds(
            outputs, draw.folds, self.split.classes, self.labels, self.split.groups
        )

    def score_queries(self, predictions: Indices, draw: Draw) -> float:
        """Return the balanced accuracy in percent of `predictions` for `draw.queries`."""
        labels = self.labels[draw.queries]
        return float(
            100 * np.mean(np.bincount(labels, predictions == labels) / np.bincount(labels))
        )


def select_best_index(scores: Sequence[CrossValidationScore]) -> int:
    """Return the index of the search's winner: the first with the lowest log loss."""
    return int(np.argmin([score.log_loss for score in scores]))


def copy_photo(photo: Path, directory: Path) -> None:
    """Copy `photo` into the subdirectory of `directory` for its class."""
    (directory / photo.parent.name).mkdir(parents=True, exist_ok=True)
    shutil.copy(photo, directory / photo.parent.name)


def create_pool_parser(
    module_name: str, description: str | None, *, pool_size: int, draw_count: int
) -> argparse.ArgumentParser:
    """Return a parser with the collections, the sizes of a pool and a draw, and the variants."""
    parser = argparse.ArgumentParser(prog=f"python -m {module_name}", description=description)
    add = parser.add_argument
    add("collections", nargs="+", metavar="PATTERN", help="class directories, as in 'steel/*'")
    add("--photos", type=int, default=8, help="photos of each class in a draw")
    add("--pool", type=int, default=pool_size, help="photos of each class in all")
    add("--draws", type=int, default=draw_count)
    add("--first-seed", type=int, default=1000, help="seeds below 1000 were used for tuning")
    add("--variant", action="append", default=[], metavar="'KEY=VALUE ...'", help="may repeat")
    return parser
