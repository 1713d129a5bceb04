"""The connected components of linked rows."""

from collections.abc import Iterable

import numpy as np

from data_prep.duplicates.features import Indices


def find_components(row_count: int, links: Iterable[list[int]]) -> Indices:
    """Return a component id for each row, given lists of rows that belong together."""
    parents = list(range(row_count))

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for first, *others in links:
        for other in others:
            parents[find_root(other)] = find_root(first)
    return np.array([find_root(row) for row in range(row_count)], np.intp)
