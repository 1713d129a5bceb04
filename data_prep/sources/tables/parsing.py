"""Read a table file with the parser for its extension."""

from dataclasses import replace
from pathlib import Path

from data_prep.errors import DataError
from data_prep.sources.tables.delimited import parse_delimited_text
from data_prep.sources.tables.json_records import parse_json_document, parse_json_lines
from data_prep.sources.tables.table import ColumnOptions, Table

CSV_SUFFIXES = (".csv", ".tsv")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_LINES_SUFFIXES, ".json", ".txt", ".lst", ".list")


def read_table(path: Path, options: ColumnOptions, max_characters: int = -1) -> Table:
    """Parse the file at `path`, or only its complete lines within `max_characters`.

    A file that is not UTF-8 is parsed approximately, to find out whether it lists any images.
    `check_encoding` rejects the result.

    Raises:
        DataError: If the file is unreadable or malformed.
    """
    try:
        text, is_utf8 = read_text(path, max_characters), True
    except UnicodeDecodeError:
        text = read_text(path, max_characters, errors="ignore").replace("\0", "")
        is_utf8 = False
    if len(text) == max_characters:
        text = text.rpartition("\n")[0]
    suffix = path.suffix.lower()
    if suffix in (".json", *JSON_LINES_SUFFIXES):
        is_lines = _has_object_on_each_line(text) if suffix == ".json" else text[:1] != "["
        table = parse_json_lines(path, text) if is_lines else parse_json_document(path, text)
    else:
        table = parse_delimited_text(path, text, options)
    return replace(table, is_utf8=is_utf8)


def read_text(path: Path, max_characters: int = -1, errors: str = "strict") -> str:
    """Read a UTF-8 file, with or without a byte-order mark.

    Raises:
        DataError: If the file cannot be read.
        UnicodeDecodeError: If it has another encoding, and `errors` is "strict".
    """
    try:
        with path.open(encoding="utf-8-sig", errors=errors) as file:
            return file.read(max_characters)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def check_encoding(table: Table) -> None:
    """Raise `DataError` unless `table` was read from UTF-8."""
    if not table.is_utf8:
        raise DataError(
            f'{table.path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        )


def _has_object_on_each_line(text: str) -> bool:
    """Recognize JSON Lines in a `.json` file, as Hugging Face's `to_json` writes it."""
    return text.startswith("{") and "}\n{" in text
