"""The request, the directory layout and the stored files of `pipeline.compare`.

A *cell* is one space at one shot. It has its own search, and one model for each seed.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict

from pipeline.core.atomic_io import read_versioned_json, write_versioned_json
from pipeline.core.errors import UserError
from pipeline.schemas.config import Config
from pipeline.schemas.result import DatasetIdentity
from pipeline.schemas.run_directory import RunDirectory

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ComparisonRequest:
    """The command's options. Those without a docstring are as in `RunRequest`."""

    spaces: list[str]
    """The first is the baseline of the paired differences."""
    shots: list[int] | None = None
    """None means the dataset's default shot."""
    seed_count: int = 3
    test_data: list[str] = field(default_factory=list)
    """Other datasets on which every model is also tested."""
    time_limit: float | None = None
    """`--time`, in seconds, for the whole comparison."""
    trials: int | None = None
    """For each search."""
    data: str | None = None
    output_directory: Path | None = None
    overrides: list[str] = field(default_factory=list)
    device: str | None = None
    upload_images: bool = False
    gpus_per_trial: float | None = None
    cpus_per_trial: int | None = None


class ComparisonDirectory:
    """The paths inside `--out`. `path` is as the user typed it, and the others are absolute."""

    def __init__(self, path: Path) -> None:
        self.path = path
        root = path.resolve()
        self.plan_file = root / "comparison.json"
        self.csv_file = root / "table.csv"
        self.markdown_file = root / "table.md"
        self.latex_file = root / "table.tex"
        self.report_file = root / "report.html"

    @property
    def output_files(self) -> list[Path]:
        return [self.csv_file, self.markdown_file, self.latex_file, self.report_file]


class CellDirectory:
    """The paths of one cell. `relative_path` starts at the comparison's directory."""

    def __init__(self, comparison_path: Path, space_name: str, shot: int) -> None:
        self.relative_path = Path(re.sub(r"[^\w-]", "_", space_name), f"{shot}-shot")
        self.search = RunDirectory(comparison_path / self.relative_path / "search")
        self.retraining = RunDirectory(comparison_path / self.relative_path / "retraining")
        self._root = (comparison_path / self.relative_path).resolve()
        self.record_file = self._root / "scores.json"

    def get_model_directory(self, seed: int) -> Path:
        """Return the directory of the model that was trained with `seed`."""
        return self._root / f"seed-{seed}"


@dataclass(frozen=True)
class ComparisonPlan:
    """comparison.json: what all cells share, including those that a later command adds."""

    id: str
    dataset: DatasetIdentity
    time_limit: float | None
    search_seconds: float | None
    """The `--time` of each search. None means a search's default."""
    trial_count: int | None
    test_episodes: int | None = None
    """None until the first searches have been planned."""

    def write(self, path: Path) -> None:
        """Write the file atomically."""
        stored = {
            "id": self.id,
            "dataset": self.dataset,
            "time": self.time_limit,
            "search_time": self.search_seconds,
            "trials": self.trial_count,
            "test_episodes": self.test_episodes,
        }
        write_versioned_json(path, FORMAT_VERSION, stored)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file, or raise UserError if it is corrupt or from a later release."""
        stored = read_versioned_json(path, FORMAT_VERSION)
        names = ("id", "dataset", "time", "search_time", "trials", "test_episodes")
        try:
            return cls(*(stored[name] for name in names))
        except KeyError as error:
            raise _make_corrupt_file_error(path, error) from None


class SeedRecord(TypedDict):
    """The outcome of training a cell's winner with one seed."""

    diverged: bool
    accuracies: dict[str, list[float]]
    """In percent, for each test episode, by the fingerprint of the dataset's stored shards."""


@dataclass
class CellRecord:
    """scores.json: a cell's measurements so far."""

    config: Config | None = None
    """The search's winner, with the comparison's `eval.test_episodes`."""
    seeds: dict[int, SeedRecord] = field(default_factory=dict)
    search_seconds: float = 0
    retraining_seconds: float = 0

    def write(self, path: Path) -> None:
        """Write the file atomically."""
        stored: dict[str, Any] = {
            "config": self.config and self.config.to_values(),
            "search_seconds": self.search_seconds,
            "retraining_seconds": self.retraining_seconds,
            "seeds": self.seeds,
        }
        write_versioned_json(path, FORMAT_VERSION, stored)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file, or return an empty record if there is none.

        Raises:
            UserError: If the file is corrupt or from a later release.
        """
        if not path.exists():
            return cls()
        stored = read_versioned_json(path, FORMAT_VERSION)
        try:
            return cls(
                config=stored["config"] and Config.from_values(stored["config"]),
                seeds={int(seed): record for seed, record in stored["seeds"].items()},
                search_seconds=stored["search_seconds"],
                retraining_seconds=stored["retraining_seconds"],
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise _make_corrupt_file_error(path, error) from None


def _make_corrupt_file_error(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is corrupt ({error!r}). Restore it from a copy.")


class MeanAccuracy(NamedTuple):
    """An accuracy in percent, averaged over seeds, with the half-widths of its 95% intervals."""

    mean: float
    episode_ci95: float
    class_ci95: float | None
    """None if some test class is in every episode."""
    seed_ci95: float | None
    """None with one seed."""


class CorrectedDifference(NamedTuple):
    """A paired difference from the baseline, corrected for the number of comparisons."""

    mean: float
    ci95: float
    """The half-width with which all of the comparisons' intervals hold together at 95%."""
    p_value: float
    """Two-sided, multiplied by the number of comparisons, and at most 1."""
    verdict: str
    """One of the values of `Verdict`."""


@dataclass(frozen=True)
class CellResult:
    """A finished cell."""

    space_name: str
    config: Config
    directory: CellDirectory
    search_plan_id: str
    winner_parameters: str
    """The winner's values of the searched keys, formatted."""
    trial_count: int
    hardware: str
    search_seconds: float
    retraining_seconds: float
    seeds: list[int]
    """The seeds that have a model."""
    diverged_seeds: list[int]

    @property
    def shot(self) -> int:
        return self.config.eval.shot


@dataclass(frozen=True)
class ComparisonRow:
    """One cell's result on one dataset."""

    cell: CellResult
    dataset_name: str
    seed_accuracies: list[float]
    accuracy: MeanAccuracy
    difference: CorrectedDifference | None
    """None for the baseline."""
    warnings: list[str]


@dataclass(frozen=True)
class ComparisonResult:
    """Everything that the tables, the report and MLflow show."""

    plan: ComparisonPlan
    cells: list[CellResult]
    rows: list[ComparisonRow]
    """Ordered by dataset, space and shot. The first dataset is the one that was trained on."""

    @property
    def comparison_count(self) -> int:
        return sum(row.difference is not None for row in self.rows)
