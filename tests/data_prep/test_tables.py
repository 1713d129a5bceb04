import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_prep import DataError, prepare
from tests.data_prep.helpers import (
    encode_image,
    join_notes,
    make_pixels,
    write_class_directories,
    write_file,
)

ROWS = [(f"{label}{index}", label) for label in ("café", "dog") for index in range(2)]


@pytest.fixture
def expected_fingerprint(tmp_path, source_directory):
    """Write `source/images`, and return the fingerprint of those images in class directories."""
    for name, label in ROWS:
        write_file(source_directory / "images" / f"{name}.jpg", make_pixels(label, name[-1]))
    return prepare(
        write_class_directories(tmp_path / "reference", ["café", "dog"]), None
    ).fingerprint


def make_table(header="path,label\n", row_template="images/{0}.jpg,{1}\n", footer=""):
    return header + "".join(row_template.format(*row) for row in ROWS) + footer


@pytest.mark.parametrize(
    "text",
    [
        make_table(),
        make_table(header=""),
        make_table("\ufeffsep=;\r\nFile Name;Class\r\n", "{0}.JPG;{1}\r\n", ";\r\n"),
        make_table("My photos\n\nlabel\tnote\tpath\n", "{1}\tfine, thanks\timages\\{0}.jpg\n"),
        make_table(",id,breed\n", '7, "{0}", {1} \n'),
        make_table("photo,animal\n", "C:\\Users\\me\\images\\{0}.jpg,{1}\n"),
        make_table() + make_table(),
    ],
)
@pytest.mark.parametrize("source_is_directory", [False, True])
def test_table_dialects_match_class_directories(
    source_directory, output_directory, expected_fingerprint, text, source_is_directory
):
    path = write_file(source_directory / "labels.csv", text)
    dataset = prepare(source_directory if source_is_directory else path, output_directory)
    assert dataset.fingerprint == expected_fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_table().encode("cp1252"), "not UTF-8"),
        (make_table().encode("utf-16"), "not UTF-8"),
        ("day,weather\n1,fine\n", "no columns for paths and labels"),
        (make_table(footer="images/dog1.jpg,\n"), "Line 6 .* has no label"),
        (make_table(footer="images/dog1.jpg,café\n"), "Line 6 .* earlier row has 'dog'"),
        (make_table(footer="images/x.jpg,dog, small\n"), "Line 6 .* too many cells"),
        (make_table(footer="images/x.jpg,dog\0\n"), "Line 6 .* control character"),
        (make_table(footer="images/x.jpg,Dog\n"), "differ only in case"),
        (make_table(footer="other/dog1.jpg,dog\n"), "Cannot read other/dog1.jpg: No such file"),
        (make_table("path,label,split\n", "{0},{1},unknown\n"), "Line 2 .* split 'unknown'"),
    ],
)
def test_invalid_table_is_rejected_with_cause(
    source_directory, output_directory, expected_fingerprint, content, message
):
    with pytest.raises(DataError, match=message):
        prepare(write_file(source_directory / "labels.csv", content), output_directory)


def test_ambiguous_file_name_is_rejected(source_directory, output_directory, expected_fingerprint):
    write_file(source_directory / "more/dog1.jpg", make_pixels("other"))
    with pytest.raises(DataError, match=r"matches images/dog1\.jpg, more/dog1\.jpg"):
        prepare(
            write_file(source_directory / "labels.csv", make_table(row_template="{0}.jpg,{1}\n")),
            output_directory,
        )


def test_split_column_is_used(source_directory, output_directory):
    write_class_directories(source_directory, "abc", [0])
    rows = "path,label,split\na/0.png,x,Test\nb/0.png,y,train\nc/0.png,z,validation\n"
    dataset = prepare(write_file(source_directory / "all.csv", rows), output_directory)
    assert dataset.split("test").classes == ("x",)


def test_modified_image_listed_in_table_triggers_rebuild(
    source_directory, output_directory, expected_fingerprint
):
    path = write_file(source_directory / "labels.csv", make_table())
    prepare(path, output_directory)
    write_file(source_directory / "images/dog1.jpg", make_pixels("other"))
    assert prepare(path, output_directory).fingerprint != expected_fingerprint


def test_partial_table_does_not_override_class_directories(source_directory, output_directory):
    write_class_directories(source_directory, "ab")
    write_file(source_directory / "predictions.csv", "path,label\na/0.png,b\n")
    dataset = prepare(source_directory, output_directory)
    assert list(dataset.split("train").counts) == [2, 2]
    assert "predictions.csv was not used" in join_notes(dataset)
    write_file(
        source_directory / "predictions.csv", "path,label\na/0.png,b\na/1.png,a\nb/0.png,b\n"
    )
    with pytest.raises(DataError, match="but its directory is 'a'"):
        prepare(source_directory, output_directory)


@pytest.mark.parametrize("has_integer_labels", [True, False])
def test_hugging_face_parquet(
    source_directory, output_directory, expected_fingerprint, tmp_path, has_integer_labels
):
    names = ["dog", "café"]
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    for split, index in (("test", 0), ("train", 1)):
        images = [
            {"bytes": encode_image(make_pixels(name, index)), "path": None}
            for name in [*names, "none"]
        ]
        columns = {"image": images, "label": [0, 1, -1] if has_integer_labels else [*names, None]}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        path = write_file(tmp_path / f"hub/data/{split}-00000-of-00001.parquet", b"")
        pq.write_table(pa.table(columns, metadata=metadata), path)
    dataset = prepare(tmp_path / "hub", output_directory)
    assert dataset.fingerprint == expected_fingerprint
    assert [entry["reason"] for entry in dataset.manifest.skipped] == ["no label"] * 2
    assert "merged" in join_notes(dataset)


def test_invalid_parquet_is_rejected(tmp_path, output_directory):
    pq.write_table(pa.table({"text": ["a"], "label": [0]}), tmp_path / "a.parquet")
    with pytest.raises(DataError, match="columns text, label"):
        prepare(tmp_path / "a.parquet", output_directory)
    with pytest.raises(DataError, match=r"Cannot read b\.parquet"):
        prepare(write_file(tmp_path / "b.parquet", "<html>"), output_directory)
