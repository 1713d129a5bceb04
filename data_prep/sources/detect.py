"""Detect the format of a source, and dispatch it to the matching reader.

The files of a directory are tried in this order:

1. Image files, labeled by label tables, Stanford Cars annotations or class directories.
2. The formats in `readers.READERS`.
3. Archives, which are extracted and then detected in the same way.
"""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from data_prep.cache import get_stat_signature
from data_prep.catalog.benchmarks import BENCHMARKS, GLYPHS, suggest_dataset_name
from data_prep.catalog.downloads import fetch_raw_files
from data_prep.collection import ImageCollection, Spool, normalize_name
from data_prep.errors import DataError, format_truncated_list
from data_prep.file_listing import filter_by_suffix, list_files
from data_prep.shards.manifest import is_shard_directory
from data_prep.sources.archives import ARCHIVE_SUFFIXES, extract_archives
from data_prep.sources.image_files import NO_TABLE_MESSAGE, LabelOptions, read_image_files
from data_prep.sources.readers import find_reader
from data_prep.sources.tables.labeling import read_label_table
from data_prep.sources.tables.parsing import TABLE_SUFFIXES
from data_prep.sources.tables.table import ColumnOptions

MAX_ARCHIVE_DEPTH = 3
LAYOUT_VERSION = 3
"""Part of every signature. Increment it when the same files get other labels, to rebuild shards."""


@dataclass(frozen=True)
class DetectedSource:
    """A source whose format is known. Slow work, such as extraction, is deferred to `read`."""

    name: str
    """The default dataset name."""
    signature: str
    """A digest that changes whenever the source's files change."""
    read: Callable[[Path, Spool], ImageCollection]
    """`read(temp_directory, spool)`. Its items may refer to both, which must outlive decoding."""


def detect_source(
    source: str | Path,
    split_tables: Sequence[Path],
    *,
    path_column: str | None = None,
    label_column: str | None = None,
    directory_labels: bool = False,
) -> DetectedSource:
    """Detect the format of `source`, and download it first if it names a benchmark.

    Args:
        source: A file, a directory, or the name of a dataset in the catalog.
        split_tables: The files of `--splits` that list images, and so supply the labels.
        path_column: See `api.prepare`.
        label_column: See `api.prepare`.
        directory_labels: See `api.prepare`.

    Raises:
        DataError: If `source` does not exist, or contains no labeled images in a known format.
    """
    columns = ColumnOptions(path_column, label_column)
    return _detect_source(source, LabelOptions(columns, directory_labels, tuple(split_tables)))


def _detect_source(source: str | Path, options: LabelOptions) -> DetectedSource:
    path = Path(source).expanduser().resolve()
    name = normalize_name(path.name)
    if path.is_file():
        name = name.partition(".")[0] or name
        if filter_by_suffix([path.name], *TABLE_SUFFIXES):
            return _wrap_collection(name, read_label_table(path, options.columns))
        return _detect_container_files(name, path.parent, [path.name], options, 0, [])
    if path.is_dir() and (files := list_files(path)):
        return _detect_directory(name, path, files, options, 0)
    catalog_name = str(source).lower()
    if catalog_name == GLYPHS:
        generator_code = Path(__file__).with_name("glyphs.py").read_bytes()
        return DetectedSource(GLYPHS, hashlib.sha256(generator_code).hexdigest(), _read_glyphs)
    if catalog_name in BENCHMARKS:
        detected = _detect_source(fetch_raw_files(BENCHMARKS[catalog_name]), options)

        def read_benchmark(temp_directory: Path, spool: Spool) -> ImageCollection:
            return replace(detected.read(temp_directory, spool), benchmark=catalog_name)

        return replace(detected, read=read_benchmark)
    if is_shard_directory(path):
        raise DataError(f"{source} contains prepared shards. Pass the original images instead.")
    if path.is_dir():
        raise DataError(f"{source} is empty. Add one subdirectory of images for each class.")
    raise DataError(
        f"{source} is not a file, a directory or a known dataset. {suggest_dataset_name(name)}"
    )


def _detect_directory(
    name: str, root: Path, files: list[str], options: LabelOptions, archive_depth: int
) -> DetectedSource:
    collection = read_image_files(root, files, options)
    if collection.items:
        return _wrap_collection(name, collection)
    return _detect_container_files(name, root, files, options, archive_depth, collection.notes)


def _detect_container_files(
    name: str,
    root: Path,
    files: list[str],
    options: LabelOptions,
    archive_depth: int,
    notes: list[str],
) -> DetectedSource:
    """Detect a format from `READERS`, or else archives, without opening any file.

    `notes` say why the source's tables and directories label no images.
    """
    reader = find_reader(files)
    archives = filter_by_suffix(files, *ARCHIVE_SUFFIXES)
    if reader is None and not archives:
        contents = format_truncated_list(map(normalize_name, files), 3) or "no files"
        raise DataError(
            f"Found no labeled classes in {name}, which contains {contents}. Put the images of "
            "each class in a separate subdirectory, with at least two classes, or add a UTF-8 CSV "
            f"file with the columns `path` and `label`. {' '.join(notes)}".rstrip()
        )
    if reader is not None and options.columns != ColumnOptions():
        raise DataError(NO_TABLE_MESSAGE)

    def read_collection(temp_directory: Path, spool: Spool) -> ImageCollection:
        if reader is not None:
            return reader.read_files(root, reader.select_files(files), spool)
        if archive_depth == MAX_ARCHIVE_DEPTH:
            raise DataError(
                f"Archives in {name} are nested more than {MAX_ARCHIVE_DEPTH} levels deep. "
                "Extract them first."
            )
        extracted_root = Path(tempfile.mkdtemp(dir=temp_directory))
        extract_archives(root, archives, sorted(set(files) - set(archives)), extracted_root)
        extracted = _detect_directory(
            name, extracted_root, list_files(extracted_root), options, archive_depth + 1
        )
        return extracted.read(temp_directory, spool)

    signature = _compute_signature((file, str(root / file)) for file in files)
    return DetectedSource(name, signature, read_collection)


def _read_glyphs(_temp_directory: Path, spool: Spool) -> ImageCollection:
    from data_prep.sources.glyphs import generate_glyphs  # Imports Matplotlib.

    return generate_glyphs(spool)


def _wrap_collection(name: str, collection: ImageCollection) -> DetectedSource:
    """Return the source for a collection of image files that has already been read."""
    files = (
        (f"{item.label} {item.path} {item.split}", str(item.content)) for item in collection.items
    )
    signature = _compute_signature(files, repr((collection.notes, collection.skipped)))
    return DetectedSource(name, signature, lambda *_: collection)


def _compute_signature(files: Iterable[tuple[str, str]], prefix: str = "") -> str:
    """Hash `prefix`, then the description and stat signature of each (description, path) pair."""
    hasher = hashlib.sha256(f"{LAYOUT_VERSION} {prefix}".encode())
    for description, path in files:
        stat_signature = "missing"
        with suppress(OSError, ValueError):
            stat_signature = get_stat_signature(path)
        hasher.update(f"{description!a} {stat_signature}\n".encode())
    return hasher.hexdigest()
