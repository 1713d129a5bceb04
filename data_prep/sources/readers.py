"""The registry of dataset file formats. To support a new format, add a `Reader` to `READERS`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from data_prep.collection import ImageCollection, Spool
from data_prep.sources.arrays import read_array_files, select_array_files
from data_prep.sources.parquet import read_parquet_files, select_parquet_files


@dataclass(frozen=True)
class Reader:
    """The two functions that support one file format.

    A reader is used when class directories and label tables do not label the source's images. The
    caller unpacks archives, detects changed files, splits the classes and decodes the images.
    """

    select_files: Callable[[list[str]], list[str]]
    """`select_files(files)` returns the files that are in this format, judging by name only.

    `files` has the sorted paths of all files in the source, relative to its root directory.
    """

    read_files: Callable[[Path, list[str], Spool], ImageCollection]
    """`read_files(root, files, spool)` returns the labeled images in the selected `files`.

    An item's content is the absolute path of an image file, or `spool.add(image)` for an image that
    is embedded in another file. Invalid input raises `DataError`. It is called only when shards
    must be built, so import any slow library inside it.
    """


# The first reader that selects a file is used.
READERS = (
    Reader(select_parquet_files, read_parquet_files),
    Reader(select_array_files, read_array_files),
)


def find_reader(files: list[str]) -> Reader | None:
    """Return the first reader that selects any of `files`, or None."""
    return next((reader for reader in READERS if reader.select_files(files)), None)
