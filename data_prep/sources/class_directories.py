"""Label images by their directory, at any depth, with or without split directories."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from data_prep.catalog.matching import detect_benchmark
from data_prep.collection import ImageCollection, ImageRecord, normalize_name
from data_prep.errors import format_truncated_list
from data_prep.file_listing import list_subdirectories
from data_prep.sources.directory_names import (
    BATCH,
    POSSIBLE_BATCH,
    parse_split_directory,
    to_snake_case,
)
from data_prep.sources.directory_roles import (
    DirectoryRoles,
    PathParts,
    find_directory_roles,
    split_directory_path,
)
from data_prep.sources.masks import find_mask_files

_MAX_LISTED_EMPTY_CLASSES = 20


@dataclass(frozen=True)
class DirectoryLabels:
    """A source's images as its directories label them, and the reasons to doubt those labels."""

    collection: ImageCollection
    """It has no items if there are fewer than two class directories."""
    ambiguity: str | None
    """If set, the labels must not be used unless the user confirms them."""
    may_be_batches: bool
    """Whether the classes have names such as `part1`, so that any table is more credible."""


def read_class_directories(root: Path, images: list[str]) -> DirectoryLabels:
    """Label each of `images`, which are relative to `root`, by its directory.

    Masks, unlabeled directories and images outside every class directory are skipped.
    """
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.rpartition("/")[0]].append(image)
    roles = find_directory_roles(root, images_by_directory)
    if roles != DirectoryRoles():
        # Some benchmarks exclude their own extra directories, and their class names must not vary.
        unfiltered = _label_images(root, images, DirectoryRoles(), set())
        if (benchmark := detect_benchmark(unfiltered)) and benchmark.exclude_pattern:
            return DirectoryLabels(unfiltered, None, may_be_batches=False)
    collection = _label_images(root, images, roles, find_mask_files(root, images))
    if empty_classes := _find_empty_classes(root, collection, images_by_directory):
        names = format_truncated_list(empty_classes, _MAX_LISTED_EMPTY_CLASSES)
        collection.notes.append(f"These directories have no images, and are not classes: {names}.")

    labels = collection.list_labels()
    snake_case_labels = [to_snake_case(label.rpartition("/")[2]) for label in labels]
    ambiguities = roles.ambiguities
    if labels and all(map(BATCH.fullmatch, snake_case_labels)):
        ambiguities = [format_batch_ambiguity(labels)]
    may_be_batches = all(
        BATCH.fullmatch(label) or POSSIBLE_BATCH.fullmatch(label) for label in snake_case_labels
    )
    return DirectoryLabels(collection, next(iter(ambiguities), None), may_be_batches)


def format_batch_ambiguity(labels: list[str]) -> str:
    """Return the message for class directories that are named like batches."""
    return (
        f"The directories {format_truncated_list(labels, 3)} are named like batches of files, and "
        "no table labels their images. Add a CSV file with the columns `path` and `label`."
    )


def _label_images(
    root: Path, images: list[str], roles: DirectoryRoles, mask_files: set[str]
) -> ImageCollection:
    parts_by_directory = {
        directory: split_directory_path(directory)
        for directory in {image.rpartition("/")[0] for image in images}
    }
    exclusions = {
        directory: parts[:depth]
        for directory, parts in parts_by_directory.items()
        for depth in range(len(parts) + 1)
        if parts[:depth] in roles.excluded
    }
    label_and_split = _parse_directories(
        {key: parts for key, parts in parts_by_directory.items() if key not in exclusions},
        roles.groups,
    )
    collection = ImageCollection([])
    excluded_counts: Counter[PathParts] = Counter()
    root_prefix = f"{root}/"
    for image in images:
        directory, path = image.rpartition("/")[0], normalize_name(image)
        label, split = label_and_split.get(directory, ("", None))
        if excluded := exclusions.get(directory):
            excluded_counts[excluded] += 1
            reason = f"in a directory of {roles.excluded[excluded]}"
            collection.skipped.append({"path": path, "reason": reason})
        elif image in mask_files:
            collection.skipped.append({"path": path, "reason": "the mask of another image"})
        elif label:
            collection.items.append(ImageRecord(label, path, root_prefix + image, split))
        else:
            collection.skipped.append({"path": path, "reason": "not in a class directory"})
    if excluded_counts:
        descriptions = format_truncated_list(
            f"{'/'.join(parts)} ({count:,} {roles.excluded[parts]})"
            for parts, count in excluded_counts.items()
        )
        collection.notes.append(
            f"These directories are not classes, and were excluded: {descriptions}. Rename any "
            "that is a class."
        )
    return collection


