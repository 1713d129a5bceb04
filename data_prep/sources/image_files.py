"""Label the image files of a directory, from its tables, annotations or class directories."""

from dataclasses import dataclass
from pathlib import Path

from data_prep.collection import ImageCollection
from data_prep.errors import DataError, OptionRequiredError
from data_prep.file_listing import IMAGE_SUFFIXES, filter_by_suffix
from data_prep.sources.class_directories import format_batch_ambiguity, read_class_directories
from data_prep.sources.remedies import DIRECTORY_LABELS_REMEDY
from data_prep.sources.stanford_cars import find_cars_directories, read_stanford_cars
from data_prep.sources.tables.discovery import list_table_files
from data_prep.sources.tables.selection import TableSelector
from data_prep.sources.tables.table import ColumnOptions

NO_TABLE_MESSAGE = (
    "--path-column and --label-column need a CSV, TSV, text or JSON table that lists the images, "
    "and the source has none. Remove them, or add a table."
)


@dataclass(frozen=True)
class LabelOptions:
    """The options that determine where a source's labels come from."""

    columns: ColumnOptions
    directory_labels: bool
    """Whether the user has confirmed that the directories are the classes."""
    split_tables: tuple[Path, ...]
    """The files of `--splits` that list images. They replace the source's own tables."""


def read_image_files(root: Path, files: list[str], options: LabelOptions) -> ImageCollection:
    """Label the image files among `files`, which are relative to `root`.

    Returns:
        A collection that has no items if nothing labels the images. Its notes then say why.

    Raises:
        DataError: If a table is invalid, or the layout is ambiguous.
    """
    images = [
        file
        for file in files
        if file.lower().endswith(IMAGE_SUFFIXES) or _has_image_header(root / file)
    ]
    if not images:
        return ImageCollection([])
    directories = read_class_directories(root, images)
    collection = directories.collection
    if options.directory_labels:
        return collection

    selector = TableSelector(root, images, directories, options.columns)
    tables = list(options.split_tables) or [root / file for file in list_table_files(files, images)]
    table_collection = selector.read_labels(tables)
    table_notes = selector.unused.format_notes()
    if table_collection is not None:
        table_collection.notes += table_notes
        return table_collection
    if collection.items and options.columns != ColumnOptions():
        raise DataError(" ".join([NO_TABLE_MESSAGE, *table_notes]))
    annotation_files = filter_by_suffix(files, ".mat")
    if (annotation_files or not collection.items) and find_cars_directories(images):
        return read_stanford_cars(root, images, annotation_files)

    ambiguity = directories.ambiguity
    if directories.may_be_batches and table_notes:
        ambiguity = format_batch_ambiguity(collection.list_labels())
    if ambiguity and collection.items:
        raise OptionRequiredError(" ".join([ambiguity, *table_notes]), DIRECTORY_LABELS_REMEDY)
    collection.notes += table_notes
    return collection


def _has_image_header(path: Path) -> bool:
    from data_prep.images.preprocessing import read_shorter_side  # Imports Pillow.

    return read_shorter_side(str(path)) is not None
