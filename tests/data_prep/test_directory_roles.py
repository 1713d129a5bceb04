"""Directories that are not classes are excluded or reported, and real classes are kept."""

import shutil

import numpy as np
import pytest

from data_prep import DataError, load, prepare
from data_prep.__main__ import main
from data_prep.sources import detect
from tests.data_prep.helpers import (
    encode_image,
    join_notes,
    make_pixels,
    write_class_directories,
    write_file,
)


def make_mask(label, index):
    return (make_pixels(label, index)[..., 0] > 128).astype(np.uint8) * 255


def write_layout(root, layout):
    """Write two images into each directory in `layout`. A `!` prefix makes them masks."""
    for directory in layout.split():
        make_image = make_mask if directory.startswith("!") else make_pixels
        for index in range(2):
            write_file(root / directory.lstrip("!") / f"{index}.png", make_image(directory, index))
    return root


@pytest.mark.parametrize(
    ("layout", "expected_count"),
    [
        (
            "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/cat seg_pred/seg_pred",
            6,
        ),
        ("train/cat train/dog test1", 4),
        ("train/cat train/dog test/test", 4),
        ("train/cat train/dog valid/cat valid/dog test/unknown", 8),
        ("train/cat/images train/dog/images val/images test/images", 4),
        ("train/cat train/dog train/Unlabeled test/cat test/Unlabeled", 6),
        ("labeled/cat labeled/dog unlabeled/day1 unlabeled/day2", 4),
        ("dataset/cat dataset/dog samples", 4),
        ("cat dog test1", 4),
        ("cat dog no_label", 4),
        ("cat dog ToPredict", 4),
        ("cat dog !ground_truth", 4),
        ("cat dog !mask", 4),
        ("cat dog !cat/masks !dog/masks", 4),
        ("cat/images dog/images !cat/masks !dog/masks", 4),
        ("images/cat images/dog masks/cat masks/dog", 4),
        ("train/cat test/cat test/dog !ground_truth/dog", 6),
        ("batch1/cat batch1/dog batch2/cat batch2/dog", 8),
        ("train/cat train/dog holdout/cat holdout/dog", 8),
        ("train/cat train/dog test/cat test/dog extra/cat", 10),
        ("train/cat train/dog test/cat copy/train/cat copy/train/dog copy/test/dog", 12),
    ],
)
def test_only_classes_become_classes(source_directory, layout, expected_count):
    dataset = load(write_layout(source_directory, layout))
    assert dataset.split("train").classes == ("cat", "dog")
    assert len(dataset.split("train")) == expected_count
    assert len(dataset.manifest.skipped) == 2 * len(layout.split()) - expected_count


@pytest.mark.parametrize(
    "layout",
    [
        "cat dog unknown",
        "mask no_mask",
        "gloves helmets masks",
        "with_mask without_mask mask_worn_incorrectly",
        "!circle !mask !square",
        "!drawing painting photo",
        "good_label no_label torn_label",
        "control test",
        "invalid valid",
        "car other train",
        "covid_test pregnancy_test thermometer",
        "part1 part2",
        "bus car train/diesel train/steam",
        "apple/healthy apple/rot grape/healthy grape/rot",
        "audi ford_gt mustang",
    ],
)
def test_real_classes_are_kept(source_directory, layout):
    dataset = load(write_layout(source_directory, layout))
    assert list(dataset.split("train").classes) == sorted(layout.replace("!", "").split())


def test_class_named_unknown_is_kept_in_split_directories(source_directory):
    write_layout(source_directory, "train/cat train/unknown test/unknown")
    assert load(source_directory).manifest.splits["train"].classes == {"cat": 2, "unknown": 4}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("cat dog test", "test may be a class, or unlabeled test images"),
        ("cat dog ground_truth", "ground_truth may be a class, or annotations"),
        ("cat dog images", "images may be a class"),
        ("train/cat train/dog test/cat test/dog fox", "fox may be a class, or unlabeled"),
        ("images_part_1 images_part_2", "named like batches"),
        ("day1/cat day1/dog day2/cat day2/dog", "subdirectories with the same names"),
    ],
)
def test_ambiguous_layout_needs_confirmation(source_directory, layout, message):
    write_layout(source_directory, layout)
    command = f"`python -m data_prep {source_directory} --out DIR --directory-labels`"
    with pytest.raises(DataError, match=f"{message}.*{command}"):
        load(source_directory)
    dataset = prepare(source_directory, None, directory_labels=True)
    assert len(dataset.split("train")) == 2 * len(layout.split())


@pytest.mark.parametrize("layout", ["train test1", "images !masks", "train test pred"])
def test_source_without_classes_is_rejected(source_directory, layout):
    with pytest.raises(DataError, match="no labeled classes"):
        load(write_layout(source_directory, layout))


def test_masks_are_recognized_by_file_names_and_pixels(source_directory):
    for label in ("cat", "dog"):
        for index in range(2):
            mask = make_mask(label, index)
            write_file(source_directory / label / f"{label}{index}.png", make_pixels(label, index))
            write_file(source_directory / label / f"{label}{index}_mask.png", mask)
    assert len(load(source_directory).split("train")) == 4
    for path in list(source_directory.glob("*/*_mask.png")):
        square = np.pad(np.full((32, 32), 255, np.uint8), 16)
        name = path.name.replace("_mask.png", ".jpg")
        write_file(source_directory / "outlines" / name, encode_image(square, "JPEG"))
        path.unlink()
    with pytest.raises(DataError, match="outlines may be a class, or masks"):
        load(source_directory)


@pytest.mark.parametrize("archive_format", [None, "zip", "tar"])
def test_summary_names_classes_and_empty_and_excluded_directories(
    source_directory, output_directory, tmp_path, capsys, archive_format
):
    source = write_layout(source_directory, "cat dog no_label")
    (source / "fox").mkdir()
    write_file(source / "owl/notes.txt", "no photos yet")
    if archive_format:
        source = shutil.make_archive(tmp_path / "archive", archive_format, source)
    assert main([str(source), "--out", str(output_directory)]) == 0
    stdout = capsys.readouterr().out
    assert "Classes: cat (2), dog (2)\n" in stdout
    assert "no images, and are not classes: fox, owl." in stdout
    assert "no_label (2 unlabeled images)" in stdout


def test_archive_shards_of_earlier_layout_version_are_rebuilt(
    source_directory, output_directory, tmp_path, monkeypatch
):
    write_class_directories(source_directory, ["cat", "dog", "no_label"])
    archive = shutil.make_archive(tmp_path / "archive", "zip", source_directory)
    with monkeypatch.context() as patch:
        patch.setattr(detect, "LAYOUT_VERSION", detect.LAYOUT_VERSION - 1)
        patch.setattr("data_prep.sources.directory_roles._is_named_unlabeled", lambda *_: False)
        assert "no_label" in prepare(archive, output_directory).split("train").classes
    dataset = prepare(archive, output_directory)
    assert dataset.split("train").classes == ("cat", "dog")
    assert "no_label" in join_notes(dataset)
