"""`Table`, the cells of a file in any table format, and the column names that are recognized."""

import re
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import format_truncated_list
from data_prep.file_listing import IMAGE_SUFFIXES

# The standard header names, in order of preference. A CSV file that has them takes precedence over
# class directories, so adding a name here can change the fingerprint of an existing source.
PATH_COLUMNS = (
    *("path", "file_path", "filepath", "image_path", "img_path", "filename", "file_name", "file"),
    *("image", "img", "image_name", "image_id", "id"),
)
LABEL_COLUMNS = (
    *("label", "labels", "fine_label", "class", "class_name", "classname", "category"),
    *("species", "breed", "target", "class_id"),
)
SPLIT_COLUMNS = ("split", "set", "subset")


@dataclass(frozen=True)
class ColumnOptions:
    """The values of `--path-column` and `--label-column`: a name, or a number from 1."""

    path: str | None = None
    label: str | None = None


@dataclass(frozen=True)
class Table:
    """The stripped cells of one file, without title, header and empty rows."""

    path: Path
    header: list[str] | None
    rows: list[tuple[int, list[str]]]
    """Each row's line or record number, and its cells. Rows may differ in length."""
    column_count: int
    delimiter: str | None = None
    """None for JSON."""
    row_unit: str = "Line"
    is_utf8: bool = True

    @property
    def column_names(self) -> list[str]:
        """The header, or the column numbers from 1 if there is none."""
        return self.header or [str(index + 1) for index in range(self.column_count)]

    def get_column(self, index: int) -> list[str]:
        """Return the cells of one column, with "" for a row that is too short."""
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def format_columns(self) -> str:
        """List the column names for a message."""
        return format_truncated_list((name[:40] for name in self.column_names if name), 15)


def normalize_column_name(name: str) -> str:
    """Convert a header such as `File Name` to `file_name`."""
    return re.sub(r"[\s-]+", "_", name.lower())


def has_image_suffix(cell: str) -> bool:
    """Return whether `cell` is the path or URL of an image file, judging by its extension."""
    return any(text[-8:].lower().endswith(IMAGE_SUFFIXES) for text in (cell, cell.split("?")[0]))