def _find_empty_classes(
    root: Path, collection: ImageCollection, image_directories: Iterable[str]
) -> list[str]:
    """Return the names of the directories that are siblings of a class and have no images."""
    used_names = {part for path in image_directories for part in split_directory_path(path)}
    label_by_directory = {
        str(item.content).rpartition("/")[0]: item.label for item in collection.items
    }
    parents = set()
    for directory, label in label_by_directory.items():
        path = Path(directory).relative_to(root)
        class_name = label.rpartition("/")[2]
        parents |= {
            root / ancestor.parent
            for ancestor in (path, *path.parents)
            if normalize_name(ancestor.name) == class_name
        }
    names = {normalize_name(name) for parent in parents for name in list_subdirectories(parent)}
    return sorted(names - used_names)


def _parse_directories(
    parts_by_directory: dict[str, PathParts], groups: dict[PathParts, str | None]
) -> dict[str, tuple[str, str | None]]:
    """Map each directory to its class name, or "" if it has none, and its split."""
    split_directories = _find_split_directories(parts_by_directory.values())
    splits: dict[str, str | None] = dict.fromkeys(parts_by_directory)
    class_paths = {}
    # Remove split and batch directories from each path, so that a class has one path in all.
    for directory, parts in parts_by_directory.items():
        removed_depths = set()
        for depth in range(len(parts)):
            prefix = parts[: depth + 1]
            if prefix in groups or (prefix in split_directories and not splits[directory]):
                splits[directory] = (
                    splits[directory] or split_directories.get(prefix) or groups[prefix]
                )
                removed_depths.add(depth)
                if len(parts) > depth + 2 and parts[depth + 1] == parts[depth]:  # train/train/CLASS
                    removed_depths.add(depth + 1)
        class_paths[directory] = tuple(
            part for depth, part in enumerate(parts) if depth not in removed_depths
        )
    class_names = _derive_class_names(set(class_paths.values()))
    return {
        directory: (class_names[parts], splits[directory])
        for directory, parts in class_paths.items()
    }


def _find_split_directories(paths: Iterable[PathParts]) -> dict[PathParts, str]:
    """Map each directory that represents a split to that split.

    The name alone is not enough: `train` is also a CIFAR-100 class. At least half of a directory's
    children must have split names, and they must name at least two different splits.
    """
    children: dict[PathParts, set[str]] = defaultdict(set)
    for parts in paths:
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    split_directories = {}
    for parent, names in children.items():
        candidates = {
            (*parent, name): split for name in names if (split := parse_split_directory(name))
        }
        if len(set(candidates.values())) > 1 and 2 * len(candidates) >= len(names):
            split_directories.update(candidates)
    return split_directories


def _derive_class_names(paths: set[PathParts]) -> dict[PathParts, str]:
    """Map each directory that contains images to its class name, or to "" if it has none.

    The name is the path without the prefix that all classes share. A subdirectory of a directory
    that contains images belongs to the same class.
    """
    class_paths = set(paths)
    while class_paths:
        levels = zip(*class_paths, strict=False)
        common_levels = takewhile(lambda names: len(set(names)) == 1, levels)
        common_prefix = tuple(names[0] for names in common_levels)
        if common_prefix not in class_paths:
            break
        class_paths.remove(common_prefix)  # Its images are siblings of the class directories.
    class_roots = {
        path: next(path[:end] for end in range(len(path) + 1) if path[:end] in class_paths)
        for path in class_paths
    }
    # Also remove a common last component, as in Tiny ImageNet's CLASS/images/*.jpg.
    has_common_suffix = len({root[-1] for root in class_roots.values()}) == 1 and all(
        len(root) > len(common_prefix) + 1 for root in class_roots.values()
    )
    name_end = -1 if has_common_suffix else None
    class_names = dict.fromkeys(paths, "")
    for path, root in class_roots.items():
        class_names[path] = "/".join(root[len(common_prefix) : name_end])
    return class_names
