"""Synthetic copies of the benchmarks in their common layouts, with one small image per class."""

import hashlib
import pickle
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from scipy.io import savemat

from data_prep import DataError, load, prepare
from data_prep.catalog.benchmarks import BENCHMARKS, Download
from tests.data_prep.helpers import (
    IMAGE_SIZE,
    SPLIT_NAMES,
    count_classes,
    encode_image,
    get_published_keys,
    join_notes,
    make_pixels,
    read_images_by_class,
    write_class_directories,
    write_file,
)

# Most tests here prepare hundreds of classes.
pytestmark = pytest.mark.integration

PUBLISHED_CLASS_COUNTS = {
    "omniglot": (1028, 172, 423),
    "miniimagenet": (64, 16, 20),
    "tieredimagenet": (351, 97, 160),
    "stanford_dogs": (70, 20, 30),
    "stanford_cars": (130, 17, 49),
    "cub200_2010": (130, 20, 50),
    "cub200_2011": (100, 50, 50),
    "cifar_fs": (64, 16, 20),
}
MINI_IMAGENET = BENCHMARKS["miniimagenet"]


def assert_matches_benchmark(dataset, name, size=IMAGE_SIZE):
    """Assert that each class is in its published split, and has the image generated for its key."""
    assert dataset.name == f"{name}-incomplete"
    get_class_key = BENCHMARKS[name].get_class_key
    for split in SPLIT_NAMES:
        assert set(map(get_class_key, dataset.split(split).classes)) == set(
            get_published_keys(name, split)
        )
    for label, images in read_images_by_class(dataset).items():
        assert np.array_equal(images[0], make_pixels(get_class_key(label), size=size))


def stack_images(keys, size=IMAGE_SIZE):
    return np.stack([make_pixels(key, size=size) for key in keys])


def write_pickle(path, value):
    write_file(path, pickle.dumps(value, protocol=2))


@pytest.mark.parametrize("name", BENCHMARKS)
def test_published_splits_have_expected_class_counts(name):
    """Also detects a class that is listed in two splits, because it is counted only once."""
    assert (
        tuple(len(get_published_keys(name, split)) for split in SPLIT_NAMES)
        == PUBLISHED_CLASS_COUNTS[name]
    )


@pytest.mark.slow
def test_omniglot_has_four_rotations_in_every_split(source_directory, output_directory):
    keys = [key for key in BENCHMARKS["omniglot"].split_by_class_key if int(key[-2:]) < 18]
    write_class_directories(source_directory / "data", keys, [0])
    dataset = prepare(source_directory, output_directory, size=IMAGE_SIZE)
    assert (dataset.channels, dataset.kind) == (1, "drawing")
    images = read_images_by_class(dataset)
    assert len(images) == 4 * len(keys)
    for split, key in zip(SPLIT_NAMES, ("Greek", "Hebrew", "ULOG"), strict=True):
        unrotated = images[f"{key}/character01/rot000"][0]
        assert f"{key}/character01/rot270" in dataset.split(split).classes
        assert np.array_equal(images[f"{key}/character01/rot090"][0], np.rot90(unrotated))


@pytest.mark.parametrize(
    ("name", "path_template"),
    [
        ("miniimagenet", "{split}/{key}/0.jpg"),
        ("tieredimagenet", "{split}/{key}/0.jpg"),
        ("stanford_dogs", "images/Images/{key}-cão-de-água/{key}_1.jpg"),
        ("cub200_2010", "images/{key:0>3}.Bird/Sooty_Albatross_0001_2950163169.jpg"),
        ("cub200_2011", "CUB_200_2011/images/{key:0>3}.Bird/Sooty_Albatross_0001_796111.jpg"),
        ("cifar_fs", "cifar100/data/{key}/0.png"),
    ],
)
def test_benchmark_is_detected_from_class_directories(
    source_directory, output_directory, name, path_template
):
    for key, split in BENCHMARKS[name].split_by_class_key.items():
        write_file(source_directory / path_template.format(key=key, split=split), make_pixels(key))
    assert_matches_benchmark(prepare(source_directory, output_directory, size=IMAGE_SIZE), name)


