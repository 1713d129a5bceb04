"""The schema of `manifest.json`, which describes a shard directory.

The keys in the `to_dict`, `from_dict` and `to_json` methods and in the TypedDicts are the stored
format. Dataclass field names are not, and can be renamed.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

from data_prep.cache import compute_digest
from data_prep.errors import DataError, format_truncated_list

FORMAT_VERSION = 1
# Part of the source signature. Increment it when a source would give different shards, so that
# cached ones are rebuilt.
BUILD_VERSION = 6
MANIFEST_FILENAME = "manifest.json"
CONTACT_SHEET_FILENAME = "contact_sheet.png"
SPLIT_NAMES = ("train", "val", "test")
SHARD_FILENAME_PATTERN = re.compile(r"(train|val|test)-\d{5,}-[0-9a-f]{12}\.arrow")
REBUILD_HINT = "Prepare the dataset again with `python -m data_prep SOURCE --out DIR`."

ImageKind = Literal["photo", "drawing"]


class SkippedFile(TypedDict):
    """A file of the source that is not in the dataset."""

    path: str
    reason: str


class DuplicateImage(TypedDict):
    """An image whose stored pixels equal those of the earlier image `same_as`."""

    path: str
    split: str
    same_as: str
    same_as_split: str
    removed: bool


@dataclass(frozen=True)
class Shard:
    """The manifest entry of one Arrow file."""

    file: str
    """The file name, without a directory."""
    row_count: int
    byte_count: int
    crc32: int

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "file": self.file,
            "rows": self.row_count,
            "bytes": self.byte_count,
            "crc32": self.crc32,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Parse the stored form. Raises ValueError for a file name that is not a shard's."""
        if not SHARD_FILENAME_PATTERN.fullmatch(data["file"]):
            raise ValueError(f"invalid shard file name {data['file']}")
        return cls(
            file=data["file"], row_count=data["rows"], byte_count=data["bytes"], crc32=data["crc32"]
        )


