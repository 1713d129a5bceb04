"""Exported table formats, column detection, and the choice between tables and directories."""

import csv
import json

import pytest

from data_prep import DataError, load, prepare
from data_prep.__main__ import main
from tests.data_prep.helpers import (
    join_notes,
    make_pixels,
    read_images_by_class,
    write_class_directories,
    write_file,
)

LABELS = ("red fox", "tabby")
SAMPLES = [
    {"name": f"scan {2 * index + number}", "label": label, "number": number, "index": index}
    for index in range(4)
    for number, label in enumerate(LABELS)
]


def write_images(root, directory_template="images"):
    for sample in SAMPLES:
        directory = root / directory_template.format(**sample, half=sample["index"] % 2)
        write_file(directory / f"{sample['name']}.jpg", make_pixels(sample["name"]))
    return root


def format_rows(header, template):
    return header + "".join(
        template.format(
            **sample,
            upload=sample["name"].replace(" ", "_"),
            quoted=sample["name"].replace(" ", "%20"),
            other=1 - sample["number"],
            half=sample["index"] % 2,
        )
        + "\n"
        for sample in SAMPLES
    )


def make_task(name, *choices, was_cancelled=False):
    result = [{"from_name": "animal", "type": "choices", "value": {"choices": list(choices)}}]
    return {
        "id": 1,
        "data": {"image": f"/data/upload/3/0a1b2c3d-{name.replace(' ', '_')}.jpg"},
        "annotations": [{"id": 1, "result": result, "was_cancelled": was_cancelled}],
        "predictions": [{"result": [{"from_name": "animal", "value": {"choices": ["wrong"]}}]}],
    }


TASKS = [make_task(sample["name"], sample["label"]) for sample in SAMPLES]
TABLES = {
    "_classes.csv": format_rows(
        "filename, Unlabeled, red fox, tabby\n", "{name}.jpg, 0, {other}, {number}"
    ),
    "one_hot.csv": format_rows("image,age,red fox,tabby\n", "{name},5{index},{other}.0,{number}.0"),
    "units.csv": format_rows("filename,red fox,tabby\n,-,-\n", "{name}.jpg,{other},{number}"),
    "savetxt.csv": format_rows("image,red fox,tabby\n", "{name}.jpg,{other}.00e+00,{number}E+00"),
    "metadata.jsonl": format_rows("", '{{"file_name": "images/{name}.jpg", "label": "{label}"}}'),
    "lines.json": format_rows("", '{{"file_name": "images/{name}.jpg", "labels": ["{label}"]}}'),
    "mapping.json": json.dumps({f"{sample['name']}.jpg": sample["label"] for sample in SAMPLES}),
    "tasks.json": json.dumps(TASKS),
    "renamed_control.json": json.dumps(TASKS).replace("animal", "label", 1),
    "array.jsonl": json.dumps(TASKS),
    "minimal.json": json.dumps(
        [
            {
                "image": f"s3://bucket/a/{sample['name']}.jpg",
                "kind": sample["label"],
                "annotator": 1,
            }
            for sample in SAMPLES
        ]
    ),
    "uploads.csv": format_rows(
        "annotation_id,annotator,choice,created_at,id,image,lead_time\n",
        "{index},1,{label},2026-01-01,{index},/data/upload/1/89abcdef-{upload}.jpg,2.5",
    ),
    "local_files.csv": format_rows(
        "annotator,animal,id,photo\n", "1,{label},{index},/data/local-files/?d=pets/{quoted}.jpg"
    ),
    "list.txt": format_rows("# path label\n", "images/{name}.jpg {label}"),
    "header.txt": format_rows("path label\n", "images/{name}.jpg  {label}"),
    "tabs.txt": format_rows("", "{label}\timages/{name}.jpg"),
    "ids.csv": format_rows("id_code,diagnosis\n", "{name},{label}"),
    "headerless_ids.csv": format_rows("", "{name},{label}"),
    "row_ids.csv": format_rows("id,photo,ClassLabel\n", "{index},{name}.jpg,{label}"),
    "long_cell.csv": format_rows("notes,path,label\n", "x" * 140_000 + ",{name}.jpg,{label}"),
}