def test_numeric_directory_names_do_not_match_a_benchmark(source_directory, output_directory):
    dataset = prepare(
        write_class_directories(source_directory, map(str, range(1, 120)), [0]), output_directory
    )
    assert dataset.name == "source"


@pytest.mark.parametrize("layout", ["flat", "imagenet", "separate_split_files"])
def test_miniimagenet_from_csv_files(source_directory, output_directory, tmp_path, layout):
    split_directory = tmp_path / "splits" if layout == "separate_split_files" else source_directory
    for split in SPLIT_NAMES:
        keys = get_published_keys("miniimagenet", split)
        rows = "".join(f"{key}00000002.jpg,{key}\r\n" for key in keys)
        write_file(split_directory / f"{split}.csv", f"filename,label\r\n{rows}")
    for key in MINI_IMAGENET.split_by_class_key:
        if layout == "imagenet":  # 10 sorts second numerically, but first lexicographically.
            write_file(source_directory / key / f"{key}_9.JPEG", make_pixels("unselected"))
            write_file(source_directory / key / f"{key}_10.JPEG", make_pixels(key))
        else:
            write_file(source_directory / "images" / f"{key}00000002.jpg", make_pixels(key))
    dataset = prepare(
        source_directory,
        output_directory,
        size=IMAGE_SIZE,
        splits=None if split_directory == source_directory else split_directory,
    )
    assert_matches_benchmark(dataset, "miniimagenet")
    assert len(dataset.split("test")) == 20


def test_miniimagenet_from_ren_pickles(source_directory, output_directory):
    for split in SPLIT_NAMES:
        keys = get_published_keys("miniimagenet", split)
        rows = {key.encode(): [row] for row, key in enumerate(keys)}
        filename = f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl"
        write_pickle(
            source_directory / filename, {b"image_data": stack_images(keys), b"class_dict": rows}
        )
    assert_matches_benchmark(
        prepare(source_directory, output_directory, size=IMAGE_SIZE), "miniimagenet"
    )


def test_miniimagenet_from_gidaris_pickles(source_directory, output_directory):
    split_by_suffix = {
        "train_phase_train": "train",
        "train_phase_val": "train",
        "val": "val",
        "test": "test",
    }
    for suffix, split in split_by_suffix.items():
        class_ids = {
            key: list(MINI_IMAGENET.split_by_class_key).index(key)
            for key in get_published_keys("miniimagenet", split)
        }
        content = {
            "data": stack_images(class_ids),
            "labels": [*class_ids.values()],
            "catname2label": class_ids,
        }
        write_pickle(source_directory / f"miniImageNet_category_split_{suffix}.pickle", content)
    dataset = prepare(source_directory, output_directory, size=IMAGE_SIZE)
    assert_matches_benchmark(dataset, "miniimagenet")
    assert len(dataset.split("train")) == 64


def test_class_ids_that_restart_in_each_split_are_distinct_classes(
    source_directory, output_directory
):
    source_directory.mkdir()
    for split in SPLIT_NAMES:
        keys = get_published_keys("miniimagenet", split)
        np.savez(
            source_directory / f"mini-imagenet-{split}",
            features=stack_images(keys),
            targets=range(len(keys)),
        )
    dataset = prepare(source_directory, output_directory, size=IMAGE_SIZE)
    assert count_classes(dataset) == (64, 16, 20)
    (source_directory / "mini-imagenet-val.npz").unlink()
    with pytest.raises(DataError, match="64/0/20 classes, not 64/16/20"):
        prepare(source_directory, output_directory)
    assert sum(count_classes(prepare(source_directory, output_directory, dataset="custom"))) == 84


