"""The desired content of one MLflow run. This module does not import MLflow."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from data_prep import Dataset
from pipeline.schemas.result import RunResult

PARENT_KEY = "parent"
"""The run key of a search or a training. A trial's key is its number."""
DESCRIPTION_TAG = "mlflow.note.content"
DIGEST_LENGTH = 32
"""MLflow limits a dataset's digest to 36 characters."""


class RunStatus(StrEnum):
    """MLflow's run statuses."""

    RUNNING = "RUNNING"
    FINISHED = "FINISHED"
    FAILED = "FAILED"
    KILLED = "KILLED"


class MetricPoint(NamedTuple):
    """One value of a metric. A point is logged once for each name, step and timestamp."""

    name: str
    value: float
    step: int
    timestamp: float
    """A Unix time, in seconds."""


@dataclass(frozen=True)
class Artifact:
    """A file or directory to upload."""

    path: Path
    write_without_images: Callable[[Path], None] | None = field(default=None, repr=False)
    """Writes a copy without the user's images to a given path. None if it contains none."""


class ModelRegistration(NamedTuple):
    """A saved model to add to the registry, the result that describes it, and its dataset."""

    directory: Path
    result: RunResult
    dataset: Dataset


@dataclass(frozen=True)
class RunState:
    """Everything that an MLflow run should contain."""

    name: str
    status: RunStatus
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: list[MetricPoint] = field(default_factory=list)
    artifacts: list[Artifact] = field(default_factory=list)
    upload_images: bool = False
    """Whether the artifacts keep their images even if the store is remote."""
    experiment_tags: dict[str, str] = field(default_factory=dict)
    model: ModelRegistration | None = None
    child_plan_id: str | None = None
    """The plan of a search whose parent run is nested under this run."""

    def with_name_tag(self) -> Self:
        """Return a copy with the tag that renames a run. MLflow rejects one that is not `name`."""
        return replace(self, tags=self.tags | {"mlflow.runName": self.name})

    def to_unfinished(self, error: BaseException | None) -> Self:
        """Return a copy that has failed with `error`, or was interrupted if it is no Exception."""
        status, tags = RunStatus.KILLED, {"state": "interrupted"}
        if isinstance(error, Exception):
            status, tags = RunStatus.FAILED, {"state": "failed", "reason": str(error)}
        return replace(self, status=status, tags=self.tags | tags)

    def compute_digest(self) -> str:
        """Return a digest of all fields. It covers the artifacts' paths, but not their content."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:DIGEST_LENGTH]


def compute_content_digest(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the concatenated files at `paths`, descending into directories."""
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()