def assert_expected_classes(dataset):
    actual = {
        label: {image.tobytes() for image in images}
        for label, images in read_images_by_class(dataset).items()
    }
    assert actual == {
        label: {make_pixels(sample["name"]).tobytes() for sample in SAMPLES[number::2]}
        for number, label in enumerate(LABELS)
    }


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("source_is_directory", [False, True])
def test_table_format_labels_images(source_directory, name, source_is_directory):
    field_size_limit = csv.field_size_limit()
    path = write_file(write_images(source_directory) / name, TABLES[name])
    assert_expected_classes(load(source_directory if source_is_directory else path))
    assert csv.field_size_limit() == field_size_limit


@pytest.mark.parametrize("name", ["_classes.csv", "tasks.json", "uploads.csv", "ids.csv"])
def test_table_overrides_batch_directories(source_directory, name):
    write_file(write_images(source_directory, "part{half}") / name, TABLES[name])
    assert_expected_classes(load(source_directory))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", TABLES["_classes.csv"] + "extra.jpg, 1, 0, 0\n"),
        ("_classes.csv", TABLES["_classes.csv"] + "extra.jpg, 0, 0, 0\n"),
        ("a.jsonl", TABLES["metadata.jsonl"] + '{"file_name": "extra.jpg", "label": null}'),
        ("a.json", json.dumps([*TASKS, make_task("extra", "tabby", was_cancelled=True)])),
        ("a.csv", TABLES["uploads.csv"] + ",,,,9,/data/upload/1/89abcdef-extra.jpg,\n"),
    ],
    ids=["unlabeled_column", "zeros", "null", "cancelled", "empty_choice"],
)
def test_exported_image_without_label_is_skipped(source_directory, name, text):
    write_file(write_images(source_directory) / "extra.jpg", make_pixels("extra"))
    dataset = load(write_file(source_directory / name, text).parent)
    assert_expected_classes(dataset)
    assert dataset.manifest.skipped == [{"path": "extra.jpg", "reason": "no label"}]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("_classes.csv", TABLES["_classes.csv"] + "x.jpg, 0, 1, 1\n", "Line 10 .* several labels"),
        ("a.json", json.dumps([*TASKS, make_task("x", *LABELS)]), "Record 9 .* several labels"),
        ("a.json", json.dumps([*TASKS, make_task("scan 0", "tabby")]), "earlier row has"),
        ("a.jsonl", TABLES["metadata.jsonl"] + '{"file_name"', "Line 9 .* not valid JSON"),
        ("a.jsonl", format_rows("", '{{"file_name": "{name}.jpg", "text": "a {name}"}}'), "text"),
        ("a.csv", TABLES["ids.csv"].encode("utf-16"), "not UTF-8"),
    ],
    ids=["multi_hot", "several_choices", "conflict", "truncated", "captions", "utf16"],
)
def test_invalid_export_is_rejected_with_cause(source_directory, name, text, message):
    write_file(write_images(source_directory, "images_{half}") / name, text)
    with pytest.raises(DataError, match=message):
        load(source_directory)


def test_tables_in_split_directories_define_splits_and_name_empty_classes(source_directory):
    for split, row in (("train", "1,0,0,0"), ("valid", "0,1,0,0"), ("test", "0,0,1,0")):
        write_class_directories(source_directory, [split])
        text = f"filename,label,set,c,empty\n0.png,{row}\n1.png,{row}\n"
        write_file(source_directory / split / "_classes.csv", text)
    dataset = load(source_directory)
    assert (dataset.split("val").classes, dataset.split("test").classes) == (("set",), ("c",))
    assert "mark no images, and are not classes: empty." in join_notes(dataset)


@pytest.mark.parametrize("directory_template", ["images", "images_part_{half}", "north{half}"])
def test_unrecognized_label_column_must_be_chosen(
    source_directory, output_directory, directory_template
):
    text = format_rows("lesion_id,image_id,dx,age\n", "L{name},{name},{label},50")
    write_file(write_images(source_directory, directory_template) / "metadata.csv", text)
    command = f"python -m data_prep {source_directory} --out DIR --label-column NAME"
    with pytest.raises(DataError, match=f"metadata.csv.*dx.*{command}"):
        load(source_directory)
    with pytest.raises(DataError, match=r"--label-column dz is not among .*lesion_id, image_id"):
        prepare(source_directory, None, label_column="dz")
    assert main([str(source_directory), "--out", str(output_directory), "--label-column=DX"]) == 0
    assert_expected_classes(load(output_directory))


