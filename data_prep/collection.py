"""`ImageCollection`, which every reader returns, and helpers for its labels and split names."""

import io
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_prep.shards.manifest import SkippedFile

_SPLIT_ALIAS_PATTERNS = {
    "train": "train|training|base",
    "val": "val|valid|validation|dev",
    "test": "test|testing|novel",
}


class SpoolRange(NamedTuple):
    """The byte range of one image in a spool file."""

    file: str
    offset: int
    length: int
    shape: tuple[int, ...] | None
    """The shape of raw uint8 pixels, or None for an encoded image."""


class ImageRecord(NamedTuple):
    """One labeled image that has not been decoded yet."""

    label: str
    """The class name."""
    path: str
    """Identifies the image within the source. Stored in the shard's `path` column."""
    content: str | SpoolRange
    """The absolute path of an image file, or the result of `Spool.add`."""
    split: str | None = None
    """The split that the source assigns it to, if any: "train", "val" or "test"."""


@dataclass
class ImageCollection:
    """The labeled images of one source."""

    items: list[ImageRecord]
    benchmark: str | None = None
    """The catalog name, if the file layout alone identifies the dataset."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user, which are printed and stored in the manifest."""
    skipped: list[SkippedFile] = field(default_factory=list)

    def list_labels(self) -> list[str]:
        """Return the distinct class names, sorted."""
        return sorted({item.label for item in self.items})

    def prefix_labels_with_split(self) -> None:
        """Rename each class to `SPLIT/LABEL`, for sources whose class ids restart in each split."""
        self.items = [
            item._replace(label=f"{item.split}/{item.label.removeprefix(f'{item.split}/')}")
            for item in self.items
        ]


class Spool:
    """An append-only temporary file for embedded images, which keeps them out of memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, image: bytes | NDArray[np.uint8]) -> SpoolRange:
        """Append an encoded image, or pixels [height, width, channels], and return its range."""
        data, shape = (image, None) if isinstance(image, bytes) else (image.tobytes(), image.shape)
        return SpoolRange(self._file.name, self._file.tell(), self._file.write(data), shape)


def open_content(content: str | SpoolRange) -> str | IO[bytes] | NDArray[np.uint8]:
    """Convert an item's `content` to the path, stream or array that `decode_image` accepts."""
    if isinstance(content, str):
        return content
    with Path(content.file).open("rb") as file:
        file.seek(content.offset)
        data = file.read(content.length)
    if content.shape is None:
        return io.BytesIO(data)
    return np.frombuffer(data, np.uint8).reshape(content.shape)


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, with undecodable bytes escaped.

    File names then match across systems: macOS decomposes accents, and Linux allows any bytes.
    """
    if name.isascii():
        return name
    return unicodedata.normalize(
        "NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    )


def format_numeric_label(class_id: object) -> str:
    """Return a name such as `class 007` for a class that has only a numeric id.

    Without the prefix, the name could match a benchmark's class key.
    """
    return f"class {class_id:0>3}"


def find_split_in_path(path: str) -> str | None:
    """Return the last split named in a path such as `data/train-00000-of-00013.parquet`, if any."""
    tokens = re.split(r"[\W_]+", path)
    return next(filter(None, map(parse_split_name, reversed(tokens))), None)


def parse_split_name(name: str) -> str | None:
    """Map an alias such as `Validation`, `seg_train` or `test_set` to its split, or to None."""
    for split, aliases in _SPLIT_ALIAS_PATTERNS.items():
        if re.fullmatch(rf"(.*[-_ ])?({aliases})([-_ ]?(set|data|images))?", name, re.IGNORECASE):
            return split
    return None
