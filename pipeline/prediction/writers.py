"""Streaming output of predictions as CSV or JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from pipeline.prediction.predictions import Prediction

# In many locales a spreadsheet splits lines at semicolons, so a cell can also start after one.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@])""")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


def write_csv(predictions: Iterable[Prediction], stream: TextIO) -> None:
    """Write a header, and a row for each label in each `top`. A rejected image has one row."""
    stream.write("path,label,probability\n")
    for prediction in predictions:
        rows = prediction.top if prediction.label else {"": prediction.probability}
        for label, probability in rows.items():
            stream.write(format_csv_row(prediction.path or "", label, probability))


def format_csv_row(*cells: str | float) -> str:
    """Format one line of CSV, whose strings stay text in a spreadsheet."""
    texts = (_escape_cell(cell) if isinstance(cell, str) else f"{cell:.6f}" for cell in cells)
    return ",".join(texts) + "\n"


def _escape_cell(text: str) -> str:
    """Quote `text` for CSV, and prefix with `'` anything that a spreadsheet would evaluate."""
    if not _NEGATIVE_NUMBER.fullmatch(text):
        text = _FORMULA_START.sub("'", text)
    # Before Python 3.13, `csv` does not quote a carriage return if the line terminator is "\n".
    return '"' + text.replace('"', '""') + '"' if re.search('[",\r\n]', text) else text


def write_json(predictions: Iterable[Prediction], stream: TextIO) -> None:
    """Write one JSON array, with one prediction per line."""
    stream.write("[")
    for index, prediction in enumerate(predictions):
        fields = prediction._asdict() | {"top": prediction.get_ranked_labels()}
        stream.write(f"{',' if index else ''}\n{json.dumps(fields)}")
    stream.write("\n]\n")
