"""Find the pairs of images that show the same scene, with bounded work for each image."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from data_prep.duplicates.alignment import Matches, verify_candidates
from data_prep.duplicates.candidates import (
    DESCRIPTOR_LENGTH,
    compute_descriptors,
    propose_cropped_pairs,
    propose_uncropped_pairs,
)
from data_prep.duplicates.class_thresholds import ThresholdEstimator
from data_prep.duplicates.components import find_components
from data_prep.duplicates.features import (
    THUMBNAIL_SIZE,
    Indices,
    Thumbnails,
    compute_coarse_features,
    make_thumbnails,
)
from data_prep.duplicates.image_table import ImageTable
from data_prep.images.worker_pool import count_usable_cores
from data_prep.progress import track_progress

# A larger dataset is searched for cropped copies only if a sample of its images has some.
MAX_EXHAUSTIVE_IMAGES = 2000
_SAMPLE_IMAGE_COUNT = 640
_MIN_SAMPLE_MATCH_RATE = 0.02
_MAX_TARGET_COUNT = 4096
_BATCH_SIZE = 32
# In a smaller group, each image also has candidates outside the group.
_MIN_SATURATED_GROUP_SIZE = 4
_MAX_THREAD_COUNT = 8

_SearchTask = tuple[Indices, Indices | range]
"""Query rows, and the target rows to compare them with."""


def find_matches(table: ImageTable, across_classes: bool) -> Matches:
    """Return the pairs of rows that are copies or burst shots.

    Args:
        table: The images.
        across_classes: Whether to include pairs with different labels.
    """
    thread_count = min(count_usable_cores(), _MAX_THREAD_COUNT)
    with tempfile.TemporaryFile(dir=table.directory) as file:
        shape = (len(table), THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        executor = ThreadPoolExecutor(thread_count)
        try:
            thumbnails = np.asarray(np.memmap(file, np.uint8, "r+", shape=shape))
            return _Search(table, thumbnails, executor, across_classes).run()
        finally:
            executor.shutdown(cancel_futures=True)


class _Search:
    def __init__(
        self, table: ImageTable, thumbnails: Thumbnails, executor: Executor, across_classes: bool
    ) -> None:
        self._table = table
        self._thumbnails = thumbnails
        self._executor = executor
        self._across_classes = across_classes
        self._descriptors = np.empty((len(table), DESCRIPTOR_LENGTH), np.complex64)
        self._estimator = ThresholdEstimator(table, thumbnails, self._descriptors)
        self._thresholds = np.full(len(table.classes), np.nan)

    def run(self) -> Matches:
        self._describe_images()
        matches = self._match_images()
        # An image has only a few candidates, so a long burst can be found in several parts.
        while tasks := list(self._iter_group_tasks(matches)):
            links = self._search_crops(tasks)
            if not len(links.pairs):
                break
            matches = self._merge_matches([matches, links])
        return matches

    def _match_images(self) -> Matches:
        candidates = propose_uncropped_pairs(self._descriptors)
        uncropped = self._merge_matches(
            self._executor.map(lambda pairs: verify_candidates(pairs, self._thumbnails), candidates)
        )
        tasks = list(self._iter_class_tasks())
        if len(self._table) > MAX_EXHAUSTIVE_IMAGES:
            sample = tasks[:: max(1, len(self._table) // _SAMPLE_IMAGE_COUNT)]
            sampled = self._search_crops(sample)
            new_queries = np.unique(
                sampled.pairs[~np.isin(sampled.pairs, uncropped.pairs).all(1), 0]
            )
            if len(new_queries) <= _MIN_SAMPLE_MATCH_RATE * sum(len(rows) for rows, _ in sample):
                return self._merge_matches([uncropped, sampled])
        elif self._across_classes:
            tasks += self._iter_split_tasks()
        return self._merge_matches([uncropped, self._search_crops(tasks)])

    def _describe_images(self) -> None:
        """Fill the thumbnails and the descriptors."""
        batch_size = max(1, min(256, 2**21 // self._table.size**2 // 3))
        batches, row_count = [], 0
        for view in (view for split in self._table.splits for view in split.views):
            for start in range(0, len(view), batch_size):
                batches.append((row_count + start, view[start : start + batch_size]))
            row_count += len(view)

        def describe_batch(start: int, images: Thumbnails) -> None:
            rows = slice(start, start + len(images))
            self._thumbnails[rows] = thumbnails = make_thumbnails(images)
            self._descriptors[rows] = compute_descriptors(compute_coarse_features(thumbnails))[:, 0]

        list(self._executor.map(describe_batch, *zip(*batches, strict=True)))

    def _iter_class_tasks(self) -> Iterator[_SearchTask]:
        """Compare each image with its class, or with its neighbors by file name in a large one."""
        offsets = self._table.class_offsets.tolist()
        for start, stop in itertools.pairwise(offsets):
            for queries in _split_into_batches(start, stop):
                yield queries, _select_neighbors(int(queries[0]), start, stop)

    def _iter_split_tasks(self) -> Iterator[_SearchTask]:
        """Compare each image of val and test with the earlier splits."""
        offsets = np.cumsum([len(split) for split in self._table.splits]).tolist()
        for start, stop in itertools.pairwise(offsets):
            for queries in _split_into_batches(start, stop):
                yield queries, range(start)

    def _iter_group_tasks(self, matches: Matches) -> Iterator[_SearchTask]:
        """Compare one image of each large group with those of its class's other large groups."""
        labels = self._table.labels
        class_pairs = matches.pairs[labels[matches.pairs[:, 0]] == labels[matches.pairs[:, 1]]]
        roots, sizes = np.unique(
            find_components(len(labels), class_pairs.tolist()), return_counts=True
        )
        roots = roots[sizes >= _MIN_SATURATED_GROUP_SIZE]
        for class_roots in np.split(roots, np.flatnonzero(np.diff(labels[roots])) + 1):
            for indices in _split_into_batches(0, len(class_roots) if len(class_roots) > 1 else 0):
                targets = _select_neighbors(int(indices[0]), 0, len(class_roots))
                yield class_roots[indices], class_roots[targets]

    def _search_crops(self, tasks: list[_SearchTask]) -> Matches:
        def run_task(task: _SearchTask) -> Matches:
            queries, targets = task
            features = compute_coarse_features(self._thumbnails[queries])
            candidates = propose_cropped_pairs(
                features, queries, self._descriptors, np.asarray(targets)
            )
            return verify_candidates(candidates, self._thumbnails)

        results = self._executor.map(run_task, tasks)
        return self._merge_matches(track_progress(results, len(tasks), "Finding near-duplicates"))

    def _merge_matches(self, results: Iterable[Matches]) -> Matches:
        """Concatenate `results`, without the pairs that do not stand out from their classes."""
        empty = Matches(np.empty((0, 2), np.intp), np.empty(0, np.float32))
        pairs, scores = map(np.concatenate, zip(empty, *results, strict=True))
        labels = self._table.labels[pairs]
        new_labels = np.unique(labels[np.isnan(self._thresholds[labels])])
        self._thresholds[new_labels] = list(
            self._executor.map(self._estimator.compute_threshold, new_labels)
        )
        is_match = scores > self._thresholds[labels].max(1)
        if not self._across_classes:
            is_match &= labels[:, 0] == labels[:, 1]
        return Matches(pairs[is_match], scores[is_match])


def _select_neighbors(index: int, start: int, stop: int) -> range:
    """Return up to `_MAX_TARGET_COUNT` indices around `index`, from `start` to `stop`."""
    first = min(index - _MAX_TARGET_COUNT // 2, stop - _MAX_TARGET_COUNT)
    return range(max(start, first), stop)[:_MAX_TARGET_COUNT]


def _split_into_batches(start: int, stop: int) -> list[Indices]:
    batch_count = -(-(stop - start) // _BATCH_SIZE)
    return np.array_split(np.arange(start, stop), batch_count) if batch_count else []
