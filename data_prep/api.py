"""The public entry points: `load` opens a dataset, and `prepare` converts a source to shards.

The readers and the builder are imported inside `prepare`, so that opening existing shards needs
only NumPy and PyArrow.
"""

import logging
import shlex
import tempfile
from dataclasses import astuple
from pathlib import Path

from data_prep.cache import compute_digest, get_shard_cache_directory
from data_prep.dataset import Dataset
from data_prep.errors import DataError, OptionRequiredError
from data_prep.shards.directory import build_if_stale
from data_prep.shards.manifest import BUILD_VERSION, Manifest, is_shard_directory
from data_prep.shards.remote import RemoteDirectory, parse_location, redact_uri
from data_prep.summary import format_summary

logger = logging.getLogger(__name__)


def load(source: str | Path, *, large: bool = False, closed_set: bool = False) -> Dataset:
    """Open a dataset, preparing it into the cache first if `source` is not yet in shards.

    Args:
        source: A shard directory or URI, or any source that `prepare` accepts.
        large: Passed to `prepare`. Ignored for existing shards.
        closed_set: Passed to `prepare`. Ignored for existing shards.

    Raises:
        DataError: If the source cannot be prepared, or the shards are corrupt.
    """
    location = parse_location(source)
    if isinstance(location, RemoteDirectory):
        return Dataset(location.download())
    if is_shard_directory(location):
        return Dataset(location)
    try:
        return prepare(location, None, large=large, closed_set=closed_set)
    except OptionRequiredError as error:
        # Callers of `load`, such as `pipeline.search`, do not accept the options of `prepare`.
        option = error.remedies[0].option
        command = f"python -m data_prep {shlex.quote(str(source))} --out DIR {option}"
        raise DataError(f"{error} Run `{command}`, then pass DIR as --data.") from None


def prepare(
    source: str | Path,
    out: str | Path | None,
    *,
    dataset: str | None = None,
    size: int | None = None,
    splits: str | Path | None = None,
    seed: int = 0,
    skip_unreadable: bool = False,
    large: bool = False,
    closed_set: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    directory_labels: bool = False,
) -> Dataset:
    """Convert `source` to shards, unless `out` is already up to date, and open the result.

    Args:
        source: A local directory, archive, label table, Parquet, pickle or npz file, or the name
            of a dataset in the catalog.
        out: The output directory or URI, or None to write into the cache.
        dataset: The benchmark that `source` is a copy of, or "custom" for none. By default it is
            detected from the class names.
        size: The stored image size in pixels. The default is a benchmark's standard size, and
            otherwise the median shorter side of the images, up to 224.
        splits: A directory with one file for each split that lists its classes.
        seed: The seed of the random class split.
        skip_unreadable: Record unreadable images in the manifest instead of raising.
        large: Store a benchmark's photos at up to 224 px instead of its standard size.
        closed_set: Put every class in the train split.
        path_column: The name, or the number from 1, of the table column that has the image paths.
            By default it is detected.
        label_column: The same for the class names. The table then overrides class directories.
        directory_labels: Use the directories as the classes where that is ambiguous, and ignore
            the source's tables.

    Raises:
        DataError: If an argument is invalid, `source` cannot be read or `out` cannot be written.
    """
    from data_prep.collection import Spool
    from data_prep.options import PrepareOptions
    from data_prep.sources.detect import detect_source
    from data_prep.sources.split_files import (
        find_split_files,
        read_split_files,
        select_split_tables,
    )
    from data_prep.sources.tables.table import ColumnOptions

    source_path = parse_location(source)
    if isinstance(source_path, RemoteDirectory):
        raise DataError(
            f"Raw images must be local files, got {redact_uri(source)}. Download them first."
        )
    split_files = {} if splits is None else find_split_files(Path(splits).expanduser())
    columns = ColumnOptions(path_column, label_column)
    classes_by_split = read_split_files(split_files, columns) or None
    options = PrepareOptions(
        dataset,
        size,
        classes_by_split,
        seed,
        skip_unreadable,
        large,
        closed_set,
        path_column,
        label_column,
        directory_labels,
    )
    destination = None if out is None else parse_location(out)
    if isinstance(destination, RemoteDirectory):
        destination.check_writable()
    detected = detect_source(
        source_path,
        select_split_tables(split_files, columns),
        path_column=path_column,
        label_column=label_column,
        directory_labels=directory_labels,
    )
    signature = compute_digest(BUILD_VERSION, detected.name, detected.signature, astuple(options))

    def write_shards(staging_directory: Path) -> Manifest:
        from data_prep.builder import build_shards

        logger.info(f"Preparing {source}")
        with tempfile.TemporaryDirectory(dir=staging_directory) as temp_directory:
            with Path(temp_directory, "spool").open("wb") as spool_file:
                collection = detected.read(Path(temp_directory), Spool(spool_file))
            return build_shards(collection, detected.name, options, signature, staging_directory)

    directory = (
        destination if isinstance(destination, Path) else get_shard_cache_directory(signature)
    )
    was_built = build_if_stale(directory.absolute(), signature, write_shards)
    prepared = Dataset(directory)
    manifest = prepared.manifest
    if isinstance(destination, RemoteDirectory):
        destination.upload(directory, manifest)
    if was_built and out is None:
        has_problems = manifest.skipped or manifest.duplicates
        logger.log(logging.WARNING if has_problems else logging.INFO, format_summary(manifest))
    elif not was_built and out is not None:
        logger.info(f"{source} is unchanged, so the existing shards were reused.")
    return prepared
