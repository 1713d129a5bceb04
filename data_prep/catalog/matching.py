"""Detect whether a collection is a benchmark, and compare it with the published dataset."""

import re
from collections import Counter
from collections.abc import Mapping

from data_prep.catalog.benchmarks import BENCHMARKS, Benchmark
from data_prep.collection import ImageCollection
from data_prep.errors import DataError, OptionRemedy, OptionRequiredError, format_truncated_list
from data_prep.shards.manifest import SPLIT_NAMES


def detect_benchmark(collection: ImageCollection) -> Benchmark | None:
    """Return the benchmark that `collection` is a copy of, or None.

    Unless the reader has identified it, a benchmark matches if it contains every class of the
    collection, and the collection contains more than half of the benchmark's classes.
    """
    if collection.benchmark:
        return BENCHMARKS.get(collection.benchmark)
    labels = collection.list_labels()
    for benchmark in BENCHMARKS.values():
        class_keys = {benchmark.get_class_key(label) for label in labels}
        if (
            class_keys <= benchmark.split_by_class_key.keys()
            and 2 * len(class_keys) > len(benchmark.split_by_class_key)
            and any(
                re.search(benchmark.signature_pattern, f"{item.label} {item.path}")
                for item in collection.items
            )
        ):
            return benchmark
    return None


def apply_benchmark_split(collection: ImageCollection, benchmark: Benchmark) -> dict[str, str]:
    """Normalize `collection` in place, and return the published split of each class name.

    Images that are not part of the benchmark are skipped, and labels that have the same class key
    are merged into one class name.

    Raises:
        DataError: If the classes are numbered from 0, or a whole split is missing.
    """
    if benchmark.exclude_pattern:
        is_excluded = re.compile(benchmark.exclude_pattern).search
        reason = f"not part of {benchmark.name}"
        collection.skipped += [
            {"path": item.path, "reason": reason}
            for item in collection.items
            if is_excluded(item.path)
        ]
        collection.items = [item for item in collection.items if not is_excluded(item.path)]
    parsed_keys = {label: benchmark.get_class_key(label) for label in collection.list_labels()}
    if "0" in parsed_keys.values():
        raise DataError(
            f"The source's classes are numbered from 0, but those of {benchmark.name} from 1. "
            "Renumber them, or label them by name."
        )
    split_by_key = benchmark.split_by_class_key
    key_by_label = {label: key for label, key in parsed_keys.items() if key and key in split_by_key}
    if not key_by_label:
        return _apply_source_split(collection, benchmark)
    name_by_key: dict[str, str] = {}
    for label, key in key_by_label.items():
        name = benchmark.get_class_name(key) if benchmark.get_class_name else label
        name_by_key.setdefault(key, name)
    for index, item in enumerate(collection.items):
        if item.label in key_by_label:
            collection.items[index] = item._replace(label=name_by_key[key_by_label[item.label]])
    assignment = {name: split_by_key[key] for key, name in name_by_key.items()}
    if empty_splits := [split for split in SPLIT_NAMES if split not in assignment.values()]:
        missing_keys = [key for key, split in split_by_key.items() if split in empty_splits]
        raise OptionRequiredError(
            f"This copy of {benchmark.name} is incomplete: it has no {' or '.join(empty_splits)} "
            f"classes (missing: {format_truncated_list(missing_keys)}).",
            _make_remedy(benchmark),
        )
    return assignment


def _apply_source_split(collection: ImageCollection, benchmark: Benchmark) -> dict[str, str]:
    """Keep the splits of a copy that has no class keys, if each has the published class count."""
    classes = {(item.split, item.label) for item in collection.items}
    actual_counts = Counter(split for split, _ in classes)
    expected_counts = Counter(benchmark.split_by_class_key.values())
    if actual_counts != expected_counts:
        actual, expected = (
            "/".join(str(counts[split]) for split in SPLIT_NAMES)
            for counts in (actual_counts, expected_counts)
        )
        labels = format_truncated_list(collection.list_labels(), 3)
        raise OptionRequiredError(
            f"This is not a complete {benchmark.name}: no label ({labels}) matches one of its "
            f"classes, and train/val/test have {actual} classes, not {expected}.",
            _make_remedy(benchmark),
        )
    collection.prefix_labels_with_split()
    collection.notes.append(
        "The files have no class names, so only the class count of each split was verified."
    )
    return {item.label: str(item.split) for item in collection.items}


def _make_remedy(benchmark: Benchmark) -> OptionRemedy:
    download = f"Download {benchmark.required_files}"
    instruction = f"{download}; or pass --dataset custom to use these images."
    return OptionRemedy("--dataset custom", instruction, f"{download}.")


def list_differences(benchmark: Benchmark, class_counts: Mapping[str, int]) -> list[str]:
    """Describe how a copy with `class_counts` images in each class differs from the benchmark."""
    differences = []
    if (missing_count := len(benchmark.split_by_class_key) - len(class_counts)) > 0:
        present_keys = set(map(benchmark.get_class_key, class_counts))
        missing_keys = [key for key in benchmark.split_by_class_key if key not in present_keys]
        differences.append(
            f"{missing_count:,} classes are missing ({format_truncated_list(missing_keys)})"
        )
    if (image_count := sum(class_counts.values())) != benchmark.image_count:
        differences.append(f"it has {image_count:,} images, not {benchmark.image_count:,}")
    if expected_count := benchmark.images_per_class:
        mismatches = [
            f"{name} has {count}" for name, count in class_counts.items() if count != expected_count
        ]
        if mismatches:
            differences.append(
                f"each class should have {expected_count} ({format_truncated_list(mismatches)})"
            )
    return differences
