"""plan.json: the decisions that are made once, before a run trains anything."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.core.atomic_io import read_versioned_json, write_versioned_json
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.gpu_benchmark import GpuBenchmark
from pipeline.schemas.result import DatasetIdentity
from search_spaces import Space, SpaceError
from search_spaces.bounded_yaml import MAX_FILE_BYTES
from search_spaces.loading import parse_stored_space

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TimeEstimate:
    """The expected duration of each stage, in seconds."""

    pretraining: float
    reference_trial: float
    typical_trial: float
    worst_case_trial: float
    scoring: float
    """The final validation and the test, for one training seed."""
    finalist_count: int
    uses_early_stopping: bool
    final_training: float = 0
    """Training the winner again with all cores. 0 if the winner's trial is the saved model."""
    reference_test: float = 0
    """Testing the reference's model once."""

    def get_trials_seconds(self, trial_count: int, concurrency: int) -> float:
        """Estimate the wall time of `trial_count` trials, `concurrency` of them at a time."""
        if trial_count == 1:
            return self.reference_trial
        if trial_count <= concurrency:
            return self.worst_case_trial if trial_count else 0
        # ASHA completes the first few trials, and about 40% of each later one. The last trial
        # then runs alone.
        full_trials = trial_count if not self.uses_early_stopping else 2 + 0.4 * trial_count
        rounds = min(trial_count, full_trials) / concurrency + 0.7
        return max(rounds * self.typical_trial, self.worst_case_trial)

    def get_final_seconds(self, seed_count: int, concurrency: int) -> float:
        """Estimate the wall time of retraining the finalists with new seeds and scoring them."""
        rounds = math.ceil(self.finalist_count * seed_count / concurrency)
        retraining = rounds * (self.typical_trial + self.worst_case_trial) / 2
        return retraining + max(1, seed_count) * self.scoring

    def to_json(self) -> dict[str, Any]:
        """Serialize for plan.json."""
        return {
            "pretraining": self.pretraining,
            "reference_trial": self.reference_trial,
            "typical_trial": self.typical_trial,
            "heaviest_trial": self.worst_case_trial,
            "scoring": self.scoring,
            "finalists": self.finalist_count,
            "stops_early": self.uses_early_stopping,
            "final_training": self.final_training,
            "reference_test": self.reference_test,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(
            pretraining=stored["pretraining"],
            reference_trial=stored["reference_trial"],
            typical_trial=stored["typical_trial"],
            worst_case_trial=stored["heaviest_trial"],
            scoring=stored["scoring"],
            finalist_count=stored["finalists"],
            uses_early_stopping=stored["stops_early"],
            final_training=stored.get("final_training", 0),
            reference_test=stored.get("reference_test", 0),
        )


@dataclass(frozen=True)
class Plan:
    """A run's fixed decisions. A resumed run reads them, and does not plan again."""

    id: str
    command: str
    time_limit: float | None
    dataset: DatasetIdentity
    requested_space: Space
    """As the space file and the overrides state it."""
    space: Space
    """With every `auto` resolved, and without the dropped choices."""
    dropped_choices: dict[str, float]
    """Heads and backbones that do not fit the budget, with their cost relative to the reference."""
    estimate: TimeEstimate
    trial_count: int | None
    """The default for `--trials`. None means as many as fit in `trial_budget_seconds`."""
    trial_budget_seconds: float
    gpu_benchmark: GpuBenchmark | None = None
    is_from_first_release: bool = False

    @property
    def reference_config(self) -> Config:
        return Config.from_values(self.space.reference)

    def write(self, path: Path) -> None:
        """Write plan.json atomically."""
        stored = {
            "id": self.id,
            "command": self.command,
            "time": self.time_limit,
            "dataset": self.dataset,
            "asked": self.requested_space.to_json(),
            "space": self.space.to_json(),
            "dropped": self.dropped_choices,
            "estimate": self.estimate.to_json(),
            "trials": self.trial_count,
            "trial_window": self.trial_budget_seconds,
            "gpu_benchmark": self.gpu_benchmark and self.gpu_benchmark.to_json(),
        }
        write_versioned_json(path, FORMAT_VERSION, stored)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read plan.json, or raise UserError if it is corrupt or from a later release."""
        stored = read_versioned_json(path, FORMAT_VERSION)
        benchmark = stored.get("gpu_benchmark")
        return cls(
            id=stored["id"],
            command=stored["command"],
            time_limit=stored["time"],
            dataset=stored["dataset"],
            requested_space=Space.from_json(stored["asked"], SCHEMA),
            space=Space.from_json(stored["space"], SCHEMA),
            dropped_choices=stored["dropped"],
            estimate=TimeEstimate.from_json(stored["estimate"]),
            trial_count=stored["trials"],
            trial_budget_seconds=stored["trial_window"],
            gpu_benchmark=GpuBenchmark.from_json(benchmark) if benchmark else None,
            is_from_first_release="gpu_benchmark" not in stored,
        )


def read_requested_space(path: Path) -> Space:
    """Read and validate only `Plan.requested_space`, from a plan.json that is passed as --space.

    Raises:
        UserError: If the file is not JSON, or has another format version.
        SpaceError: If it is too large, or its space is invalid.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SpaceError(f"the file is larger than {MAX_FILE_BYTES:,} bytes. Check its path.")
        return parse_stored_space(read_versioned_json(path, FORMAT_VERSION).get("asked"), SCHEMA)
    except SpaceError as error:
        raise SpaceError(f"{path}: {error}") from error