@pytest.mark.parametrize("layout", ["png", "bgr", "rgb"])
def test_tieredimagenet_from_array_files(source_directory, output_directory, layout):
    for split in SPLIT_NAMES:
        images = stack_images(get_published_keys("tieredimagenet", split))
        class_ids = np.arange(len(images))
        labels = {"label_specific": class_ids, "label_specific_str": ["crane"] * len(images)}
        write_pickle(
            source_directory / f"{split}_labels.pkl",
            {"labels": list(class_ids)} if layout == "rgb" else labels,
        )
        np.savez(
            source_directory / f"{split}_images",
            images=images if layout == "rgb" else images[..., ::-1],
        )
        if layout == "png":
            png_files = [np.frombuffer(encode_image(image), np.uint8)[:, None] for image in images]
            write_pickle(source_directory / f"{split}_images_png.pkl", png_files)
    dataset = prepare(source_directory, output_directory, size=IMAGE_SIZE)
    assert dataset.name == "tieredimagenet-incomplete"
    assert count_classes(dataset) == (351, 97, 160)
    assert np.array_equal(dataset.split("test").take(np.arange(160)), images)


def test_cifar_fs_merges_official_train_and_test_files(
    source_directory, output_directory, tmp_path
):
    names = sorted(BENCHMARKS["cifar_fs"].split_by_class_key)
    rows = stack_images(names, 32).transpose(0, 3, 1, 2).reshape(100, -1)
    write_pickle(
        source_directory / "meta", {b"fine_label_names": [name.encode() for name in names]}
    )
    for filename in ("train", "test"):
        write_pickle(source_directory / filename, {b"data": rows, b"fine_labels": list(range(100))})
    dataset = prepare(
        shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path, "source"), output_directory
    )
    assert_matches_benchmark(dataset, "cifar_fs", size=32)
    assert set(dataset.split("val").counts) == {2}


@pytest.mark.parametrize("layout", ["devkit", "merged", "class_directories"])
def test_stanford_cars_layouts(source_directory, output_directory, layout):
    cars = BENCHMARKS["stanford_cars"]
    annotations_by_layout = {
        "devkit": {
            "cars_train/cars_train": ("devkit/cars_train_annos.mat", "fname", range(1, 99)),
            "cars_test": ("cars_test_annos_withlabels.mat", "fname", range(99, 197)),
        },
        "merged": {"car_ims": ("cars_annos.mat", "relative_im_path", range(1, 197))},
    }
    for directory, (filename, column, class_ids) in annotations_by_layout.get(layout, {}).items():
        rows = [(class_id, f"{row:05d}.jpg") for row, class_id in enumerate(class_ids)]
        for class_id, name in rows:
            write_file(source_directory / directory / name, make_pixels(class_id))
        annotations = np.array(rows, [("class", object), (column, object)])
        savemat(write_file(source_directory / filename, b""), {"annotations": annotations})
    if layout == "class_directories":
        for key in cars.split_by_class_key:
            write_file(
                source_directory / cars.get_class_name(key).replace("/", "-") / "0.jpg",
                make_pixels(key),
            )
    dataset = prepare(source_directory, output_directory, size=IMAGE_SIZE)
    assert_matches_benchmark(dataset, "stanford_cars")
    assert "Ram C/V Cargo Van Minivan 2012" in read_images_by_class(dataset)
    if layout == "devkit":
        (source_directory / "cars_test_annos_withlabels.mat").unlink()
        with pytest.raises(DataError, match=r"cars_test_annos_withlabels\.mat, which is missing"):
            prepare(source_directory, output_directory)


@pytest.fixture
def mini_imagenet_directory(source_directory, monkeypatch):
    """A complete copy of miniImageNet, which is redefined to have one image per class."""
    monkeypatch.setitem(
        BENCHMARKS,
        MINI_IMAGENET.name,
        replace(MINI_IMAGENET, image_count=100, images_per_class=1, size=IMAGE_SIZE),
    )
    return write_class_directories(source_directory, MINI_IMAGENET.split_by_class_key, [0])


