"""Convert the rows of label tables to labeled images."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from data_prep.collection import (
    ImageCollection,
    ImageRecord,
    find_split_in_path,
    normalize_name,
    parse_split_name,
)
from data_prep.errors import DataError, OptionRequiredError, format_truncated_list
from data_prep.file_listing import IMAGE_SUFFIXES, filter_by_suffix, list_files
from data_prep.sources.remedies import BOTH_COLUMNS_REMEDY, LABEL_COLUMN_REMEDY
from data_prep.sources.tables.columns import LabelTable, parse_binary_cell, select_columns
from data_prep.sources.tables.image_resolver import ImageResolver
from data_prep.sources.tables.parsing import check_encoding, read_table
from data_prep.sources.tables.table import ColumnOptions, Table

# `None`, `unknown` and `nan` are left out, because they can be classes.
_MISSING_LABEL = re.compile(r"(?i:unlabell?ed|#?n/a)|NaN|NULL|null|\?")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_MULTIPLE_LABELS = re.compile(r"""\[\s*(\{|["'\d].*,).*\]|\{\s*".*\}""", re.DOTALL)


class TableRow(NamedTuple):
    """One validated row of a label table."""

    number: int
    path: str
    label: str
    """Empty for an image that has no label."""
    split: str | None


def read_label_table(path: Path, options: ColumnOptions) -> ImageCollection:
    """Read the images that the table at `path` lists, searching for them under its directory.

    Raises:
        DataError: If its columns are undetermined, a row is invalid, or two labels conflict.
    """
    root = path.parent
    resolver = ImageResolver(root, lambda: filter_by_suffix(list_files(root), *IMAGE_SUFFIXES))
    table = read_table(path, options)
    check_encoding(table)
    label_table = select_columns(table, options, partial(is_image_cell, resolver, path))
    if label_table is None:
        raise OptionRequiredError(
            f"{path} has no columns for paths and labels: {describe_path_problem(table, options)}.",
            BOTH_COLUMNS_REMEDY,
        )
    if not label_table.label_columns:
        raise OptionRequiredError(
            f"{path} cannot be used: {describe_label_problem(table, options)}.", LABEL_COLUMN_REMEDY
        )
    return label_images([label_table], resolver)


def is_image_cell(resolver: ImageResolver, table: Path, cell: str) -> bool:
    """Return whether `cell`, a value in `table`, refers to an existing file."""
    return bool(resolver.find_matches(table, cell))


def describe_path_problem(table: Table, options: ColumnOptions) -> str:
    """Return a clause that says why `table` has no path column."""
    if options.path:
        return f"--path-column {options.path} is not among its columns ({table.format_columns()})"
    return f"none of its columns ({table.format_columns()}) names the image files"


def describe_label_problem(table: Table, options: ColumnOptions) -> str:
    """Return a clause that says why `table` has no label column."""
    if options.label:
        return f"--label-column {options.label} is not among its columns ({table.format_columns()})"
    return f"none of its columns ({table.format_columns()}) is recognized as the label"


def label_images(label_tables: list[LabelTable], resolver: ImageResolver) -> ImageCollection:
    """Return the images that `label_tables` list. Those without a label are skipped.

    Raises:
        DataError: If a row is invalid or ambiguous, or two labels conflict.
    """
    item_by_file: dict[str, ImageRecord] = {}
    unlabeled_paths = {}
    duplicate_row_count = 0
    rows_by_table = [parse_rows(label_table) for label_table in label_tables]
    spellings = {row.label for rows in rows_by_table for row in rows}
    for label_table, rows in zip(label_tables, rows_by_table, strict=True):
        table = label_table.table
        table_split = find_split_in_path(table.path.name)
        # A standard CSV file defines a split by its name only. Fingerprints depend on that.
        if not label_table.is_standard_csv and table.path.parent != resolver.root:
            table_split = table_split or parse_split_name(table.path.parent.name)
        for parsed_row in rows:
            row = parsed_row._replace(label=_merge_number_spellings(parsed_row.label, spellings))
            split = row.split or table_split
            try:
                file = resolver.resolve(table.path, row.path, row.label, split)
            except DataError as error:
                raise DataError(f"{table.row_unit} {row.number} of {table.path} {error}.") from None
            # A missing file is kept, so that decoding reports it like any unreadable image.
            file = file or str(table.path.parent / row.path)
            path = normalize_name(file.removeprefix(f"{resolver.root}/"))
            if not row.label:
                unlabeled_paths[file] = path
                continue
            duplicate_row_count += file in item_by_file
            first_item = item_by_file.setdefault(file, ImageRecord(row.label, path, file, split))
            if first_item.label != row.label:
                raise DataError(
                    f"{table.row_unit} {row.number} of {table.path} labels {path} as "
                    f"{row.label!r}, but an earlier row has {first_item.label!r}. Use one label "
                    "for each image"
                    + (", or pass one table as the source." if len(label_tables) > 1 else ".")
                )
    collection = ImageCollection(list(item_by_file.values()))
    collection.skipped = [
        {"path": path, "reason": "no label"}
        for file, path in unlabeled_paths.items()
        if file not in item_by_file
    ]
    labels = collection.list_labels()
    _check_label_case(labels)
    descriptions = format_truncated_list(_describe_labels(t, resolver.root) for t in label_tables)
    collection.notes.append(f"Labels come from {descriptions}.")
    if empty_classes := sorted(_list_one_hot_classes(label_tables) - set(labels)):
        names = format_truncated_list(empty_classes, 20)
        collection.notes.append(f"These columns mark no images, and are not classes: {names}.")
    if duplicate_row_count:
        collection.notes.append(f"{duplicate_row_count:,} duplicate rows were ignored.")
    return collection


def _merge_number_spellings(label: str, spellings: set[str]) -> str:
    """Return `3` for `3.0` if both occur. pandas writes the latter in a column that has gaps."""
    match = _WHOLE_NUMBER.fullmatch(label)
    return match[1] if match and match[1] in spellings else label


def parse_rows(label_table: LabelTable) -> list[TableRow]:
    """Return the path, label and split of each row.

    Raises:
        DataError: If the file is not UTF-8, or a row is invalid.
    """
    table = label_table.table
    check_encoding(table)
    split_column = label_table.split_column
    splits = [""] * len(table.rows) if split_column is None else table.get_column(split_column)
    paths, row_labels = table.get_column(label_table.path_column), list_row_labels(label_table)
    allows_empty_labels = label_table.allows_empty_labels
    # Hugging Face writes -1 for no label. Without a class 0, it is the negative class.
    has_class_zero = ["0"] in row_labels or ["0.0"] in row_labels
    rows = []
    for (number, cells), path, labels, split in zip(
        table.rows, paths, row_labels, splits, strict=True
    ):
        label = labels[0] if labels else ""
        problem = None
        if not path or not (label or allows_empty_labels):
            problem = f"has no {'label' if path else 'path'}. Fill it in, or delete the row"
        elif len(labels) > 1 or _MULTIPLE_LABELS.fullmatch(label):
            problem = (
                f"has several labels or regions ({', '.join(labels)[:80]}). Keep one class for "
                "each image, or delete the row"
            )
        elif invalid_cell := _find_invalid_one_hot_cell(label_table, cells):
            problem = f"has {invalid_cell!r} in a one-hot column. Use 0 or 1"
        elif any(cells[table.column_count :]):
            problem = f"has too many cells. Quote any value that contains {table.delimiter!r}"
        elif re.search(r"[\x00-\x08\x0a-\x1f]", path + label):
            problem = (
                "has a line break or control character in a cell. Remove it, or close the quote"
            )
        elif split and not parse_split_name(split):
            problem = f"has the unknown split {split!r}. Use train, val or test"
        if problem:
            excerpt = ", ".join(cells)[:80]
            raise DataError(f"{table.row_unit} {number} of {table.path} ({excerpt!r}) {problem}.")
        is_missing = _MISSING_LABEL.fullmatch(label) or (label in ("-1", "-1.0") and has_class_zero)
        label = "" if is_missing else " ".join(label.split())
        rows.append(TableRow(number, path, label, parse_split_name(split) if split else None))
    return rows


def _find_invalid_one_hot_cell(label_table: LabelTable, cells: list[str]) -> str | None:
    columns = label_table.label_columns if label_table.is_one_hot else ()
    values = (cells[index] for index in columns if index < len(cells))
    return next((cell for cell in values if parse_binary_cell(cell) is None), None)


def list_row_labels(label_table: LabelTable) -> list[list[str]]:
    """Return the unvalidated labels of each row. Only a one-hot row can have several."""
    table, columns = label_table.table, label_table.label_columns
    if not label_table.is_one_hot:
        return [[cell] if cell else [] for cell in table.get_column(columns[0])]
    class_names = [table.column_names[index] for index in columns]
    return [
        [name for name, cell in zip(class_names, cells, strict=True) if parse_binary_cell(cell)]
        for cells in zip(*map(table.get_column, columns), strict=True)
    ]


def format_table_name(path: Path, root: Path) -> str:
    """Return the path of a table for a note, which must not depend on the source's location."""
    return normalize_name(str(path.relative_to(root)) if path.is_relative_to(root) else path.name)


def _describe_labels(label_table: LabelTable, root: Path) -> str:
    table = label_table.table
    column = f"column {table.column_names[label_table.label_columns[0]]}"
    name = format_table_name(table.path, root)
    return f"{name} ({'one-hot columns' if label_table.is_one_hot else column})"


def _list_one_hot_classes(label_tables: list[LabelTable]) -> set[str]:
    names = {
        " ".join(label_table.table.column_names[index].split())
        for label_table in label_tables
        if label_table.is_one_hot
        for index in label_table.label_columns
    }
    return {name for name in names if not _MISSING_LABEL.fullmatch(name)}


def _check_label_case(labels: list[str]) -> None:
    """Reject labels that differ only in case, as likely typos. Single letters are allowed."""
    first_spellings: dict[str, str] = {}
    for label in labels:
        first_spelling = first_spellings.setdefault(label.casefold(), label)
        if first_spelling != label and len(label) > 1:
            raise DataError(
                f"The labels {first_spelling!r} and {label!r} differ only in case. Use one "
                "spelling if they are one class, or rename one if they are two."
            )
