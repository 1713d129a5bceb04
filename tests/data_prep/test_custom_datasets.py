import io
import shutil
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep import DataError, prepare
from data_prep.class_splits import assign_custom_splits
from data_prep.collection import ImageCollection, ImageRecord
from tests.data_prep.helpers import (
    CLASS_NAMES,
    SPLIT_NAMES,
    count_classes,
    encode_image,
    join_notes,
    make_pixels,
    read_images_by_class,
    write_class_directories,
    write_file,
)

CLASSES_BY_SPLIT = {"train": CLASS_NAMES[:10], "val": CLASS_NAMES[10:15], "test": CLASS_NAMES[15:]}


def assert_expected_splits(dataset):
    assert {name: list(dataset.split(name).classes) for name in SPLIT_NAMES} == CLASSES_BY_SPLIT


@pytest.mark.integration
@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sets(st.text(min_size=1), min_size=20, max_size=60), st.integers(), st.randoms())
def test_random_split_covers_all_classes_and_ignores_item_order(labels, seed, rng):
    items = [ImageRecord(label, "", "") for label in labels]
    assignment = assign_custom_splits(ImageCollection(items), {}, seed)
    assert assignment == assign_custom_splits(
        ImageCollection(rng.sample(items, len(items))), {}, seed
    )
    assert assignment.keys() == labels
    assert min(list(assignment.values()).count(name) for name in SPLIT_NAMES) >= 5


def test_seed_changes_split(photo_directory, output_directory):
    dataset = prepare(photo_directory, output_directory)
    assert (
        dataset.split("test").classes
        != prepare(photo_directory, output_directory, seed=1).split("test").classes
    )


def test_irrelevant_files_and_renames_do_not_change_fingerprint(
    photo_directory, output_directory, tmp_path
):
    expected = prepare(write_class_directories(photo_directory, ["café", "猫"]), output_directory)
    copy_directory = shutil.copytree(photo_directory, tmp_path / "copy/export/images")
    for ignored_file in (
        ".DS_Store",
        "class00/._0.png",
        "__MACOSX/class00/0.png",
        "class01/BMW notes.txt",
    ):
        write_file(copy_directory / ignored_file, "BMW starts with the BMP signature, but is text")
    write_file(copy_directory / "notes.csv", "day,weather\n1,fine\n")
    (copy_directory / "empty").mkdir()
    (copy_directory / "loop").symlink_to(copy_directory)
    (copy_directory / "class02/0.png").rename(copy_directory / "class02/0.JPG")
    (copy_directory / "class03/0.png").rename(copy_directory / "class03/0.download")
    (copy_directory / "café").rename(copy_directory / unicodedata.normalize("NFD", "café"))
    assert prepare(tmp_path / "copy", output_directory).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        (["x/y/cat", "x/y/dog"], ["cat", "dog"]),
        (["greek/c1", "greek/c2", "latin/c1"], ["greek/c1", "greek/c2", "latin/c1"]),
        (["cat/images", "dog/images"], ["cat", "dog"]),
        (["cat", "cat/more", "dog"], ["cat", "dog"]),
        (["car", "train"], ["car", "train"]),
        (["train/train", "train/car", "test/train", "test/car"], ["car", "train"]),
        (["cat/train", "cat/test", "dog/train", "dog/test"], ["cat", "dog"]),
        (["seg_train/seg_train/a", "seg_test/seg_test/b"], ["a", "b"]),
    ],
)
def test_class_names_from_nested_directories(
    source_directory, output_directory, directories, classes
):
    dataset = prepare(write_class_directories(source_directory, directories), output_directory)
    assert list(dataset.split("train").classes) == classes
    assert len(dataset.split("train")) == 2 * len(directories)


def test_images_without_class_are_skipped_and_listed(source_directory, output_directory):
    write_class_directories(source_directory, ["train/a", "train/b", "test"], [0])
    write_file(source_directory / "logo.png", make_pixels("logo"))
    skipped = prepare(source_directory, output_directory).manifest.skipped
    assert [entry["path"] for entry in skipped] == ["logo.png", "test/0.png"]


def test_shard_directory_inside_source_is_ignored(photo_directory):
    expected = prepare(photo_directory, photo_directory / "shards")
    dataset = prepare(photo_directory, photo_directory / "shards")
    assert dataset.fingerprint == expected.fingerprint
    assert prepare(photo_directory, None).fingerprint == expected.fingerprint


def test_disjoint_split_directories_are_used(source_directory, output_directory):
    for directory, name in zip(("Train", "validation", "test"), SPLIT_NAMES, strict=True):
        write_class_directories(source_directory / directory, CLASSES_BY_SPLIT[name])
    assert_expected_splits(prepare(source_directory, output_directory))
    shutil.rmtree(source_directory / "validation")
    dataset = prepare(source_directory, output_directory)
    assert count_classes(dataset) == (5, 5, 5)
    assert list(dataset.split("test").classes) == CLASSES_BY_SPLIT["test"]


def test_splits_that_share_classes_are_merged(source_directory, output_directory):
    write_class_directories(source_directory / "train", CLASS_NAMES, [0])
    write_class_directories(source_directory / "test", CLASS_NAMES, [1])
    dataset = prepare(source_directory, output_directory)
    assert count_classes(dataset) == (10, 5, 5)
    assert set(dataset.split("test").counts) == {2}
    assert "merged" in join_notes(dataset)


