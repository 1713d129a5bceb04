"""Group the near-duplicates within each class, and exclude the copies that cross classes."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from data_prep.duplicates.alignment import Matches
from data_prep.duplicates.components import find_components
from data_prep.duplicates.conflicts import find_label_conflicts, find_split_leaks
from data_prep.duplicates.file_names import find_named_copies
from data_prep.duplicates.image_table import ImageTable
from data_prep.duplicates.search import find_matches
from data_prep.shards.manifest import SkippedFile, SplitRecord


def resolve_duplicates(
    table: ImageTable, pixel_digests: NDArray[np.uint64], keep_conflicts: bool
) -> tuple[dict[str, SplitRecord], list[SkippedFile]]:
    """Find the groups of `table`, and rewrite its shards if images have to be excluded.

    Args:
        table: The images.
        pixel_digests: A digest of each row's pixels.
        keep_conflicts: Whether to keep the images that have a copy in another class.

    Returns:
        The split records with their groups, and the excluded images.

    Raises:
        DataError: If most images of a class also have another label.
    """
    matches = find_matches(table, across_classes=not keep_conflicts)
    # Rows are sorted by label, so a stable sort puts the identical images of a class side by side.
    order = np.argsort(pixel_digests, kind="stable")
    adjacent = np.stack([order[:-1], order[1:]], 1)
    is_identical = pixel_digests[adjacent[:, 0]] == pixel_digests[adjacent[:, 1]]
    pairs = np.concatenate([adjacent[is_identical], matches.pairs])
    class_pairs = pairs[table.labels[pairs[:, 0]] == table.labels[pairs[:, 1]]]
    group_ids = find_components(len(table), [*class_pairs.tolist(), *_iter_named_copies(table)])

    reasons: dict[int, str] = {}
    if not keep_conflicts:
        reasons = find_label_conflicts(table, pairs, group_ids)
        is_unresolved = ~np.isin(matches.pairs, list(reasons)).any(1)
        unresolved = Matches(matches.pairs[is_unresolved], matches.scores[is_unresolved])
        leaks = find_split_leaks(table, unresolved, group_ids)
        reasons = leaks | reasons
    is_kept = np.ones(len(table), bool)
    is_kept[list(reasons)] = False
    excluded = [SkippedFile(path=table.paths[row], reason=reasons[row]) for row in sorted(reasons)]
    return table.write_records(group_ids, is_kept), excluded


def describe_groups(records: Mapping[str, SplitRecord]) -> list[str]:
    """Return a note on the number of near-duplicates, or no note if there are none."""
    sizes = [len(rows) for record in records.values() for rows in record.groups]
    if not sizes:
        return []
    return [
        f"{sum(sizes):,} images are copies or burst shots, in {len(sizes):,} "
        f"group{'s' * (len(sizes) > 1)} of up to {max(sizes):,}. Evaluation keeps each "
        "group together."
    ]


def _iter_named_copies(table: ImageTable) -> Iterator[list[int]]:
    offsets = table.class_offsets.tolist()
    for label, start, stop in zip(table.classes, offsets, offsets[1:], strict=False):
        for indices in find_named_copies(table.paths[start:stop], label):
            yield [start + index for index in indices]
