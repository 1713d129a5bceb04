"""Find the path, label and split columns of a table, by their names and by their values."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from data_prep.collection import parse_split_name
from data_prep.sources.directory_names import ANNOTATION, MASK, to_snake_case
from data_prep.sources.sampling import sample_evenly
from data_prep.sources.tables.json_records import TASK_DATA_PREFIX
from data_prep.sources.tables.parsing import CSV_SUFFIXES
from data_prep.sources.tables.table import (
    LABEL_COLUMNS,
    PATH_COLUMNS,
    SPLIT_COLUMNS,
    ColumnOptions,
    Table,
    has_image_suffix,
    normalize_column_name,
)

# With any number of decimals, and in the scientific notation of `numpy.savetxt`.
_TRUE_CELL = re.compile(r"1([.,]0*)?(e\+?0+)?|true", re.IGNORECASE)
_FALSE_CELL = re.compile(r"0([.,]0*)?(e\+?0+)?|false|", re.IGNORECASE)
_MIN_ONE_HOT_FRACTION = 0.8
_PATH_SAMPLE_COUNT = 100
_OTHER_LABEL_COLUMNS = (
    *("label_name", "class_label", "category_name", "choice", "choices"),
    *("class_id", "label_id", "category_id"),
)
_LABEL_STUDIO_COLUMNS = frozenset(
    ("annotation_id", "annotator", "lead_time", "id", "created_at", "updated_at", "agreement")
)
_METADATA_COLUMN = re.compile(
    r"(.*_)?(width|height|size|bytes|channels|format|mode|date|time|timestamp|year|author|owner"
    r"|photographer|credit|licen[sc]e|copyright|source|url|camera|iso|exposure|latitude|longitude"
    r"|lat|lon|notes?|comments?|caption|description|text|prompt|hash|md5|fold|index|age|sex"
    r"|confidence|score|annotator|[xy]_?(min|max|\d)?|w|h|is_train(ing)?)"
)


@dataclass(frozen=True)
class LabelTable:
    """A table that lists images, and the indices of its columns."""

    table: Table
    path_column: int
    label_columns: tuple[int, ...]
    """One column of class names, a one-hot column for each class, or none if it is undetermined."""
    split_column: int | None = None
    is_one_hot: bool = False
    is_inferred: bool = False
    """Whether no name or option confirms that `label_columns` are the labels."""
    is_standard_csv: bool = False
    """Whether it is a CSV file with the standard column names, or with only paths and labels."""

    @property
    def allows_empty_labels(self) -> bool:
        """Whether a program wrote it that also exports the images that have no label yet."""
        return self.is_one_hot or self.table.delimiter is None or _is_label_studio(self.table)


def select_columns(
    table: Table, options: ColumnOptions, is_image: Callable[[str], bool]
) -> LabelTable | None:
    """Find the columns of `table`, or return None if it has no path column.

    Args:
        table: The parsed file.
        options: The columns that the user chose.
        is_image: Returns whether a cell names one of the source's images.
    """
    if options.path:
        path_column = find_column(table, options.path)
    else:
        path_column = _detect_path_column(table, is_image)
    if path_column is None:
        return None
    table = _move_header_to_rows(table, path_column, is_image)
    names = list(map(normalize_column_name, table.column_names))
    other_columns = [
        index
        for index in range(table.column_count)
        if index != path_column and (any(table.get_column(index)) or names[index] in LABEL_COLUMNS)
    ]
    # In Roboflow's export every other column is a class, even one named `label` or `set`.
    is_roboflow = table.path.name.lower() == "_classes.csv" and not options.label
    if is_roboflow and other_columns and all(_is_binary(table, index) for index in other_columns):
        return LabelTable(table, path_column, tuple(other_columns), is_one_hot=True)
    split_column = _find_first(names, SPLIT_COLUMNS, other_columns)
    result = LabelTable(table, path_column, (), split_column)
    other_columns = [index for index in other_columns if index != split_column]
    is_csv = table.path.suffix.lower() in CSV_SUFFIXES

    if options.label:
        index = find_column(table, options.label)
        return result if index is None else replace(result, label_columns=(index,))
    if (index := _find_first(names, LABEL_COLUMNS, other_columns)) is not None:
        is_standard_csv = is_csv and names[path_column] in PATH_COLUMNS
        return replace(result, label_columns=(index,), is_standard_csv=is_standard_csv)
    snake_case_names = list(map(to_snake_case, table.column_names))
    if (index := _find_first(snake_case_names, _OTHER_LABEL_COLUMNS, other_columns)) is not None:
        return replace(result, label_columns=(index,))
    if _is_label_studio(table):
        annotations = tuple(
            index
            for index in other_columns
            if names[index] not in _LABEL_STUDIO_COLUMNS
            and not names[index].startswith(TASK_DATA_PREFIX)
        )
        return replace(result, label_columns=annotations) if len(annotations) == 1 else result
    if one_hot_columns := _find_one_hot_columns(table, other_columns):
        return replace(result, label_columns=one_hot_columns, is_one_hot=True, is_inferred=True)
    if len(other_columns) == 1 and _can_be_labels(table, other_columns[0]):
        is_standard_csv = (
            is_csv
            and table.delimiter != " "
            and split_column is None
            and any(map(has_image_suffix, table.get_column(path_column)))
        )
        return replace(
            result,
            label_columns=(other_columns[0],),
            is_inferred=True,
            is_standard_csv=is_standard_csv,
        )
    return result


def find_column(table: Table, name: str) -> int | None:
    """Return the index of the column with this name in any letter case, or this number from 1."""
    if name in table.column_names:
        return table.column_names.index(name)
    names = list(map(normalize_column_name, table.column_names))
    if (normalized := normalize_column_name(name.strip())) in names:
        return names.index(normalized)
    return int(name) - 1 if name.isdecimal() and 0 < int(name) <= table.column_count else None


@lru_cache(maxsize=64)
def parse_binary_cell(cell: str) -> bool | None:
    """Return the value of a one-hot cell, or None if it is neither 0 nor 1. Empty means 0."""
    if _TRUE_CELL.fullmatch(cell):
        return True
    return False if _FALSE_CELL.fullmatch(cell) else None


def is_class_like(table: Table, index: int) -> bool:
    """Return whether a column could be the classes: it repeats values, and is not metadata."""
    values = list(filter(None, table.get_column(index)))
    distinct_values = set(values)
    return (
        1 < len(distinct_values) <= len(values) / 2
        and not has_metadata_name(table, index)
        and not all(map(parse_split_name, distinct_values))
        and not any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*", value) for value in distinct_values)
    )


def has_metadata_name(table: Table, index: int) -> bool:
    """Return whether a column has a name such as `width` or `photographer`."""
    return bool(_METADATA_COLUMN.fullmatch(to_snake_case(table.column_names[index])))


def _detect_path_column(table: Table, is_image: Callable[[str], bool]) -> int | None:
    """Return the first likely column that names images in most rows, or else in the most rows."""
    sample = replace(table, rows=sample_evenly(table.rows, _PATH_SAMPLE_COUNT))
    names = list(map(normalize_column_name, table.column_names))
    named_columns = [names.index(name) for name in PATH_COLUMNS if name in names]
    file_columns, id_columns = [], []
    for index, name in enumerate(map(to_snake_case, table.column_names)):
        values = sample.get_column(index)
        if any(map(has_image_suffix, values)):
            if not (MASK.fullmatch(name) or ANNOTATION.fullmatch(name)):
                file_columns.append(index)
        # A row number or a numeric label would match files such as `1.jpg` by accident.
        elif names[index] not in LABEL_COLUMNS and (
            re.search(r"(^|_)id|im(a?g|age)|file|name|photo", name)
            or not all(value.isdecimal() and len(value) < 5 for value in values)
        ):
            id_columns.append(index)
    likely_columns = [
        *(index for index in named_columns if index in file_columns),
        *(index for index in named_columns if names[index] != "id"),
        *file_columns,
        *named_columns,
    ]
    match_counts = {}
    for index in dict.fromkeys([*likely_columns, *id_columns]):
        match_counts[index] = sum(map(is_image, set(sample.get_column(index)) - {""}))
        if 2 * match_counts[index] > len(sample.rows):
            return index
    if any(match_counts.values()):
        return max(match_counts, key=match_counts.__getitem__)
    return next(iter(likely_columns), None)  # Its files are then reported as missing.


def _move_header_to_rows(table: Table, path_column: int, is_image: Callable[[str], bool]) -> Table:
    """Correct a table without header and extensions, whose first row was taken for a header."""
    if table.header is None or table.delimiter is None:
        return table
    cell = table.header[path_column]
    if normalize_column_name(cell) in PATH_COLUMNS or any(
        map(has_image_suffix, table.get_column(path_column))
    ):
        return table
    if not is_image(cell):
        return table
    line_number = table.rows[0][0] - 1 if table.rows else 1
    return replace(table, header=None, rows=[(line_number, table.header), *table.rows])


def _find_first(names: list[str], accepted: tuple[str, ...], columns: list[int]) -> int | None:
    return next((index for name in accepted for index in columns if names[index] == name), None)


def _is_label_studio(table: Table) -> bool:
    return not {"annotation_id", "annotator", "lead_time"}.isdisjoint(table.column_names)


def _is_binary(table: Table, index: int) -> bool:
    """Allow a few other cells, so that they are reported, and their class is not dropped."""
    cell_counts = Counter(table.get_column(index))
    binary_count = sum(
        count for cell, count in cell_counts.items() if parse_binary_cell(cell) is not None
    )
    return binary_count >= _MIN_ONE_HOT_FRACTION * len(table.rows)


def _find_one_hot_columns(table: Table, columns: list[int]) -> tuple[int, ...]:
    binary_columns = tuple(index for index in columns if _is_binary(table, index))
    if table.header is None or len(binary_columns) < 2:
        return ()
    rows = zip(*map(table.get_column, binary_columns), strict=True)
    one_hot_count = sum(sum(bool(parse_binary_cell(cell)) for cell in row) == 1 for row in rows)
    return binary_columns if one_hot_count >= _MIN_ONE_HOT_FRACTION * len(table.rows) else ()


def _can_be_labels(table: Table, index: int) -> bool:
    """Reject a column of captions, ids, other files or split names."""
    values = set(table.get_column(index)) - {""}
    is_unique = len(values) == len(table.rows) > 4
    has_only_splits = len(values) > 1 and all(map(parse_split_name, values))
    return not (is_unique or has_only_splits or any(map(has_image_suffix, values)))
