"""Assign each class to the train, val or test split."""

from collections import defaultdict
from difflib import get_close_matches

from data_prep.cache import compute_digest
from data_prep.catalog.benchmarks import Benchmark
from data_prep.collection import ImageCollection, ImageRecord
from data_prep.errors import DataError, format_truncated_list
from data_prep.shards.manifest import SPLIT_NAMES

SplitAssignment = dict[str, str]
"""Class name -> split name."""

HELD_OUT_FRACTION = 0.2  # of the classes, for each of val and test
DEFAULT_WAY = 5
MIN_CLASSES_TO_SPLIT = 4 * DEFAULT_WAY


def assign_from_lists(
    collection: ImageCollection, classes_by_split: dict[str, list[str]], benchmark: Benchmark | None
) -> SplitAssignment:
    """Assign classes as the `--splits` files list them. Unlisted classes are not assigned.

    The classes of a benchmark are matched by class key, so their spelling may differ.

    Raises:
        DataError: If a listed class is not in `collection`, or is listed in two splits.
    """

    def get_match_key(name: str) -> str:
        class_key = benchmark.get_class_key(name) if benchmark else None
        return class_key or name.replace("\N{NO-BREAK SPACE}", " ")

    label_by_key = {get_match_key(label): label for label in collection.list_labels()}
    assignment: SplitAssignment = {}
    for split, names in classes_by_split.items():
        for name in names:
            label = label_by_key.get(get_match_key(name))
            if label is None:
                matches = get_close_matches(name, label_by_key.values(), n=1)
                remedy = f"Did you mean {matches[0]!r}?" if matches else "Fix or remove that line."
                raise DataError(
                    f"--splits lists {name!r} in {split}, but the source has no such class. "
                    + remedy
                )
            if assignment.setdefault(label, split) != split:
                raise DataError(
                    f"--splits lists {label!r} in both {assignment[label]} and {split}. "
                    "List each class in one split."
                )
    collection.notes.append("Classes follow --splits.")
    return assignment


def get_source_assignment(collection: ImageCollection) -> SplitAssignment:
    """Return the splits that the source defines, or {} unless each class is in exactly one."""
    splits_by_label: dict[str, set[str | None]] = defaultdict(set)
    for item in collection.items:
        splits_by_label[item.label].add(item.split)
    if any(len(splits - {None}) > 1 for splits in splits_by_label.values()):
        collection.notes.append("The source's splits share classes, so they were merged.")
    assignment = {
        label: split
        for label, (split, *other_splits) in splits_by_label.items()
        if split and not other_splits
    }
    return assignment if len(assignment) == len(splits_by_label) else {}


def assign_all_to_train(collection: ImageCollection) -> SplitAssignment:
    """Assign every class to the train split.

    Raises:
        DataError: If `collection` has fewer than two classes.
    """
    labels = collection.list_labels()
    if len(labels) < 2:
        contents = f"only the class {labels[0]}" if labels else "no images"
        raise DataError(f"The source has {contents}. Provide at least two classes.")
    return dict.fromkeys(labels, "train")


def assign_custom_splits(
    collection: ImageCollection, source_assignment: SplitAssignment, seed: int
) -> SplitAssignment:
    """Assign the classes of a dataset for which no published split is used.

    `source_assignment` is kept if it has all three splits, or if one missing split can be sampled
    from its training classes. Otherwise the classes are split at random with `seed`, or all go to
    the train split if there are fewer than `MIN_CLASSES_TO_SPLIT`.
    """
    all_train = assign_all_to_train(collection)
    source_splits = list(source_assignment.values())
    missing_splits = tuple(split for split in SPLIT_NAMES if split not in source_splits)
    notes = collection.notes
    if not missing_splits:
        notes.append("Classes follow the source's train, val and test splits.")
        return source_assignment
    if len(missing_splits) == 1:
        if source_splits.count("train") >= 2 * DEFAULT_WAY:
            notes.append(
                f"Classes follow the source's splits. It has no {missing_splits[0]} split, so one "
                f"was sampled from its training classes with seed {seed}."
            )
            return _hold_out_classes(source_assignment, missing_splits, seed)
        notes.append(
            f"The source has no {missing_splits[0]} split and too few training classes to sample "
            "one, so its splits were merged."
        )
    if len(all_train) < MIN_CLASSES_TO_SPLIT:
        notes.append(
            f"{len(all_train)} classes are too few to split by class ({MIN_CLASSES_TO_SPLIT} are "
            "needed), so all are in train, for the closed-set protocol."
        )
        return all_train
    notes.append(f"The images were split by class, at random, with seed {seed}.")
    return _hold_out_classes(all_train, ("val", "test"), seed)


def _hold_out_classes(
    assignment: SplitAssignment, target_splits: tuple[str, ...], seed: int
) -> SplitAssignment:
    """Move a fraction of the training classes to each of `target_splits`."""
    train_labels = [label for label, split in assignment.items() if split == "train"]
    # This order determines the dataset fingerprint, so existing runs depend on it.
    train_labels.sort(key=lambda label: compute_digest(seed, label))
    classes_per_split = max(DEFAULT_WAY, round(HELD_OUT_FRACTION * len(train_labels)))
    new_splits = [split for split in target_splits for _ in range(classes_per_split)]
    return assignment | dict(zip(train_labels, new_splits, strict=False))


def group_by_split(
    collection: ImageCollection, assignment: SplitAssignment
) -> dict[str, list[ImageRecord]]:
    """Return each split's items, sorted by label and path. Unassigned classes are excluded."""
    items_by_split: dict[str, list[ImageRecord]] = {split: [] for split in SPLIT_NAMES}
    unassigned_labels = set()
    for item in sorted(collection.items, key=lambda item: (item.label, item.path)):
        if item.label in assignment:
            items_by_split[assignment[item.label]].append(item)
        else:
            unassigned_labels.add(item.label)
    if unassigned_labels:
        names = format_truncated_list(sorted(unassigned_labels))
        collection.notes.append(f"Classes that are in no split were excluded: {names}.")
    return items_by_split