def test_name_gets_suffix_unless_copy_is_complete(mini_imagenet_directory, output_directory):
    assert prepare(mini_imagenet_directory, output_directory).name == "miniimagenet"
    assert prepare(mini_imagenet_directory, output_directory, dataset="custom").name == "source"
    first_key, *other_keys = get_published_keys("miniimagenet", "val")
    write_file(mini_imagenet_directory / first_key / "extra.png", make_pixels("extra"))
    assert prepare(mini_imagenet_directory, output_directory).name == "miniimagenet-modified"
    shutil.rmtree(mini_imagenet_directory / first_key)
    dataset = prepare(mini_imagenet_directory, output_directory)
    assert dataset.name == "miniimagenet-incomplete"
    assert f"missing ({first_key})" in join_notes(dataset)
    for key in other_keys:
        shutil.rmtree(mini_imagenet_directory / key)
    with pytest.raises(DataError, match=f"no val classes .missing: {first_key}"):
        prepare(mini_imagenet_directory, output_directory)


def test_different_source_split_is_kept_and_named_resplit(
    mini_imagenet_directory, output_directory, tmp_path
):
    for split, directory in zip(SPLIT_NAMES, ("train", "test", "val"), strict=True):
        write_class_directories(
            tmp_path / "swapped" / directory, get_published_keys("miniimagenet", split), [0]
        )
    dataset = prepare(tmp_path / "swapped", output_directory)
    assert (dataset.name, count_classes(dataset)) == ("miniimagenet-resplit", (64, 20, 16))
    dataset = prepare(tmp_path / "swapped", output_directory, dataset=MINI_IMAGENET.name)
    assert count_classes(dataset) == (64, 16, 20)


def test_custom_dataset_cannot_use_benchmark_name(photo_directory, output_directory):
    with pytest.raises(DataError, match="not a complete cifar_fs"):
        prepare(photo_directory, output_directory, dataset="cifar_fs")
    dataset = prepare(
        photo_directory.rename(photo_directory.with_name("omniglot")), output_directory
    )
    assert dataset.name == "omniglot-custom"


def test_benchmark_duplicates_are_kept_and_reported(mini_imagenet_directory, output_directory):
    train_key = get_published_keys("miniimagenet", "train")[0]
    test_key = get_published_keys("miniimagenet", "test")[0]
    shutil.copy(
        mini_imagenet_directory / train_key / "0.png", mini_imagenet_directory / test_key / "0.png"
    )
    dataset = prepare(mini_imagenet_directory, output_directory)
    assert len(dataset.split("test")) == 20
    (duplicate,) = dataset.manifest.duplicates
    assert (duplicate["path"], duplicate["removed"]) == (f"{test_key}/0.png", False)


def test_benchmark_without_download_requires_files_in_cache(
    mini_imagenet_directory, cache_directory
):
    with pytest.raises(
        DataError, match=f"Download the three .* {cache_directory}/raw/miniimagenet"
    ):
        load("miniimagenet")
    shutil.make_archive(
        cache_directory / "raw/miniimagenet/user_copy", "zip", mini_imagenet_directory
    )
    assert load("miniimagenet").name == "miniimagenet"


def test_benchmark_is_downloaded_and_checksum_is_verified(
    mini_imagenet_directory, tmp_path, cache_directory, monkeypatch
):
    archive = tmp_path / shutil.make_archive(
        tmp_path / "served/mini", "zip", mini_imagenet_directory
    )
    handler = partial(SimpleHTTPRequestHandler, directory=archive.parent)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def set_download(filename, md5):
        download = Download(f"http://127.0.0.1:{server.server_port}/{filename}", f"md5:{md5}")
        monkeypatch.setitem(
            BENCHMARKS,
            MINI_IMAGENET.name,
            replace(BENCHMARKS[MINI_IMAGENET.name], downloads=(download,)),
        )

    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for filename, message in (
            ("missing.zip", "Cannot download"),
            ("mini.zip", "wrong checksum"),
        ):
            set_download(filename, "0" * 32)
            with pytest.raises(DataError, match=message):
                load("miniimagenet")
        assert {path.suffix for path in (cache_directory / "raw/miniimagenet").iterdir()} <= {
            ".lock"
        }
        set_download("mini.zip", hashlib.md5(archive.read_bytes()).hexdigest())
        downloaded = load("miniimagenet")
        server.shutdown()
    assert downloaded.name == "miniimagenet"
    assert load("miniimagenet").path == downloaded.path
