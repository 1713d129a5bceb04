"""Parse JSON Lines, JSON arrays of objects, and Label Studio's JSON export."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_prep.collection import normalize_name
from data_prep.errors import DataError
from data_prep.sources.tables.table import Table, has_image_suffix

Record = dict[str, Any]

TASK_DATA_PREFIX = "data."
"""Marks the columns of a Label Studio task's input, which are not annotations."""


def parse_json_lines(path: Path, text: str) -> Table:
    """Parse `text`, the content of `path`, which has one JSON object on each line.

    Raises:
        DataError: If a line is not a JSON object.
    """
    values = [
        (line_number, _parse_json(line, f"Line {line_number} of {path}"))
        for line_number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]
    return _build_table(path, values, "Line")


def parse_json_document(path: Path, text: str) -> Table:
    """Parse `text`, the content of `path`: an array of objects, or an object of `path: label`.

    Raises:
        DataError: If it is invalid JSON, or has another structure.
    """
    document = _parse_json(text, str(path))
    if isinstance(document, dict) and any(map(has_image_suffix, document)):
        document = [
            (value if isinstance(value, dict) else {"value": value}) | {"path": image}
            for image, value in document.items()
        ]
    if not isinstance(document, list):
        raise DataError(f"{path} is not a JSON array. Write one object for each image.")
    return _build_table(path, list(enumerate(document, 1)), "Record")


def _parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{location} is not valid JSON ({error}). Export it again.") from None


def _build_table(path: Path, values: list[tuple[int, Any]], row_unit: str) -> Table:
    records = []
    for number, value in values:
        if not isinstance(value, dict):
            raise DataError(
                f"{row_unit} {number} of {path} is not a JSON object. Write one for each image."
            )
        records += [(number, record) for record in _expand_task(value)]
    _merge_renamed_controls([record for _, record in records])
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(number, [_to_cell(record.get(key)) for key in header]) for number, record in records]
    return Table(path, header, rows, len(header), row_unit=row_unit)


def _expand_task(record: Record) -> Iterator[Record]:
    """Yield one record for each annotation of a Label Studio task, as its CSV export does.

    Any other record is yielded unchanged. A task's `predictions` are not labels, and are ignored.
    """
    annotations = record.get("annotations", record.get("completions"))
    if not isinstance(record.get("data"), dict) or not isinstance(annotations, list):
        yield record
        return
    inputs = {TASK_DATA_PREFIX + key: value for key, value in record["data"].items()}
    submitted = [item for item in _filter_objects(annotations) if not item.get("was_cancelled")]
    for annotation in submitted or [{}]:
        labels: dict[str, list[Any]] = {}
        for result in _filter_objects(annotation.get("result")):
            match result.get("value"):
                case {"choices": list(choices)} | {"taxonomy": list(choices)}:
                    labels.setdefault(str(result.get("from_name", "choice")), []).extend(
                        "/".join(map(str, choice)) if isinstance(choice, list) else choice
                        for choice in choices
                    )
        yield inputs | {"annotation_id": annotation.get("id")} | labels


def _merge_renamed_controls(records: list[Record]) -> None:
    """Use one column if each Label Studio annotation has one control, whatever its name is."""
    controls = [
        [key for key in record if key != "annotation_id" and not key.startswith(TASK_DATA_PREFIX)]
        for record in records
    ]
    if all("annotation_id" in record for record in records) and all(len(c) < 2 for c in controls):
        first_name = next((names[0] for names in controls if names), "")
        for record, names in zip(records, controls, strict=True):
            if names:
                record[first_name] = record.pop(names[0])


def _filter_objects(values: object) -> list[Record]:
    return [value for value in values if isinstance(value, dict)] if type(values) is list else []


def _to_cell(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = next(iter(value), None)
    if value is None or value != value:  # pandas writes NaN for a missing value.
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return normalize_name(text.encode(errors="backslashreplace").decode().strip())
