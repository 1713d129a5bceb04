"""Find the tables in a source that list its images, and record why the others are not used."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from data_prep.collection import find_split_in_path
from data_prep.errors import DataError, format_truncated_list
from data_prep.file_listing import IMAGE_SUFFIXES, filter_by_suffix
from data_prep.sources.directory_names import HELD_OUT, UNLABELED, to_snake_case
from data_prep.sources.tables.columns import LabelTable, select_columns
from data_prep.sources.tables.image_resolver import ImageResolver
from data_prep.sources.tables.labeling import (
    describe_path_problem,
    format_table_name,
    is_image_cell,
    list_row_labels,
)
from data_prep.sources.tables.parsing import (
    CSV_SUFFIXES,
    JSON_LINES_SUFFIXES,
    TABLE_SUFFIXES,
    read_table,
    read_text,
)
from data_prep.sources.tables.table import ColumnOptions

_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_SAMPLE_CHARACTERS = 2**20
_MAX_UNUSED_NOTES = 5
_SUBMISSION_NAME = re.compile(r"su[bm]{1,2}is+ion|submit(?!ted)|sample_?sub|(^|_)subm?(_\d+)?$")
_OUTPUT_NAME = re.compile(r"sample|example|template|format|baseline|pred|result|output")
_PLACEHOLDER_LABELS = ("0", "-1", "0.0", "0.5", "unknown", "none", "?")


@dataclass
class UnusedTables:
    """The tables of one source that do not supply its labels."""

    root: Path
    reasons: dict[Path, str] = field(default_factory=dict)
    """Table -> a clause that says why it is not used."""

    def format_notes(self) -> list[str]:
        """Return one sentence for each reason, which names its tables."""
        names_by_reason = defaultdict(list)
        for path, reason in self.reasons.items():
            names_by_reason[reason].append(format_table_name(path, self.root))
        notes = [
            f"{format_truncated_list(names, 3)} {'was' if len(names) == 1 else 'were'} not used: "
            f"{reason}."
            for reason, names in names_by_reason.items()
        ]
        if len(notes) > _MAX_UNUSED_NOTES:
            other_names = list(names_by_reason.values())[_MAX_UNUSED_NOTES:]
            names_text = format_truncated_list(name for names in other_names for name in names)
            notes[_MAX_UNUSED_NOTES:] = [f"Other tables that were not used: {names_text}."]
        return notes


def list_table_files(files: list[str], images: list[str]) -> list[str]:
    """Return the files that may be tables. Annotation files for single images are left out."""
    tables = filter_by_suffix(files, *TABLE_SUFFIXES, *_SPREADSHEET_SUFFIXES)
    if len(tables) <= _MAX_UNUSED_NOTES:
        return tables
    image_stems = {image.rpartition("/")[2].rpartition(".")[0] for image in images}
    return [table for table in tables if Path(table).stem.removesuffix(".jpg") not in image_stems]


def find_label_tables(
    paths: list[Path], resolver: ImageResolver, options: ColumnOptions, unused: UnusedTables
) -> list[LabelTable]:
    """Return the tables among `paths` that have a path column, and add the others to `unused`.

    Text and JSON files that name no image are not tables at all, and are ignored silently.
    """
    label_tables = []
    for path in paths:
        if path.suffix.lower() in _SPREADSHEET_SUFFIXES:
            unused.reasons[path] = "spreadsheets are not read; export labels as CSV"
        elif _SUBMISSION_NAME.search(to_snake_case(path.stem)):
            unused.reasons[path] = "it is a contest's sample submission"
        elif label_table := _read_if_related(path, resolver, options, unused):
            label_tables.append(label_table)
    labels_by_path = {
        label_table.table.path: {label for row in list_row_labels(label_table) for label in row}
        for label_table in label_tables
        if label_table.label_columns
    }
    for label_table in label_tables:
        if reason := _explain_placeholder_labels(label_table, labels_by_path, resolver):
            unused.reasons[label_table.table.path] = reason
    return [item for item in label_tables if item.table.path not in unused.reasons]


def _read_if_related(
    path: Path, resolver: ImageResolver, options: ColumnOptions, unused: UnusedTables
) -> LabelTable | None:
    suffix = path.suffix.lower()
    is_image = partial(is_image_cell, resolver, path)
    is_reported = suffix in (*CSV_SUFFIXES, *JSON_LINES_SUFFIXES)
    try:
        if suffix == ".json":
            head = read_text(path, _SAMPLE_CHARACTERS, errors="ignore").lower()
            is_reported = any(f'{image_suffix}"' in head for image_suffix in IMAGE_SUFFIXES)
            if not is_reported and not head.lstrip().startswith("["):
                return None
        elif not is_reported and path.stat().st_size > _SAMPLE_CHARACTERS:
            sample = read_table(path, options, _SAMPLE_CHARACTERS)
            if select_columns(sample, options, is_image) is None:
                return None
        table = read_table(path, options)
    except (DataError, OSError) as error:
        if is_reported:
            unused.reasons[path] = str(error).replace(str(path), "it").rstrip(".")
        return None
    label_table = select_columns(table, options, is_image)
    if label_table is None and is_reported:
        unused.reasons[path] = describe_path_problem(table, options)
    # A README that mentions an image is not a table.
    if label_table and not is_reported:
        cells = label_table.table.get_column(label_table.path_column)
        if table.column_count < 2 or not any(map(is_image, cells)):
            return None
    return label_table


def _explain_placeholder_labels(
    label_table: LabelTable, labels_by_path: dict[Path, set[str]], resolver: ImageResolver
) -> str | None:
    """Recognize a sample submission or an unlabeled test list that has any other file name."""
    table = label_table.table
    if (labels := labels_by_path.get(table.path)) is None:
        return None
    if not labels:
        return "its labels are empty"
    name = to_snake_case(table.path.stem)
    is_constant = len(labels) == 1 and len(table.rows) > 1
    if not is_constant and not _OUTPUT_NAME.search(name):
        return None
    files = (
        matches[-1].removeprefix(f"{resolver.root}/")
        for cell in table.get_column(label_table.path_column)
        if (matches := resolver.find_matches(table.path, cell))
    )
    directories = [
        list(map(to_snake_case, directory.split("/")))
        for directory in {file.rpartition("/")[0] for file in files}
    ]
    lists_only_test_images = bool(directories) and all(
        any(HELD_OUT.fullmatch(part) or UNLABELED.fullmatch(part) for part in parts)
        for parts in directories
    )
    if _OUTPUT_NAME.search(name) and lists_only_test_images:
        return "it has sample or predicted labels for the test images"
    if not is_constant:
        return None
    (label,) = labels
    other_paths = labels_by_path.keys() - {table.path}
    # One table for each class, or a split that has one class, is not a placeholder.
    if to_snake_case(label) in (name, *(part for parts in directories for part in parts)):
        return None
    if any(path.name == table.path.name for path in other_paths):
        return None
    if split := find_split_in_path(name):
        is_placeholder = split == "test" and label.lower() in _PLACEHOLDER_LABELS
    else:
        is_placeholder = lists_only_test_images or bool(_OUTPUT_NAME.search(name))
    return f"every row has the placeholder label {label!r}" if is_placeholder else None
