"""Decide whether a source's tables or its directories label its images."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from data_prep.collection import ImageCollection, find_split_in_path, normalize_name
from data_prep.errors import DataError, OptionRequiredError, format_truncated_list
from data_prep.sources.class_directories import DirectoryLabels
from data_prep.sources.remedies import DIRECTORY_LABELS_REMEDY, LABEL_COLUMN_REMEDY
from data_prep.sources.tables.columns import LabelTable, has_metadata_name, is_class_like
from data_prep.sources.tables.discovery import UnusedTables, find_label_tables
from data_prep.sources.tables.image_resolver import ImageResolver
from data_prep.sources.tables.labeling import (
    describe_label_problem,
    format_table_name,
    label_images,
    list_row_labels,
)
from data_prep.sources.tables.table import ColumnOptions


class TableSelector:
    """Labels one source directory from its tables, unless its class directories take precedence."""

    def __init__(
        self, root: Path, images: list[str], directories: DirectoryLabels, options: ColumnOptions
    ) -> None:
        """`images` has all image files under `root`, relative to it."""
        self.unused = UnusedTables(root)
        self._root = root
        self._images = images
        self._options = options
        self._resolver = ImageResolver(root, lambda: images)
        self._files_by_table: dict[Path, list[str]] = {}
        self._directories = directories.collection
        self._directory_label_by_file = {
            str(item.content): item.label for item in self._directories.items
        }
        self._has_credible_directories = bool(self._directories.items) and not (
            directories.ambiguity or directories.may_be_batches
        )

    def read_labels(self, paths: list[Path]) -> ImageCollection | None:
        """Return the images that the tables at `paths` label, or None if no table applies.

        Every table that is not used is added to `unused`.

        Raises:
            DataError: If a table is invalid, or it is unclear whether it or the directories apply.
        """
        tables = find_label_tables(paths, self._resolver, self._options, self.unused)
        standard, others, undetermined = [], [], []
        for table in tables:
            if not table.label_columns or self._has_only_metadata(table):
                undetermined.append(table)
                problem = describe_label_problem(table.table, self._options)
                self.unused.reasons[table.table.path] = problem
            elif table.is_standard_csv or self._options.label:
                standard.append(table)
            else:
                others.append(table)
        if collection := self._apply_tables(standard):
            self._mark_unused(others, "another table supplies the labels")
            return collection
        if collection := self._apply_tables(others):
            return collection
        self._check_undetermined_tables(undetermined)
        return None

    def _has_only_metadata(self, table: LabelTable) -> bool:
        if not table.is_inferred or table.is_one_hot or not self._has_credible_directories:
            return False
        if table.is_standard_csv:
            return has_metadata_name(table.table, table.label_columns[0])
        return len(set(table.table.get_column(table.label_columns[0]))) > 1 and not is_class_like(
            table.table, table.label_columns[0]
        )

    def _apply_tables(self, tables: list[LabelTable]) -> ImageCollection | None:
        if not tables:
            return None
        is_standard = tables[0].is_standard_csv or bool(self._options.label)
        listed_files = {file for table in tables for file in self._resolve_files(table)} - {""}
        listed_count = len(listed_files)
        are_split_tables = all(find_split_in_path(table.table.path.name) for table in tables)
        if (
            listed_files
            and self._has_credible_directories
            and not self._options.label
            and listed_files.isdisjoint(self._directory_label_by_file)
        ):
            return self._extend_directories(tables, are_split_tables and is_standard)
        labeled_count = len(self._images) if is_standard else len(self._directories.items)
        if not listed_count or not (
            not self._directories.items
            or 2 * listed_count > labeled_count
            or self._options.label
            or (are_split_tables and (is_standard or not self._has_credible_directories))
        ):
            self._mark_unused(
                tables,
                f"it lists {listed_count:,} of the {len(self._images):,} images. To use it, pass "
                "it as the source",
            )
            return None
        if not is_standard and self._has_credible_directories:
            labels = (
                (file, " ".join(row_labels))
                for table in tables
                for file, row_labels in zip(
                    self._resolve_files(table), list_row_labels(table), strict=True
                )
            )
            if self._matches_directories(labels):
                self._mark_unused(tables, "its classes are those of the directories")
                return None
            if inferred_table := next((table for table in tables if table.is_inferred), None):
                raise self._make_conflict_error(inferred_table, inferred_table.label_columns)
        collection = label_images(tables, self._resolver)
        if not self._options.label:
            self._check_labels_agree(collection)
        self._add_unlisted_note(collection)
        return collection

    def _extend_directories(
        self, tables: list[LabelTable], are_split_tables: bool
    ) -> ImageCollection | None:
        """Add images that only a table labels, as `test.csv` does next to `train/CLASS`."""
        if are_split_tables:
            collection = label_images(tables, self._resolver)
            if set(collection.list_labels()) <= set(self._directories.list_labels()):
                collection.items += self._directories.items
                collection.notes.append("The other labels come from the class directories.")
                self._add_unlisted_note(collection)
                return collection
        self._mark_unused(
            tables, "it lists no image of the class directories. To use it, pass it as the source"
        )
        return None

    def _check_undetermined_tables(self, tables: list[LabelTable]) -> None:
        """Reject tables that list the images and may label them, in an unrecognized column."""
        files_by_table = [self._resolve_files(table) for table in tables]
        listed_files = {file for files in files_by_table for file in files} - {""}
        if not listed_files:
            return
        if not self._has_credible_directories or self._options.label:
            table = max(tables, key=lambda item: (item.table.column_count, len(item.table.rows)))
            if table.table.column_count < 2 and not self._options.label:
                return
            problem = describe_label_problem(table.table, self._options)
            raise OptionRequiredError(
                f"{self._format_name(table)} lists the images, but {problem}.",
                LABEL_COLUMN_REMEDY,
                *([DIRECTORY_LABELS_REMEDY] if self._directories.items else []),
            )
        if 2 * len(listed_files) <= len(self._directories.items):
            return
        cells_by_column: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for table, files in zip(tables, files_by_table, strict=True):
            for index, name in enumerate(table.table.column_names):
                if index != table.path_column:
                    cells_by_column[name] += zip(files, table.table.get_column(index), strict=True)
        if any(map(self._matches_directories, cells_by_column.values())):
            return
        for table in tables:
            columns = [
                index
                for index in range(table.table.column_count)
                if index not in (table.path_column, table.split_column)
                and is_class_like(table.table, index)
            ]
            if columns:
                raise self._make_conflict_error(table, columns)

    def _resolve_files(self, table: LabelTable) -> list[str]:
        """Return the file of each row, or "" if there is none, without validating the row."""
        path = table.table.path
        if path not in self._files_by_table:
            files = self._files_by_table[path] = []
            for _, cells in table.table.rows:
                cell = "".join(cells[table.path_column : table.path_column + 1])
                matches = self._resolver.find_matches(path, cell) if cell else []
                if len(matches) > 1:  # Another cell may name the directory.
                    matches = [
                        file for file in matches if self._directory_label_by_file.get(file) in cells
                    ] or matches
                files.append(next(iter(matches), ""))
        return self._files_by_table[path]

    def _matches_directories(self, labels: Iterable[tuple[str, str]]) -> bool:
        """Return whether the (file, label) pairs group the images exactly as the directories do."""
        pairs = {
            (self._directory_label_by_file[file], label)
            for file, label in labels
            if label and file in self._directory_label_by_file
        }
        return bool(pairs) and all(
            len(set(side)) == len(pairs) for side in zip(*pairs, strict=True)
        )

    def _make_conflict_error(self, table: LabelTable, columns: Iterable[int]) -> DataError:
        column_names = format_truncated_list(table.table.column_names[index] for index in columns)
        cause = (
            f"The classes may be the directories "
            f"({format_truncated_list(self._directories.list_labels(), 3)}), or be in "
            f"{self._format_name(table)}, which groups the images differently in the columns: "
            f"{column_names}."
        )
        if table.is_one_hot:
            cause += " To use the table, pass it as the source."
            return OptionRequiredError(cause, DIRECTORY_LABELS_REMEDY)
        return OptionRequiredError(cause, LABEL_COLUMN_REMEDY, DIRECTORY_LABELS_REMEDY)

    def _check_labels_agree(self, collection: ImageCollection) -> None:
        """Reject a table that labels an image with the name of another class directory."""
        directory_labels = set(self._directory_label_by_file.values())
        for item in collection.items:
            directory_label = self._directory_label_by_file.get(str(item.content), item.label)
            if item.label in directory_labels and directory_label != item.label:
                raise OptionRequiredError(
                    f"A table labels {item.path} as {item.label!r}, but its directory is "
                    f"{directory_label!r}. Pass the table as the source to use its labels.",
                    DIRECTORY_LABELS_REMEDY,
                )

    def _add_unlisted_note(self, collection: ImageCollection) -> None:
        listed_paths = {item.path for item in collection.items}
        listed_paths.update(entry["path"] for entry in collection.skipped)
        paths = [path for path in map(normalize_name, self._images) if path not in listed_paths]
        if paths:
            collection.notes.append(
                f"{len(paths):,} images that no table lists were excluded: "
                f"{format_truncated_list(paths, 3)}."
            )

    def _mark_unused(self, tables: list[LabelTable], reason: str) -> None:
        self.unused.reasons |= {table.table.path: reason for table in tables}

    def _format_name(self, table: LabelTable) -> str:
        return format_table_name(table.table.path, self._root)
