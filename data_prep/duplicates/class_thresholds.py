"""Estimate the score that two images of a class need in order to be near-duplicates.

With a fixed camera or a template, all images of a class match, so a pair must exceed the score of
the class's random pairs. Those also match if the class is mostly one burst, which is told apart.
"""

import numpy as np

from data_prep.duplicates.alignment import PairScores, score_candidates
from data_prep.duplicates.candidates import Candidates, Descriptors, correlate_pairs, orient_pairs
from data_prep.duplicates.features import THUMBNAIL_SIZE, Floats, Indices, Thumbnails
from data_prep.duplicates.image_table import ImageTable

_PAIR_COUNT = 16
_BASELINE_QUANTILE = 0.35
_MIN_CLASS_SIZE = 8
# Images smaller than a thumbnail have few independent pixels, and correlate more by chance.
_MIN_SMALL_IMAGE_SCORE = 1.25
# The fraction of random pairs that match if about half of a class shows one scene.
_MIN_SCENE_MATCH_RATE = 0.25
_MAX_OTHER_ROW_COUNT = 4096
_MAX_UNRELATED_SCORE = 0.15
_MAX_BURST_LOCAL_DIFFERENCE = 0.25


class ThresholdEstimator:
    """Compares samples of a dataset's images. It is safe to use from several threads."""

    def __init__(self, table: ImageTable, thumbnails: Thumbnails, descriptors: Descriptors) -> None:
        self._table = table
        self._thumbnails = thumbnails
        self._descriptors = descriptors

    def compute_threshold(self, label: int) -> float:
        """Return the score that exceeds the likeness of two distinct images of class `label`."""
        baseline = float(np.quantile(self._score_distinct_pairs(label), _BASELINE_QUANTILE))
        minimum = _MIN_SMALL_IMAGE_SCORE if self._table.size < THUMBNAIL_SIZE else 0
        return max(minimum, min(2 * baseline + 0.35, baseline + 1.2))

    def _score_distinct_pairs(self, label: int) -> Floats:
        """Score random pairs of the class, or pairs with other classes if those may be copies."""
        rows, rng = self._table.get_class_rows(label), np.random.default_rng(0)
        first = rng.integers(len(rows), size=_PAIR_COUNT)
        has_other_classes = len(self._table.classes) > 1
        if len(rows) < _MIN_CLASS_SIZE and has_other_classes:
            return self._score_pairs(
                rows[first], self._sample_other_rows(label, _PAIR_COUNT)
            ).scores
        second = (first + rng.integers(1, len(rows), _PAIR_COUNT)) % len(rows)
        pairs = self._score_pairs(rows[first], rows[second])
        if pairs.is_match.mean() < _MIN_SCENE_MATCH_RATE or not has_other_classes:
            return pairs.scores
        scene_row = rows[first[np.where(pairs.is_match, pairs.scores, 0).argmax()]]
        other_classes = self._score_pairs(scene_row, self._find_similar_rows(scene_row, label))
        # One match can be a frame with a wrong label.
        is_shared_background = other_classes.is_match.sum() > 1
        if is_shared_background or not self._is_burst(scene_row, rows, pairs):
            return pairs.scores
        return other_classes.scores

    def _is_burst(self, scene_row: int, rows: Indices, pairs: PairScores) -> bool:
        """Return whether the scene is a burst, and not the background of all of a class's `rows`.

        A background has other content in some region of each image, and is in every image.
        """
        if np.median(pairs.local_differences[pairs.is_match]) < _MAX_BURST_LOCAL_DIFFERENCE:
            return True
        order = np.argsort(correlate_pairs(self._descriptors, np.array([scene_row]), rows))
        least_similar = rows[order[:_PAIR_COUNT]]
        # A fixed camera needs no rotation, and the estimated one can be wrong.
        identity = np.tile(np.eye(2, 3, dtype=np.float32), (len(least_similar), 1, 1))
        candidates = Candidates(np.full_like(least_similar, scene_row), least_similar, identity)
        scores = score_candidates(candidates, self._thumbnails).scores
        return bool(scores.min() < _MAX_UNRELATED_SCORE)

    def _find_similar_rows(self, row: int, label: int) -> Indices:
        """Return the images of other classes whose descriptors are nearest to that of `row`."""
        others = np.unique(self._sample_other_rows(label, _MAX_OTHER_ROW_COUNT))
        correlations = correlate_pairs(self._descriptors, np.array([row]), others)
        return others[np.argsort(correlations)[-_PAIR_COUNT:]]

    def _sample_other_rows(self, label: int, count: int) -> Indices:
        """Sample the other classes uniformly, so that no large class dominates the result."""
        rng, offsets = np.random.default_rng(0), self._table.class_offsets
        class_count = len(self._table.classes)
        labels = (label + rng.integers(1, class_count, count)) % class_count
        return rng.integers(offsets[labels], offsets[labels + 1])

    def _score_pairs(self, queries: Indices | int, targets: Indices) -> PairScores:
        candidates = orient_pairs(
            self._descriptors, np.broadcast_to(queries, targets.shape), targets
        )
        return score_candidates(candidates, self._thumbnails)
