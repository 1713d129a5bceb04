"""Find the directories that are not classes: masks, unlabeled images and batches.

A directory is excluded if its name and its structure or pixels agree. If the evidence conflicts,
it is reported as ambiguous.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from data_prep.collection import normalize_name
from data_prep.errors import format_truncated_list
from data_prep.sources import directory_names as names
from data_prep.sources.masks import get_stem, have_mask_pixels, strip_mask_suffix
from data_prep.sources.sampling import sample_evenly

PathParts = tuple[str, ...]

_PAIRING_SAMPLE_COUNT = 8
_MASKS, _UNLABELED = "masks or annotations", "unlabeled images"


@dataclass
class DirectoryRoles:
    """The directories of a source that are not, or may not be, classes."""

    excluded: dict[PathParts, str] = field(default_factory=dict)
    """Directory -> a description of what it contains."""
    groups: dict[PathParts, str | None] = field(default_factory=dict)
    """The directories whose name is not part of the class names below them -> their split."""
    ambiguities: list[str] = field(default_factory=list)
    """One sentence for each directory that may or may not be a class."""


@dataclass(eq=False)
class _Directory:
    parts: PathParts
    images: list[str] = field(default_factory=list)
    children: dict[str, "_Directory"] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return names.to_snake_case(self.parts[-1]) if self.parts else ""

    @cached_property
    def split(self) -> str | None:
        return names.parse_split_directory(self.parts[-1])

    @property
    def path(self) -> str:
        return "/".join(self.parts)

    @property
    def innermost(self) -> "_Directory":
        """The first directory, from this one down, that has images or several subdirectories."""
        if self.images or len(self.children) != 1:
            return self
        return next(iter(self.children.values())).innermost

    @property
    def has_classes(self) -> bool:
        """Whether most of its images are in subdirectories, of which there are several."""
        inner = self.innermost
        return len(inner.children) > 1 and 2 * len(inner.images) < len(inner.all_images)

    @cached_property
    def all_images(self) -> list[str]:
        return [image for directory in self.iter_subtree() for image in directory.images]

    def iter_subtree(self) -> Iterator["_Directory"]:
        yield self
        for child in self.children.values():
            yield from child.iter_subtree()

    def list_class_names(self) -> set[str]:
        """Return the names of the classes below it. That of `cat/images` is `cat`."""
        return {
            parent.name if names.CONTAINER.fullmatch(child.name) else child.name
            for parent in self.iter_subtree()
            for child in parent.children.values()
            if child.images
        } - {self.name}


def split_directory_path(directory: str) -> PathParts:
    """Return the normalized components of a relative path. The root has none."""
    return tuple(filter(None, normalize_name(directory).split("/")))


def find_directory_roles(root: Path, images_by_directory: dict[str, list[str]]) -> DirectoryRoles:
    """Classify the directories under `root`. All paths are relative to it."""
    tree = _Directory(())
    for path, images in images_by_directory.items():
        directory = tree
        for part in split_directory_path(path):
            directory = directory.children.setdefault(part, _Directory((*directory.parts, part)))
        directory.images += images
    classifier = _Classifier(root, tree)
    classifier.classify_subdirectories(tree)
    return classifier.roles


class _Classifier:
    def __init__(self, root: Path, tree: _Directory) -> None:
        self.roles = DirectoryRoles()
        self._root = root
        self._tree = tree

    def classify_subdirectories(self, parent: _Directory) -> None:
        """Classify the subdirectories of `parent`, recursively."""
        for child in list(parent.children.values()):
            if self._contains_masks(child, parent):
                self._exclude_directory(child, parent, _MASKS)
        for child in list(parent.children.values()):
            if _is_named_unlabeled(child, parent):
                self._exclude_directory(child, parent, _UNLABELED)
        children = list(parent.children.values())
        containers = [
            child
            for child in children
            if (child.split or names.CONTAINER.fullmatch(child.name)) and child.has_classes
        ]
        # Among many classes, one that is named `train` may have subclasses.
        ordinary_count = sum(not _has_generic_name(child) for child in children)
        if containers and (len(containers) > 1 or ordinary_count <= 1):
            self._classify_container_siblings(parent, containers)
        elif len({child.split for child in children} & {"train", "val", "test"}) < 2 or (
            2 * ordinary_count > len(children)
        ):
            self._classify_class_siblings(parent)
        self._classify_batches(list(parent.children.values()))
        for child in parent.children.values():
            self.classify_subdirectories(child)

    def _exclude_directory(self, directory: _Directory, parent: _Directory, contents: str) -> None:
        self.roles.excluded[directory.parts] = contents
        del parent.children[directory.parts[-1]]

    def _add_ambiguity(self, directory: _Directory, alternative: str) -> None:
        self.roles.ambiguities.append(
            f"The directory {directory.path} may be a class, or {alternative}. Move it out of the "
            "source, or rename it if it is a class."
        )

    def _contains_masks(self, directory: _Directory, parent: _Directory) -> bool:
        if len(parent.children) < 2 and not parent.images:
            return False
        is_annotation = bool(names.ANNOTATION.fullmatch(directory.name))
        has_mask_name = is_annotation or bool(names.MASK.fullmatch(directory.name))
        if not has_mask_name and (directory.split or not self._has_paired_names(directory)):
            return False
        siblings = [child for child in parent.children.values() if child is not directory]
        others = [sibling for sibling in siblings if not _has_mask_name(sibling)]
        other_images = parent.images + [image for other in others for image in other.all_images]
        if not other_images:
            return False
        has_pixels = have_mask_pixels(self._root, directory.all_images, other_images)
        # Classes often number their files alike, so a shared name counts only if it is unique, or
        # if the other images are not a separate class.
        has_unique_pairs = len(others) > 1 and self._has_paired_names(directory)
        is_beside_images = any(names.CONTAINER.fullmatch(other.name) for other in others) or (
            not siblings and _share_file_names(directory, [parent])
        )
        if has_mask_name and (
            has_pixels or is_beside_images or (is_annotation and has_unique_pairs)
        ):
            return True
        if is_annotation and not re.search(r"(^|_)gt", directory.name):  # GT is also a car model.
            self._add_ambiguity(directory, "annotations, as its name suggests")
        elif has_pixels and (has_unique_pairs or is_beside_images):
            self._add_ambiguity(directory, "masks, as its pixels and file names suggest")
        elif (
            has_unique_pairs
            and (has_mask_name or _has_generic_name(directory))
            and _share_file_names(directory, others)
        ):
            self._add_ambiguity(directory, "derived images, as it repeats the classes' file names")
        return False

    def _has_paired_names(self, directory: _Directory) -> bool:
        """Return whether each of its files is named after exactly one other file."""
        sample = sample_evenly(directory.all_images, _PAIRING_SAMPLE_COUNT)
        stems = [(stem, strip_mask_suffix(stem)) for stem in map(get_stem, sample)]
        return all(self._stem_counts[base] == 1 + (base == stem) for stem, base in stems)

    @cached_property
    def _stem_counts(self) -> Counter[str]:
        return Counter(map(get_stem, self._tree.all_images))

    def _classify_container_siblings(
        self, parent: _Directory, containers: list[_Directory]
    ) -> None:
        """Classify the siblings of directories such as `train`, which contain the classes."""
        class_names = set().union(*(container.list_class_names() for container in containers))
        for child in list(parent.children.values()):
            if child in containers:
                continue
            inner = child.innermost
            own_class_names = child.list_class_names()
            if own_class_names and own_class_names <= class_names:
                if not child.split:  # More images of the same classes, as in `extra/cat`.
                    groups = [child, *(other for other in parent.children.values() if other.split)]
                    self.roles.groups |= {group.parts: group.split for group in groups + containers}
            elif child.has_classes:
                continue
            elif _has_generic_name(child) and _has_generic_name(inner):
                self._exclude_directory(child, parent, _UNLABELED)
            elif not child.split:
                self._add_ambiguity(
                    child, f"unlabeled images, as the other classes are in {containers[0].path}"
                )

    def _classify_class_siblings(self, parent: _Directory) -> None:
        """Find directories such as `test1` or `images` among class directories."""
        children = list(parent.children.values())
        classes = [child for child in children if not _has_generic_name(child)]
        has_numbered_classes = any(child.name[-1:].isdigit() for child in classes)
        for child in children:
            if child.has_classes or len(children) < 2:
                continue
            held_out = names.HELD_OUT.fullmatch(child.name)
            if held_out and len(classes) > 1:
                if held_out["suffix"] and not (has_numbered_classes and child.name[-1].isdigit()):
                    self._exclude_directory(child, parent, _UNLABELED)
                else:
                    self._add_ambiguity(child, "unlabeled test images")
            elif names.CONTAINER.fullmatch(child.name) and child.name.endswith(("images", "imgs")):
                self._add_ambiguity(child, "unlabeled images, as its name suggests")

    def _classify_batches(self, children: list[_Directory]) -> None:
        """Find batches that repeat the same classes, as in `batch1/cat` and `batch2/cat`."""
        if len(children) < 2 or not all(_has_batch_name(child.name) for child in children):
            return
        counts = Counter(name for child in children for name in child.list_class_names())
        if len(counts) < 2 or max(counts.values()) < 2:
            return
        if all(names.BATCH.fullmatch(child.name) for child in children):
            self.roles.groups |= {child.parts: None for child in children}
        else:
            paths = format_truncated_list((child.path for child in children), 3)
            self.roles.ambiguities.append(
                f"The directories {paths} have subdirectories with the same names. If those are "
                "the same classes, rename the directories to batch1, batch2 and so on."
            )


def _share_file_names(directory: _Directory, others: list[_Directory]) -> bool:
    """Return whether `directory` has a file that is named after the first one of each other."""
    stems = {strip_mask_suffix(get_stem(image)) for image in directory.all_images}
    return all(get_stem(other.all_images[0]) in stems for other in others)


def _has_batch_name(name: str) -> bool:
    return bool(names.BATCH.fullmatch(name) or names.POSSIBLE_BATCH.fullmatch(name))


def _has_mask_name(directory: _Directory) -> bool:
    return bool(names.ANNOTATION.fullmatch(directory.name) or names.MASK.fullmatch(directory.name))


def _has_generic_name(directory: _Directory) -> bool:
    patterns = (names.UNLABELED, names.HELD_OUT, names.CONTAINER, names.MISCELLANEOUS)
    return bool(directory.split) or any(pattern.fullmatch(directory.name) for pattern in patterns)


def _is_named_unlabeled(directory: _Directory, parent: _Directory) -> bool:
    if len(parent.children) < 2 or not names.UNLABELED.fullmatch(directory.name):
        return False
    # `no_label` is a real class next to `torn_label`, and so is `unsorted` next to `sorted`.
    keyword = re.search(r"label|sort|annotat|classif|tag", directory.name)
    return not keyword or not any(
        keyword[0] in sibling.name
        and not sibling.has_classes
        and not names.UNLABELED.fullmatch(sibling.name)
        for sibling in parent.children.values()
    )
