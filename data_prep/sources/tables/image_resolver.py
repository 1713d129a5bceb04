"""Resolve the path in a table's row to an image file."""

import os.path
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from data_prep.collection import find_split_in_path, normalize_name
from data_prep.errors import DataError, format_truncated_list
from data_prep.file_listing import IMAGE_SUFFIXES
from data_prep.sources.directory_names import ANNOTATION, MASK, parse_split_directory, to_snake_case

_URL_PREFIX = re.compile(r"[a-z][a-z0-9]+://|/data/(upload|local-files)/")


class ImageResolver:
    """Resolves a path relative to the table, one from another machine, a URL or a file name."""

    def __init__(self, root: Path, list_images: Callable[[], list[str]]) -> None:
        """`list_images` returns paths relative to `root`. It is called lazily."""
        self.root = root
        self._list_images = list_images

    def find_matches(self, table: Path, cell: str) -> list[str]:
        """Return the absolute paths of all files that `cell`, a value in `table`, can refer to."""
        path = cell.replace("\\", "/")
        direct_path = f"{table.parent}/{path}" if path[:1] != "/" else path
        if os.path.isfile(direct_path):  # noqa: PTH113 (Path.is_file raises for an overlong name)
            return [os.path.normpath(direct_path)]
        if is_url := bool(_URL_PREFIX.match(path)):
            # Label Studio serves a local file as /data/local-files/?d=PATH.
            path = unquote(path.partition("?d=")[2] or path.partition("?")[0])
        parts = _split_path(path)
        same_name = self._images_by_stem.get(parts[-1], [])
        matches = [image for image in same_name if _have_same_suffix(_split_path(image), parts)]
        if not matches and is_url:
            # A server's directories say nothing about the local ones, and Label Studio prefixes
            # the name of an upload with eight hexadecimal digits.
            original_name = _to_upload_name(re.sub(r"^[0-9a-f]{8}-", "", parts[-1]))
            matches = same_name or self._images_by_upload_name.get(original_name, [])
        if not matches and (image := self._resolve_miniimagenet_name(path)):
            matches = [image]
        return [f"{self.root}/{image}" for image in matches]

    def resolve(self, table: Path, cell: str, label: str, split: str | None) -> str | None:
        """Return the absolute path of the image in a row of `table`, or None if no file matches.

        Raises:
            DataError: If several files match. The message is a clause about the row.
        """
        matches = self.find_matches(table, cell)
        if len(matches) < 2:
            return next(iter(matches), None)
        split = split or find_split_in_path(to_snake_case(table.stem))
        tie_breakers: list[Callable[[Path], bool]] = [
            lambda image: image.name == Path(cell.replace("\\", "/")).name,
            lambda image: label in image.parts,
            lambda image: bool(split) and split in map(parse_split_directory, image.parts),
            lambda image: (self.root / image).is_relative_to(table.parent),
            lambda image: not any(map(_is_mask_directory, image.parent.parts)),
        ]
        images = [match.removeprefix(f"{self.root}/") for match in matches]
        for is_preferred in tie_breakers:
            preferred = [image for image in images if is_preferred(Path(normalize_name(image)))]
            images = preferred or images
            if len(images) == 1:
                return f"{self.root}/{images[0]}"
        raise DataError(
            f"has the ambiguous path {cell}, which matches {format_truncated_list(images)}. Use "
            "paths relative to the table"
        )

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        images_by_stem = defaultdict(list)
        for image in self._list_images():
            images_by_stem[_split_path(image)[-1]].append(image)
        return dict(images_by_stem)

    @cached_property
    def _images_by_upload_name(self) -> dict[str, list[str]]:
        images_by_name: dict[str, list[str]] = defaultdict(list)
        for stem, images in self._images_by_stem.items():
            images_by_name[_to_upload_name(stem)] += images
        return images_by_name

    @cached_property
    def _images_by_wordnet_id(self) -> dict[str, list[tuple[int, str]]]:
        """The sorted (image number, path) pairs of files named as in ImageNet, for each class."""
        images_by_id = defaultdict(list)
        for stem, images in self._images_by_stem.items():
            if images and (match := re.fullmatch(r"(n\d{8})_(\d+)", stem)):
                images_by_id[match[1]].append((int(match[2]), images[0]))
        return {wordnet_id: sorted(images) for wordnet_id, images in images_by_id.items()}

    def _resolve_miniimagenet_name(self, name: str) -> str | None:
        """Resolve Ravi and Larochelle's names: a WordNet id, then a 1-based index in the class."""
        if match := re.fullmatch(r"(n\d{8})(\d{8})\.jpg", name):
            images = self._images_by_wordnet_id.get(match[1], [])
            index = int(match[2]) - 1
            if 0 <= index < len(images):
                return images[index][1]
        return None


def _split_path(path: str) -> list[str]:
    """Return lowercase path components without the extension, which tables often get wrong."""
    path = normalize_name(path).lower()
    path = path.rpartition(".")[0] if path.endswith(IMAGE_SUFFIXES) else path
    return [part for part in path.split("/") if part not in (".", "..")] or [""]


def _have_same_suffix(first_parts: list[str], second_parts: list[str]) -> bool:
    """Return whether the shorter list of path components is a suffix of the longer one."""
    length = min(len(first_parts), len(second_parts))
    return first_parts[-length:] == second_parts[-length:]


def _to_upload_name(stem: str) -> str:
    """Replace spaces and remove punctuation, as Label Studio does in the name of an upload."""
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))


def _is_mask_directory(name: str) -> bool:
    return any(pattern.fullmatch(to_snake_case(name)) for pattern in (ANNOTATION, MASK))
