import pickle
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.near_duplicates import AUGMENTATIONS
from data_prep import DataError, prepare
from data_prep.duplicates import candidates, search
from data_prep.duplicates.file_names import find_named_copies
from tests.data_prep.helpers import (
    SPLIT_NAMES,
    encode_image,
    join_notes,
    make_pixels,
    write_class_directories,
    write_file,
)
from tests.data_prep.photos import make_photo, write_photos


def test_groups_and_source_digests_survive_pickling_and_resizing(source_directory, tmp_path):
    write_class_directories(source_directory, "ab", range(3))
    write_file(source_directory / "a/0_aug_1.png", make_pixels("augmented"))
    dataset = prepare(source_directory, tmp_path / "first")
    shutil.move(source_directory / "b/2.png", source_directory / "b/3.png")
    larger_dataset = prepare(source_directory, tmp_path / "second", size=12)

    expected_digests = dataset.split("train").source_digests
    assert expected_digests.dtype == np.uint64
    assert len(set(expected_digests)) == 7
    for variant in (dataset, dataset.resized(4), larger_dataset):
        split = pickle.loads(pickle.dumps(variant.split("train")))
        assert split.groups.tolist() == [0, 0, 2, 3, 4, 5, 6]
        assert np.array_equal(split.source_digests, expected_digests)


def list_groups(dataset):
    """Return the set of file stems of each group with several images."""
    groups = []
    for split in map(dataset.split, SPLIT_NAMES):
        paths = np.array(
            [path.rsplit(".", 1)[0] for path in split.get_paths(np.arange(len(split)))]
        )
        groups += [set(paths[split.groups == group]) for group in np.unique(split.groups)]
    return [group for group in groups if len(group) > 1]


def list_skipped_paths(dataset):
    return [skipped["path"] for skipped in dataset.manifest.skipped]


@pytest.mark.parametrize("augment", AUGMENTATIONS)
def test_augmented_copies_are_grouped_by_pixels(source_directory, output_directory, augment):
    write_photos(source_directory)
    rng = np.random.default_rng(0)
    for name in ("x", "y"):
        write_file(source_directory / f"b/{name}.png", np.array(augment(make_photo("b2"), rng)))
    dataset = prepare(source_directory, output_directory)
    assert list_groups(dataset) == [{"b/2", "b/x", "b/y"}]
    assert "3 images are copies or burst shots, in 1 group of" in join_notes(dataset)


def test_burst_with_moving_camera_and_subject_is_grouped(source_directory, output_directory):
    write_photos(source_directory)
    for index in range(4):
        frame = make_photo("scene", 80).crop((3 * index, index, 3 * index + 64, index + 64))
        frame.paste(make_photo("subject", 14), (16 + 4 * index, 25))
        write_file(source_directory / f"a/frame{index}.png", np.array(frame))
    expected = {f"a/frame{index}" for index in range(4)}
    assert list_groups(prepare(source_directory, output_directory)) == [expected]


def write_burst(directory, scene, frame_count, *, frames_per_position=1, has_subject=False):
    """Write noisy frames from a shaking camera, and return their file stems with the class."""
    rng = np.random.default_rng(0)
    for index in range(frame_count):
        if index % frames_per_position == 0:
            left, top = rng.uniform(2, 6, 2)
        frame = make_photo(scene, 72).resize((64, 64), box=(left, top, left + 64, top + 64))
        if has_subject:
            frame.paste(make_photo("subject", 12), (16 + index, 25))
        pixels = np.array(frame) + rng.normal(0, 3, (64, 64, 3))
        write_file(directory / f"frame{index:02}.png", pixels.clip(0, 255).astype(np.uint8))
    return {f"{directory.name}/frame{index:02}" for index in range(frame_count)}


