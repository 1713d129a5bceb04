"""A new file format needs only an entry in `READERS`."""

import json
import shutil

import numpy as np
import pytest

from data_prep import DataError, prepare
from data_prep.collection import ImageCollection, ImageRecord
from data_prep.file_listing import filter_by_suffix
from data_prep.sources import readers
from tests.data_prep.helpers import make_pixels, read_images_by_class, write_file


def select_record_files(files):
    return filter_by_suffix(files, ".records")


def read_record_files(root, files, spool):
    lines = [line for file in files for line in (root / file).read_text().splitlines()]
    rows = map(json.loads, lines)
    return ImageCollection(
        [ImageRecord(row["label"], row["path"], str(root / row["path"])) for row in rows]
    )


@pytest.mark.parametrize("is_archived", [False, True])
def test_registered_reader_is_used(
    source_directory, output_directory, tmp_path, monkeypatch, is_archived
):
    rows = [{"label": label, "path": f"images/{label}.png"} for label in ("cat", "dog")]
    for row in rows:
        write_file(source_directory / row["path"], make_pixels(row["label"]))
    write_file(source_directory / "labels.records", "\n".join(map(json.dumps, rows)))
    source = source_directory
    if is_archived:
        source = shutil.make_archive(tmp_path / "archive", "zip", source_directory)
    with pytest.raises(DataError, match="no labeled classes"):
        prepare(source, output_directory)

    reader = readers.Reader(select_record_files, read_record_files)
    monkeypatch.setattr(readers, "READERS", (*readers.READERS, reader))
    images = read_images_by_class(prepare(source, output_directory))
    assert list(images) == ["cat", "dog"]
    assert np.array_equal(images["dog"], [make_pixels("dog")])
