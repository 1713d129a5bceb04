"""Deterministic sampling, for heuristics that need not inspect every file or row."""

from collections.abc import Sequence


def sample_evenly[T](values: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` of `values`, evenly spaced."""
    count = min(max_count, len(values))
    return [values[index * len(values) // count] for index in range(count)]
