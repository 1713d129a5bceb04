"""Read the `--splits` directory, which has one file for each split that lists its classes."""

from pathlib import Path

from data_prep.collection import normalize_name, parse_split_name
from data_prep.errors import DataError
from data_prep.file_listing import is_system_file
from data_prep.shards.manifest import SPLIT_NAMES
from data_prep.sources.tables.columns import LabelTable, select_columns
from data_prep.sources.tables.delimited import DELIMITERS, split_csv_rows
from data_prep.sources.tables.labeling import parse_rows
from data_prep.sources.tables.parsing import CSV_SUFFIXES, check_encoding, read_table, read_text
from data_prep.sources.tables.table import LABEL_COLUMNS, ColumnOptions, has_image_suffix


def find_split_files(directory: Path) -> dict[str, Path]:
    """Return the absolute path of each split's file. An exact name is preferred to an alias.

    Raises:
        DataError: If a split does not have exactly one file.
    """
    split_files = {}
    for split in SPLIT_NAMES:
        matches = [
            path
            for path in directory.glob("*")
            if path.suffix.lower() in (".txt", *CSV_SUFFIXES)
            and parse_split_name(path.stem) == split
            and not is_system_file(path.name)
        ]
        matches = [path for path in matches if path.stem.lower() == split] or matches
        if len(matches) != 1:
            raise DataError(
                f"--splits {directory} has {len(matches) or 'no'} files for the {split} split. It "
                "must be a directory with train.txt, val.txt and test.txt, one class on each line."
            )
        split_files[split] = matches[0].absolute()
    return split_files


def read_split_files(split_files: dict[str, Path], options: ColumnOptions) -> dict[str, list[str]]:
    """Return the sorted class names of each split.

    Raises:
        DataError: If a file is unreadable, or lists no classes.
    """
    classes = {
        split: sorted(_read_class_names(path, options)) for split, path in split_files.items()
    }
    for split, names in classes.items():
        if not names:
            raise DataError(f"{split_files[split]} lists no classes. Write one class on each line.")
    return classes


def select_split_tables(split_files: dict[str, Path], options: ColumnOptions) -> tuple[Path, ...]:
    """Return the split files that list labeled images, and not only class names."""
    return tuple(path for path in split_files.values() if _read_label_table(path, options))


def _read_label_table(path: Path, options: ColumnOptions) -> LabelTable | None:
    table = read_table(path, options)
    check_encoding(table)
    label_table = select_columns(table, options, has_image_suffix)
    return label_table if label_table and label_table.label_columns else None


def _read_class_names(path: Path, options: ColumnOptions) -> set[str]:
    if label_table := _read_label_table(path, options):
        return {row.label for row in parse_rows(label_table)} - {""}
    text = read_text(path)
    if path.suffix.lower() == ".txt":
        return {normalize_name(line.strip()) for line in text.splitlines()} - {""}
    rows = [cells for _, cells in split_csv_rows(text, max(DELIMITERS, key=text.count))]
    # Use the column below the first label header, or the first column if there is no header.
    data_positions = (
        (row_index + 1, column)
        for row_index, cells in enumerate(rows)
        for column, cell in enumerate(cells)
        if cell.lower() in LABEL_COLUMNS
    )
    first_row, column = next(data_positions, (0, 0))
    return {name for cells in rows[first_row:] for name in cells[column : column + 1] if name}
