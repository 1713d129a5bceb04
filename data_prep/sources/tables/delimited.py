"""Parse delimited text and `path label` lists, detecting the delimiter and the header."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path

from data_prep.collection import normalize_name
from data_prep.errors import DataError
from data_prep.file_listing import IMAGE_SUFFIXES
from data_prep.sources.tables.table import (
    LABEL_COLUMNS,
    PATH_COLUMNS,
    ColumnOptions,
    Table,
    has_image_suffix,
    normalize_column_name,
)

Rows = list[tuple[int, list[str]]]

DELIMITERS = ",;\t|"
_MAX_DETECTION_ROWS = 20
_IMAGE_PATH = rf".*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
# In order of preference. The extension shows where a path that contains spaces ends.
_LIST_LINE_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r'"([^"]+)"\s+(.+)',
        rf"({_IMAGE_PATH})\s+(.+)",
        rf"([^\s/\\]+)\s+({_IMAGE_PATH})",
        rf"({_IMAGE_PATH})",
        r"(\S+)\s+(.+)",
    )
]


def parse_delimited_text(path: Path, text: str, options: ColumnOptions) -> Table:
    """Parse `text`, the content of `path`. Without any of `DELIMITERS`, spaces separate the cells.

    Raises:
        DataError: If the quoting is invalid.
    """
    try:
        samples = {
            delimiter: split_csv_rows(text, delimiter, _MAX_DETECTION_ROWS)
            for delimiter in DELIMITERS
        }
        samples[" "] = _split_list_rows(text, _MAX_DETECTION_ROWS)
        delimiter, start_index = _detect_layout(samples, options)
        rows = _split_list_rows(text) if delimiter == " " else split_csv_rows(text, delimiter)
    except csv.Error as error:
        raise DataError(f"{path} is not valid CSV ({error}). Check its quotation marks.") from None
    rows = rows[start_index:]
    first_cells = rows[0][1] if rows else []
    if any(map(has_image_suffix, first_cells)):
        return Table(path, None, rows, len(first_cells), delimiter)
    # A row of units, such as `-` or `px`, may follow the header.
    if len(rows) > 2 and _is_units_row(rows[1][1], rows[2][1]):
        del rows[1]
    # Concatenated tables repeat the header.
    header = [cell.lower() for cell in first_cells]
    data_rows = [
        (line_number, cells)
        for line_number, cells in rows
        if cells[0].lower() != header[0] or [cell.lower() for cell in cells] != header
    ]
    return Table(path, first_cells, data_rows, len(first_cells), delimiter)


def split_csv_rows(text: str, delimiter: str, max_rows: int | None = None) -> Rows:
    """Return the line number and the stripped cells of each non-empty row."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [normalize_name(cell.strip()) for cell in row]) for row in reader)
    # The limit is process-wide, so it is restored.
    previous_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        return list(islice((row for row in rows if any(row[1])), max_rows))
    finally:
        csv.field_size_limit(previous_limit)


def _split_list_rows(text: str, max_rows: int | None = None) -> Rows:
    lines = enumerate((normalize_name(line.strip()) for line in io.StringIO(text)), 1)
    rows = ((number, _split_list_line(line)) for number, line in lines if line[:1] not in "#")
    return list(islice(rows, max_rows))


def _split_list_line(line: str) -> list[str]:
    for pattern in _LIST_LINE_PATTERNS:
        if match := pattern.fullmatch(line):
            *cells, remainder = match.groups()
            # Several numbers are columns, such as a box. Several words are one class name.
            is_numeric = re.fullmatch(r"[-\d.\s]+", remainder)
            return [*cells, *(remainder.split() if is_numeric else [remainder.strip('"')])]
    return [line]


def _detect_layout(samples: dict[str, Rows], options: ColumnOptions) -> tuple[str, int]:
    """Return the delimiter, and the index of the header or else of the first data row."""
    candidates = [
        (delimiter, index, cells)
        for delimiter, rows in samples.items()
        for index, (_, cells) in enumerate(rows)
        if sum(map(bool, cells)) > 1
    ]
    path_names = {*PATH_COLUMNS, normalize_column_name(options.path or "path")}
    label_names = {*LABEL_COLUMNS, normalize_column_name(options.label or "label")}
    for delimiter, index, cells in candidates:
        names = set(map(normalize_column_name, cells))
        if names & path_names and names & label_names and not any(map(has_image_suffix, cells)):
            return delimiter, index
    image_rows = [row for row in candidates if any(map(has_image_suffix, row[2]))]
    # A delimiter that occurs in only a few file names is not the table's delimiter.
    row_counts = Counter(delimiter for delimiter, _, _ in image_rows)
    for delimiter, index, _ in image_rows:
        if 2 * row_counts[delimiter] > max(row_counts.values()):
            return delimiter, _find_header(samples[delimiter][: index + 1], delimiter, path_names)
    # No cell has an extension, so use the most frequent row width.
    widths = Counter((delimiter, len(cells)) for delimiter, _, cells in candidates)
    for delimiter, width in sorted(widths, key=lambda key: (key[0] == " ", -widths[key])):
        if 2 * widths[delimiter, width] >= len(samples[delimiter]):
            rows = (row for row in candidates if row[0] == delimiter and len(row[2]) == width)
            return delimiter, next(rows)[1]
    return ",", 0


def _find_header(rows: Rows, delimiter: str, path_names: set[str]) -> int:
    """Return the index of the header among `rows`, or else of the last, which is the first data."""
    index = len(rows) - 1
    for header_index in reversed(range(max(0, index - 2), index)):
        cells = rows[header_index][1]
        if len(cells) == len(rows[index][1]) and path_names & {*map(normalize_column_name, cells)}:
            return header_index
    previous_cells = rows[index - 1][1] if index else []
    has_header = len(previous_cells) == len(rows[index][1]) and sum(map(bool, previous_cells)) > 1
    return index - (has_header and delimiter != " ")


def _is_units_row(cells: list[str], next_cells: list[str]) -> bool:
    """Return whether `cells` has a `-`, and no path where `next_cells` names an image."""
    has_dash = "-" in cells
    pairs = zip(cells, next_cells, strict=False)
    return has_dash and any(cell in ("", "-") and has_image_suffix(path) for cell, path in pairs)
