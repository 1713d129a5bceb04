"""Errors for a support set whose layout is ambiguous."""

import pytest

from data_prep import DataError
from pipeline.prediction.labeled_images import read_labeled_images
from tests.data_prep.helpers import write_class_directories, write_file

METADATA = "path,dx,site\n" + "".join(
    f"{directory}/{index}.png,kind{index % 2},{directory}\n"
    for directory in ("batch1", "batch2")
    for index in range(3)
)


@pytest.mark.parametrize(
    ("table", "source", "remedy"),
    [
        (None, ".", "list the images in a CSV file"),
        (METADATA, ".", "reduce it to the columns `path,label`.*list the images in a CSV file"),
        (METADATA, "table.csv", "table.csv .*reduce it to the columns"),
        ("a,b\n1,2\n", "table.csv", "Add the header `path,label`.$"),
    ],
    ids=["batches", "table-beside-batches", "no-label-column", "no-path-column"],
)
def test_error_suggests_no_option_of_data_prep(tmp_path, table, source, remedy):
    write_class_directories(tmp_path, ["batch1", "batch2"], range(3))
    if table:
        write_file(tmp_path / "table.csv", table)
    with pytest.raises(DataError, match=remedy) as error:
        read_labeled_images(tmp_path / source, preprocessing={})
    assert "--" not in str(error.value)
