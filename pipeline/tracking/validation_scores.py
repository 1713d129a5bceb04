"""validation.json: the record in a registered model with which later models are compared."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from data_prep import Dataset
from data_prep.cache import compute_digest
from pipeline.evaluation.confidence_intervals import compute_episode_ci95
from pipeline.schemas.result import RunResult
from pipeline.tracking.collection_signature import CollectionSignature

_TASK_KEYS = ("eval.way", "eval.shot", "eval.query", "eval.seed", "eval.folds")
# With fewer near-duplicates, grouping them hardly changes a score.
_MIN_DUPLICATE_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class ValidationScores:
    """A model's accuracy on each sample: a final validation episode, or a closed set's image.

    Release 0.1 stored only `task`, `pixel_digest` and `accuracies`.
    """

    task: dict[str, Any]
    """The config values that determine the samples."""
    pixel_digest: str
    """A digest of the stored validation split, which depends on the image size."""
    accuracies: list[float]
    collection: CollectionSignature
    source_digest: str | None = None
    """A digest of the validation split's source files and their labels."""
    weights: list[float] | None = None
    """Each image's weight in a closed set's metric."""
    groups: list[int] | None = None
    """Equal for near-duplicate images."""
    image_digests: list[int] | None = None
    """Each image's source digest."""
    class_ci95: float | None = None
    has_grouped_duplicates: bool = False
    """Whether the split has many near-duplicates, and the score kept them together."""
    start_time: float = 0
    """When the model's MLflow run was created."""

    @property
    def is_closed_set(self) -> bool:
        return bool(self.task["eval.folds"])

    @property
    def mean(self) -> float:
        return float(np.average(self.accuracies, weights=self.weights))

    @property
    def ci95(self) -> float:
        """The interval of `mean` over classes if that is known, and otherwise over samples."""
        return self.class_ci95 or compute_episode_ci95(np.array(self.accuracies))

    @classmethod
    def from_result(cls, result: RunResult, dataset: Dataset, start_time: float) -> Self:
        """Extract the scores of the best model of a run on `dataset`."""
        best = result["best"]
        samples, split = (
            best["validation_episodes"],
            dataset.split("train" if dataset.closed_set else "val"),
        )
        source_digest = image_digests = None
        if (digests := split.source_digests) is not None:
            labels = np.repeat(split.classes, split.counts).tolist()
            pairs = list(zip(labels, digests.tolist(), strict=True))
            # A closed set's images are paired by digest, and episodes depend on the row order.
            source_digest = compute_digest(sorted(pairs) if dataset.closed_set else pairs)
            image_digests = digests[samples["rows"]].tolist() if "rows" in samples else None
        duplicate_fraction = 1 - len(np.unique(split.groups)) / len(split)
        return cls(
            task={key: best["config"].get(key) for key in _TASK_KEYS},
            pixel_digest=samples["data"],
            accuracies=samples["accuracies"],
            collection=CollectionSignature.from_dataset(dataset),
            source_digest=source_digest,
            weights=samples.get("weights"),
            groups=samples.get("groups"),
            image_digests=image_digests,
            class_ci95=best["validation"]["class_ci95"],
            has_grouped_duplicates=bool(best["config"].get("eval.group_duplicates"))
            and duplicate_fraction >= _MIN_DUPLICATE_FRACTION,
            start_time=start_time,
        )

    def to_json(self) -> dict[str, Any]:
        """Serialize for validation.json."""
        return {
            "task": self.task | {"data": self.pixel_digest},
            "accuracies": self.accuracies,
            "collection": self.collection.to_json(),
            "source": self.source_digest,
            "weights": self.weights,
            "groups": self.groups,
            "images": [f"{digest:016x}" for digest in self.image_digests or ()],
            "class_ci95": self.class_ci95,
            "grouped": self.has_grouped_duplicates,
            "start_time": self.start_time,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], train_classes: list[str]) -> Self:
        """Invert `to_json`. For release 0.1, `train_classes` identifies the collection."""
        collection = CollectionSignature(frozenset(train_classes))
        if "collection" in stored:
            collection = CollectionSignature.from_json(stored["collection"])
        return cls(
            task={key: stored["task"].get(key) for key in _TASK_KEYS},
            pixel_digest=stored["task"]["data"],
            accuracies=stored["accuracies"],
            collection=collection,
            source_digest=stored.get("source"),
            weights=stored.get("weights"),
            groups=stored.get("groups"),
            image_digests=[int(digest, 16) for digest in stored.get("images", ())] or None,
            class_ci95=stored.get("class_ci95"),
            has_grouped_duplicates=stored.get("grouped", False),
            start_time=stored.get("start_time", 0),
        )
