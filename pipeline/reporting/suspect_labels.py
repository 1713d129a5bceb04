"""suspect_labels.csv: the images of a closed set whose labels the model contradicts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.core.atomic_io import write_atomically
from pipeline.planning.run_context import RunContext
from pipeline.prediction.writers import format_csv_row
from pipeline.schemas.result import SuspectLabel


def write_suspect_labels(run: RunContext, suspects: Sequence[SuspectLabel]) -> None:
    """Write the file. A path starts with `--data` if that is the directory of the image files."""
    rows = np.array([suspect["row"] for suspect in suspects], np.int64)
    paths = run.inputs.dataset.split("train").get_paths(rows)
    source = Path(run.inputs.request.data or "").expanduser()
    lines = [format_csv_row("path", "label", "predicted", "score")]
    for path, suspect in zip(paths, suspects, strict=True):
        location = str(source / path) if (source / path).is_file() else path
        lines.append(
            format_csv_row(location, suspect["label"], suspect["predicted"], suspect["score"])
        )
    content = "".join(lines).encode(errors="backslashreplace")
    write_atomically(run.directory.suspect_labels_file, content)