@dataclass(frozen=True)
class SplitRecord:
    """The manifest entry of one split."""

    classes: dict[str, int]
    """Class name -> image count, in label order."""
    pixels_sha256: str
    """The SHA-256 of the images' pixel digests, in row order."""
    shards: list[Shard]
    groups: list[list[int]] = field(default_factory=list)
    """The ascending row indices of each group of two or more near-duplicate images."""

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "classes": self.classes,
            "pixels_sha256": self.pixels_sha256,
            "shards": [shard.to_dict() for shard in self.shards],
            **({"groups": self.groups} if self.groups else {}),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Parse the stored form. Raises ValueError if it is inconsistent with its row count."""
        shards = [Shard.from_dict(shard) for shard in data["shards"]]
        image_count = sum(data["classes"].values())
        row_count = sum(shard.row_count for shard in shards)
        if image_count != row_count:
            raise ValueError(f"a split has {image_count} images but {row_count} shard rows")
        groups = data.get("groups", [])
        if not all(rows and 0 <= min(rows) <= max(rows) < row_count for rows in groups):
            raise ValueError(f"a group has a row index outside 0 to {row_count - 1}")
        return cls(data["classes"], data["pixels_sha256"], shards, groups)


@dataclass(frozen=True)
class Manifest:
    """The description of a prepared dataset."""

    name: str
    size: int
    """The height and width of every stored image, in pixels."""
    channels: int
    kind: ImageKind
    """Drawings, such as characters, must not be mirrored by augmentation."""
    default_size: int
    """The default input size for networks that are trained from scratch."""
    default_task: tuple[int, int, int]
    """The default way, shot and query."""
    closed_set: bool
    """Whether all classes are in the train split."""
    preprocessing: dict[str, Any]
    """The steps from an image file to the stored pixels, which `read_image` can repeat."""
    source_signature: str
    """A digest of the options and the source's file metadata. A change triggers a rebuild."""
    splits: dict[str, SplitRecord]
    notes: list[str] = field(default_factory=list)
    """Messages for the user about how the source was interpreted."""
    skipped: list[SkippedFile] = field(default_factory=list)
    duplicates: list[DuplicateImage] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        """A digest of the classes, splits and pixels. Runs store it, so it must not change."""
        records = [self.splits[name] for name in SPLIT_NAMES]
        contents = [(record.classes, record.pixels_sha256) for record in records]
        return compute_digest(self.size, self.channels, contents)

    @property
    def shards(self) -> list[Shard]:
        """The shards of all splits."""
        return [shard for split in self.splits.values() for shard in split.shards]

    def to_json(self) -> bytes:
        """Return the content of `manifest.json`."""
        data = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.fingerprint,
            "name": self.name,
            "size": self.size,
            "channels": self.channels,
            "kind": self.kind,
            "usual_size": self.default_size,
            "usual_task": self.default_task,
            "closed_set": self.closed_set,
            "preprocessing": self.preprocessing,
            "source_signature": self.source_signature,
            "splits": {name: split.to_dict() for name, split in self.splits.items()},
            "notes": self.notes,
            "skipped": self.skipped,
            "duplicates": self.duplicates,
        }
        return json.dumps(data, indent=1, ensure_ascii=False).encode()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Convert decoded JSON. `parse_manifest` also validates the version and fingerprint."""
        return cls(
            name=data["name"],
            size=data["size"],
            channels=data["channels"],
            kind=data["kind"],
            default_size=data["usual_size"],
            default_task=tuple(data["usual_task"]),
            closed_set=data["closed_set"],
            preprocessing=data["preprocessing"],
            source_signature=data["source_signature"],
            splits={name: SplitRecord.from_dict(data["splits"][name]) for name in SPLIT_NAMES},
            notes=data.get("notes", []),
            skipped=data.get("skipped", []),
            duplicates=data.get("duplicates", []),
        )


def is_shard_directory(directory: Path) -> bool:
    """Return whether `directory` has a manifest written by `data_prep`, even a corrupt one."""
    try:
        content = (directory / MANIFEST_FILENAME).read_bytes()
        return is_shard_manifest(content, (entry.name for entry in directory.iterdir()))
    except OSError:
        return False


def is_shard_manifest(content: bytes, sibling_filenames: Iterable[str]) -> bool:
    """Return whether a `manifest.json` was written by `data_prep`, and not by another program."""
    return b'"source_signature"' in content or any(
        map(SHARD_FILENAME_PATTERN.fullmatch, sibling_filenames)
    )


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest in `directory`, without verifying the shards.

    Raises:
        DataError: If the file cannot be read, or `parse_manifest` rejects it.
    """
    path = directory / MANIFEST_FILENAME
    try:
        return parse_manifest(path.read_bytes(), str(path))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. {REBUILD_HINT}") from None


def parse_manifest(content: bytes, location: str) -> Manifest:
    """Parse and validate the content of a manifest. `location` names it in error messages.

    Raises:
        DataError: If it is corrupt, has another format version, has a class in two splits, or
            does not match its fingerprint.
    """
    try:
        data = json.loads(content)
        if (version := data["format_version"]) != FORMAT_VERSION:
            raise DataError(
                f"{location} has format version {version}, but this release reads version "
                f"{FORMAT_VERSION}. {REBUILD_HINT}"
            )
        stored_fingerprint = data["fingerprint"]
        manifest = Manifest.from_dict(data)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{location} is corrupt ({error!r}). {REBUILD_HINT}") from None
    split_counts = Counter(name for split in manifest.splits.values() for name in split.classes)
    if shared_classes := [name for name, count in split_counts.items() if count > 1]:
        names = format_truncated_list(shared_classes)
        raise DataError(f"The splits in {location} share classes: {names}. {REBUILD_HINT}")
    if stored_fingerprint != manifest.fingerprint:
        raise DataError(f"{location} was modified: its fingerprint does not match. {REBUILD_HINT}")
    return manifest