def test_small_dataset_is_deduplicated_closed_set(source_directory, output_directory):
    write_class_directories(source_directory, CLASS_NAMES[:15], range(8))
    shutil.copy(source_directory / "class00/0.png", source_directory / "class00/copy.png")
    dataset = prepare(source_directory, output_directory)
    assert dataset.closed_set
    assert count_classes(dataset) == (15, 0, 0)
    assert [len(dataset.split(name)) for name in SPLIT_NAMES] == [120, 0, 0]
    assert dataset.split("val").take(np.arange(0)).shape == (0, 8, 8, 3)


def write_split_files(
    directory, classes_by_split=CLASSES_BY_SPLIT, suffix=".txt", row_template="{}\n", header=""
):
    for name, labels in classes_by_split.items():
        write_file(
            directory / f"{name}{suffix}", header + "".join(map(row_template.format, labels))
        )
    return directory


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"row_template": " {} \r\n\r\n", "header": "\ufeff"},
        {"suffix": ".csv", "row_template": "{},parent\n"},
        {"suffix": ".csv", "row_template": "parent;{}\n", "header": "My split\nGroup;Class\n"},
        {
            "suffix": ".csv",
            "row_template": "{0}/0.png,{0}\n{0}/1.png,{0}\n",
            "header": "filename,label\n",
        },
    ],
)
def test_split_files_are_used(photo_directory, output_directory, tmp_path, layout):
    assert_expected_splits(
        prepare(
            photo_directory,
            output_directory,
            splits=write_split_files(tmp_path / "splits", **layout),
        )
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"test": ["class00"]}, "'class00' in both train and test"),
        ({"test": ["classs19"]}, "Did you mean 'class19'"),
        ({"val": []}, "lists no classes"),
    ],
)
def test_invalid_split_files_are_rejected(
    photo_directory, output_directory, tmp_path, overrides, message
):
    with pytest.raises(DataError, match=message):
        prepare(
            photo_directory,
            output_directory,
            splits=write_split_files(tmp_path / "splits", CLASSES_BY_SPLIT | overrides),
        )


def test_image_in_two_splits_is_removed_from_both(photo_directory, output_directory, tmp_path):
    write_file(photo_directory / "class19/copy.bmp", encode_image(make_pixels("class00", 1), "BMP"))
    dataset = prepare(
        photo_directory, output_directory, splits=write_split_files(tmp_path / "splits")
    )
    assert [len(read_images_by_class(dataset)[label]) for label in ("class00", "class19")] == [1, 2]
    skipped_paths = [skipped["path"] for skipped in dataset.manifest.skipped]
    assert skipped_paths == ["class00/1.png", "class19/copy.bmp"]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar", "zstdtar"])
def test_archive_matches_extracted_directory(
    photo_directory, output_directory, tmp_path, archive_format
):
    (write_class_directories(photo_directory, ["café"]) / "class00/link.png").hardlink_to(
        photo_directory / "class00/0.png"
    )
    archive = shutil.make_archive(tmp_path / "archive", archive_format, tmp_path, "source")
    dataset = prepare(archive, output_directory)
    assert dataset.fingerprint == prepare(photo_directory, None).fingerprint
    assert not [path for path in output_directory.iterdir() if path.is_dir()]


def test_zip_names_without_utf8_flag_are_decoded(tmp_path, output_directory):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("cafeXX/0.png", "tea\\0.png"):
            archive.writestr(name, encode_image(make_pixels(name)))
    without_utf8_flag = (tmp_path / "a.zip").read_bytes().replace(b"cafeXX", "cafe\u0301".encode())
    dataset = prepare(write_file(tmp_path / "a.zip", without_utf8_flag), output_directory)
    assert dataset.split("train").classes == ("café", "tea")


def test_nested_archive_for_each_class(photo_directory, output_directory, tmp_path):
    for label in CLASS_NAMES:
        shutil.make_archive(tmp_path / "inner" / label, "tar", photo_directory / label)
    outer_archive = shutil.make_archive(tmp_path / "outer", "zip", tmp_path / "inner")
    dataset = prepare(outer_archive, output_directory)
    assert dataset.fingerprint == prepare(photo_directory, None).fingerprint


@pytest.mark.parametrize("case", ["zip", "tar", "absolute", "link"])
def test_archive_path_traversal_is_rejected(tmp_path, output_directory, case):
    name = str(tmp_path / "escaped") if case == "absolute" else "../../../../escaped"
    path = tmp_path / ("a.zip" if case == "zip" else "a.tar")
    if case == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, "")
    else:
        with tarfile.open(path, "w") as archive:
            if case == "link":
                link, name = tarfile.TarInfo("link"), "link/escaped"
                link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
                archive.addfile(link)
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(DataError, match=r"outside the extraction directory|has a link"):
        prepare(path, output_directory)
    assert not list(tmp_path.rglob("escaped"))


def test_corrupt_zstandard_zip_is_rejected(tmp_path, output_directory):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("tea/0.png", encode_image(make_pixels("tea")))
    without_magic = (tmp_path / "a.zip").read_bytes().replace(b"\x28\xb5\x2f\xfd", bytes(4))
    with pytest.raises(DataError, match="is corrupt"):
        prepare(write_file(tmp_path / "a.zip", without_magic), output_directory)


@pytest.mark.parametrize("archive_format", ["zip", "gztar", "zstdtar", "tar"])
def test_truncated_archive_is_rejected(photo_directory, output_directory, tmp_path, archive_format):
    archive = tmp_path / shutil.make_archive(tmp_path / "a", archive_format, photo_directory)
    truncated_size = archive.stat().st_size // 2
    if archive_format == "tar":  # Truncate exactly between two members.
        with tarfile.open(archive) as tar_file:
            truncated_size = tar_file.getmembers()[30].offset
    with pytest.raises(DataError, match="is corrupt"):
        prepare(write_file(archive, archive.read_bytes()[:truncated_size]), output_directory)
