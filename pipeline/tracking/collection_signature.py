"""Recognizing an image collection by its content, at any stored size and as it grows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from data_prep import Dataset
from data_prep.shards.manifest import SPLIT_NAMES

_SAMPLE_SIZE = 1024
_MIN_OVERLAP = 0.5


@dataclass(frozen=True)
class CollectionSignature:
    """The class names of a dataset, and the digests of its source files."""

    classes: frozenset[str]
    image_digests: frozenset[int] | None = None
    """None if the shards do not store them."""
    is_sample: bool = False
    """Whether `image_digests` has only the smallest digests, which are a uniform sample."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Return the signature of all splits together."""
        splits = [split for split in map(dataset.split, SPLIT_NAMES) if len(split)]
        classes = frozenset(name for split in splits for name in split.classes)
        digests = [split.source_digests for split in splits if split.source_digests is not None]
        return cls(classes, frozenset(np.concatenate(digests).tolist()) if digests else None)

    def to_json(self) -> dict[str, Any]:
        """Serialize with a bounded sample of the digests."""
        digests = sorted(self.image_digests or ())
        return {
            "classes": sorted(self.classes),
            "images": [f"{digest:016x}" for digest in digests[:_SAMPLE_SIZE]],
            "is_sample": self.is_sample or len(digests) > _SAMPLE_SIZE,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        digests = frozenset(int(digest, 16) for digest in stored["images"])
        return cls(frozenset(stored["classes"]), digests or None, stored["is_sample"])

    def matches(self, other: Self) -> bool:
        """Return whether the two are states of one collection.

        They are if the smaller shares at least half of its images, and half of its class names,
        with the larger. Without image digests, one must have all class names of the other.
        """
        class_overlap = _compute_overlap(
            frozenset(map(str.casefold, self.classes)), frozenset(map(str.casefold, other.classes))
        )
        if self.image_digests is None or other.image_digests is None:
            return class_overlap == 1
        # A sample says nothing about the digests above its largest.
        limits = [max(item.image_digests or ()) for item in (self, other) if item.is_sample]
        limit = min(limits, default=2**64)
        first, second = (
            frozenset(digest for digest in digests if digest <= limit)
            for digests in (self.image_digests, other.image_digests)
        )
        return min(class_overlap, _compute_overlap(first, second)) >= _MIN_OVERLAP


def _compute_overlap[T](first: frozenset[T], second: frozenset[T]) -> float:
    """Return the fraction of the smaller set that is in the larger."""
    return len(first & second) / max(1, min(len(first), len(second)))
