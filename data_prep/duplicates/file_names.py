"""Recognize the file names that augmentation tools and file managers give to copies."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

_EXTENSION = r"(?:jpe?g|png|bmp|gif|tiff?|webp|hei[cf]|avif)"
_COPY_SUFFIX_PATTERN = re.compile(
    rf"""(?:
        (?:[-_]{_EXTENSION})?\.rf\.[0-9a-z]+
        | (?:[ ]-[ ]|[-_ ])copy(?:[-_ ]?\d{{1,2}})?
        | [-_ ]aug(?:mented|mentation)?(?:[-_ ]?\d{{1,3}})?
        | [ ]?\(\d{{1,2}}\)
        | \.{_EXTENSION}
    )$""",
    re.VERBOSE,
)
# Browsers and cameras give these names to unrelated images, and then number them.
_GENERIC_STEM_PATTERN = re.compile(
    r"|download|file|images?|img|index|original|photo|pic(ture)?|screenshot|unnamed|untitled"
    r"|(hq|maxres)?default|th|oip"
)
_MAX_NUMBERED_COPIES = 5
_MAX_COPIES_OF_MISSING_ORIGINAL = 10


def find_named_copies(paths: Sequence[str], label: str) -> Iterator[list[int]]:
    """Yield the indices into `paths`, the files of class `label`, of each original's copies."""
    directories, names = [], []
    indices_by_stem = defaultdict(list)
    for index, path in enumerate(paths):
        directory, _, filename = path.rpartition("/")
        directories.append(directory)
        names.append(filename.lower().rsplit(".", 1)[0])
        indices_by_stem[_remove_copy_suffixes(names[-1])].append(index)
    for stem, indices in indices_by_stem.items():
        if len(indices) == 1 or _GENERIC_STEM_PATTERN.fullmatch(stem):
            continue
        if stem == label.rpartition("/")[2].lower():
            continue
        # `train/1.jpg` and `test/1.jpg` are unrelated, and each has its own copies.
        is_stem_reused = sum(names[index] == stem for index in indices) > 1
        indices_by_directory = defaultdict(list)
        for index in indices:
            indices_by_directory[directories[index] if is_stem_reused else ""].append(index)
        for related in indices_by_directory.values():
            if _are_copies([names[index].removeprefix(stem) for index in related], len(paths)):
                yield related
            else:
                yield from _group_by_original_name(related, names)


def _remove_copy_suffixes(name: str) -> str:
    while match := _COPY_SUFFIX_PATTERN.search(name):
        name = name[: match.start()]
    return name


def _are_copies(suffixes: list[str], class_size: int) -> bool:
    """Return whether files with one stem and these `suffixes` ("" for none) are copies."""
    original_count = suffixes.count("")
    if original_count > 1:
        return False
    # Renaming many files at once in Windows gives `trip (1)`, `trip (2)`, ... and no `trip`.
    if numbers := {match[0] for suffix in suffixes if (match := re.match(r" ?\(\d+\)", suffix))}:
        return original_count == 1 and len(numbers) <= _MAX_NUMBERED_COPIES
    return len(suffixes) <= max(class_size / 2, _MAX_COPIES_OF_MISSING_ORIGINAL)


def _group_by_original_name(indices: list[int], names: list[str]) -> Iterator[list[int]]:
    """Group numbered originals with their own copies, as `trip (1)` with `trip (1) - Copy`."""
    indices_by_original = defaultdict(list)
    for index in indices:
        if match := re.match(r".*?\(\d+\)", names[index]):
            indices_by_original[match[0]].append(index)
    for related in indices_by_original.values():
        if len({names[index] for index in related}) > 1:
            yield related