def test_columns_are_chosen_by_name_or_number(source_directory):
    write_images(write_images(source_directory), "thumbnails")
    text = format_rows("path,original,label,truth\n", "x.jpg,images/{name}.jpg,a{half},{label}")
    write_file(source_directory / "a.csv", text)
    assert_expected_classes(prepare(source_directory, None, path_column="2", label_column="truth"))
    with pytest.raises(DataError, match="--path-column photo is not among"):
        prepare(source_directory, None, path_column="photo")


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.csv", format_rows("file,width,license\n", "{name}.jpg,8,cc{half}"), "is recognized"),
        ("a.csv", format_rows("file,photographer\n", "{name}.jpg,p{half}"), "is recognized"),
        ("a.csv", format_rows("file,dx,ward\n", "{name}.jpg,{number},w{half}"), "is recognized"),
        ("a.csv", "day,weather\n1,fine\n", "names the image files"),
        ("train.txt", format_rows("", "{label}/{name}.jpg {number}"), "those of the directories"),
        ("a.xlsx", "PK", "export labels as CSV"),
    ],
    ids=["metadata", "two_columns", "same_classes", "unrelated", "list", "spreadsheet"],
)
def test_class_directories_are_kept_and_unused_table_is_named(source_directory, name, text, reason):
    write_file(write_images(source_directory, "{label}") / name, text)
    dataset = load(source_directory)
    assert_expected_classes(dataset)
    (note,) = (note for note in dataset.manifest.notes if f"{name} was not used" in note)
    assert reason in note


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("Sample_Submission.csv", "ab"),
        ("sampleSubmission.CSV", "ab"),
        ("sample_submision.csv", "ab"),
        ("sample_sub.csv", "ab"),
        ("submit.csv", "ab"),
        ("example_solution.csv", "ab"),
        ("envio.csv", ["tabby", "tabby"]),
        ("test.csv", "00"),
        ("test.csv", ["", ""]),
    ],
)
@pytest.mark.parametrize("has_class_directories", [False, True])
def test_sample_submission_is_not_read_as_labels(
    source_directory, name, labels, has_class_directories
):
    write_images(source_directory, "train/{label}" if has_class_directories else "train")
    if not has_class_directories:
        write_file(source_directory / "train.csv", format_rows("id,label\n", "{name},{label}"))
    write_class_directories(source_directory, ["test"], range(12))
    rows = "".join(f"{index}.png,{labels[index % 2]}\n" for index in range(12))
    write_file(source_directory / name, f"id,label\n{rows}")
    dataset = load(source_directory)
    assert_expected_classes(dataset)
    assert f"{name} was not used" in join_notes(dataset)


def test_table_of_test_images_extends_class_directories(source_directory):
    write_class_directories(source_directory, ["train/cat", "train/dog", "test"])
    write_file(source_directory / "test.csv", "path,label\ntest/0.png,cat\ntest/1.png,dog\n")
    assert load(source_directory).manifest.splits["train"].classes == {"cat": 3, "dog": 3}


def test_invalid_one_hot_cell_is_named(source_directory):
    text = format_rows("image,red fox,tabby,lynx\n", "{name}.jpg,{other},{number},0")
    write_file(write_images(source_directory) / "labels.csv", text.replace("1,0,0", "x,0,0", 1))
    with pytest.raises(DataError, match=r"Line 2 .* has 'x' in a one-hot column"):
        load(source_directory)


def test_whole_numbers_with_and_without_a_point_are_one_class(source_directory):
    lines = format_rows("path,label\n", "{name}.jpg,{number}").splitlines(keepends=True)
    floats = "".join(lines[5:]).replace("\n", ".0\n").replace("7.jpg,1.0", "7.jpg,-1.0")
    write_file(write_images(source_directory) / "train.csv", "".join(lines[:5]))
    write_file(source_directory / "val.csv", lines[0] + floats)
    assert load(source_directory).manifest.splits["train"].classes == {"0": 4, "1": 3}