@pytest.mark.parametrize(
    ("other_count", "options"),
    [(0, {}), (2, {}), (2, {"has_subject": True}), (2, {"frames_per_position": 6})],
)
def test_class_that_is_mostly_one_burst_is_grouped(
    source_directory, output_directory, other_count, options
):
    write_photos(source_directory, count=other_count)
    expected = [write_burst(source_directory / label, label, 24, **options) for label in "ab"]
    assert list_groups(prepare(source_directory, output_directory)) == expected


def test_small_class_is_grouped_beside_a_long_burst(source_directory, output_directory):
    write_photos(source_directory, count=2)
    expected = [
        write_burst(source_directory / label, label, frame_count)
        for label, frame_count in (("a", 60), ("b", 3))
    ]
    assert list_groups(prepare(source_directory, output_directory)) == expected


def test_groups_span_pooled_source_splits(source_directory, output_directory):
    write_photos(source_directory / "train")
    for label in "ab":
        mirrored = np.fliplr(np.array(make_photo(f"{label}1")))
        write_file(source_directory / f"test/{label}/9.png", mirrored)
    expected = [{f"train/{label}/1", f"test/{label}/9"} for label in "ab"]
    assert list_groups(prepare(source_directory, output_directory)) == expected


@pytest.mark.integration
def test_large_dataset_is_searched_if_its_sample_has_copies(
    source_directory, output_directory, monkeypatch
):
    monkeypatch.setattr(search, "MAX_EXHAUSTIVE_IMAGES", 10)
    monkeypatch.setattr(search, "_SAMPLE_IMAGE_COUNT", 16)
    monkeypatch.setattr(candidates, "_MAX_LEAF_SIZE", 16)
    write_photos(source_directory, "abcdef")
    for label in "abcdef":
        cropped = make_photo(f"{label}0").crop((10, 0, 64, 54))
        write_file(source_directory / label / "x.png", np.array(cropped))
    expected = [{f"{label}/0", f"{label}/x"} for label in "abcdef"]
    assert list_groups(prepare(source_directory, output_directory)) == expected


@pytest.mark.parametrize("object_size", [8, 24])
@pytest.mark.parametrize("background", ["background", "background of {label}"])
def test_objects_on_fixed_background_are_distinct(
    source_directory, output_directory, object_size, background
):
    for label, index in product("ab", range(10)):
        image = make_photo(background.format(label=label))
        image.paste(make_photo(f"{label}{index}", object_size), (20, 20))
        write_file(source_directory / label / f"{index}.png", np.array(image))
    dataset = prepare(source_directory, output_directory)
    assert (list_groups(dataset), list_skipped_paths(dataset)) == ([], [])


def test_flawless_parts_under_a_fixed_camera_are_distinct(source_directory, output_directory):
    rng = np.random.default_rng(0)
    for label, index in product(("good", "defect"), range(10)):
        image = make_photo("part")
        if label == "defect":
            image.paste(make_photo(f"defect{index}", 10), (14 + 3 * index, 25))
        pixels = (np.array(image) + rng.normal(0, 3, (64, 64, 3))).clip(0, 255).astype(np.uint8)
        write_file(source_directory / label / f"{index}.png", pixels)
    assert list_groups(prepare(source_directory, output_directory)) == []


def test_similar_strokes_are_distinct(source_directory, output_directory):
    rng = np.random.default_rng(0)
    shapes = {"bar": [[30, 10], [32, 54]], "z": [[14, 14], [50, 14], [14, 50], [50, 50]]}
    for (label, points), index in product(shapes.items(), range(12)):
        image = Image.new("L", (64, 64), "white")
        jittered = (points + rng.normal(0, 3, np.shape(points))).ravel().tolist()
        ImageDraw.Draw(image).line(jittered, width=2)
        write_file(source_directory / label / f"{index}.png", np.array(image))
    assert list_groups(prepare(source_directory, output_directory)) == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train/x_jpg.rf.0a.jpg", "valid/x_jpg.rf.1b.jpg", "y_jpg.rf.2c.jpg"], [[0, 1]]),
        (["x.jpg", "x (1).jpg", "x - Copy.jpg", "x - Copy (2).jpg", "x copy 2.png"], [[*range(5)]]),
        (["x_1.jpg", "x_1_aug_3.jpg", "x_2_aug_3.jpg", "x_2_aug_4.jpg"], [[0, 1], [2, 3]]),
        (["train/1.jpg", "test/1.jpg", "test/1_aug_0.jpg"], [[1, 2]]),
        (["trip (1).jpg", "trip (2).jpg", "trip (2) - Copy.jpg"], [[1, 2]]),
        (["trip (1)_jpg.rf.0a.jpg", "trip (1)_jpg.rf.1b.jpg", "trip (2)_jpg.rf.2c.jpg"], [[0, 1]]),
        (["download.jpg", "download (1).jpg", "images.jpg", "images (1).jpg"], []),
        (["cat.jpg", "cat (1).jpg", "cat_aug_2.jpg"], []),
        (["x.jpg", "x.png", "x_1.jpg", "x_2.jpg"], []),
        ([f"batch_aug_{index}.jpg" for index in range(30)], []),
    ],
)
def test_file_names_identify_copies(names, expected):
    assert [group for group in find_named_copies(names, "cat") if len(group) > 1] == expected


@pytest.mark.parametrize("is_reencoded", [False, True])
def test_photo_with_two_labels_is_excluded_from_both(
    source_directory, output_directory, is_reencoded
):
    write_photos(source_directory)
    photo = make_photo("a3")
    copy = encode_image(np.array(photo.resize((50, 50))), "JPEG", quality=60)
    write_file(source_directory / "b/copy.jpg", copy if is_reencoded else np.array(photo))
    dataset = prepare(source_directory, output_directory)
    assert dataset.manifest.skipped == [
        {"path": "a/3.png", "reason": "also labeled 'b', as b/copy.jpg"},
        {"path": "b/copy.jpg", "reason": "also labeled 'a', as a/3.png"},
    ]
    split = dataset.split("train")
    assert split.counts.tolist() == [7, 8]
    assert np.array_equal(split.take(np.array([3]))[0], make_photo("a4"))
    assert len(list(output_directory.glob("*.arrow"))) == 1


def test_class_of_copies_is_an_error(source_directory, output_directory):
    write_photos(source_directory)
    shutil.copytree(source_directory / "a", source_directory / "backup")
    with pytest.raises(DataError, match=r"8 of the 8 .* 'a' .* a/0\.png = backup/0\.png"):
        prepare(source_directory, output_directory)


@pytest.mark.parametrize("edit", ["defect", "color", "brightness", "rotation"])
def test_edit_that_defines_a_class_is_not_a_conflict(source_directory, output_directory, edit):
    write_photos(source_directory, "a")
    for index in range(8):
        pixels = np.array(make_photo(f"a{index}"))
        defective = pixels.copy()
        defective[30:34, 30:34] = 0
        edited = {
            "defect": defective,
            "color": pixels[..., ::-1],
            "brightness": (pixels * 0.85).astype(np.uint8),
            "rotation": np.rot90(pixels),
        }
        write_file(source_directory / f"edited/{index}.png", edited[edit])
    assert prepare(source_directory, output_directory).split("train").counts.tolist() == [8, 8]


def test_augmented_copy_in_later_split_is_excluded(source_directory, output_directory):
    for split, label in zip(SPLIT_NAMES, "abc", strict=True):
        write_photos(source_directory / split, label)
    copy = np.fliplr(np.array(make_photo("a1").crop((8, 0, 64, 56))))
    write_file(source_directory / "test/c/copy.png", copy)
    dataset = prepare(source_directory, output_directory)
    assert dataset.manifest.skipped == [
        {
            "path": "test/c/copy.png",
            "reason": "a near-duplicate of train/a/1.png in the train split",
        }
    ]
    assert [len(dataset.split(name)) for name in SPLIT_NAMES] == [8, 8, 8]
