import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import time

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from filelock import FileLock
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from data_prep import DataError, load, prepare, read_image
from data_prep.shards import writer
from data_prep.shards.directory import LOCK_FILENAME
from tests.data_prep.helpers import (
    CLASS_NAMES,
    IMAGE_SIZE,
    REPOSITORY_ROOT,
    make_pixels,
    read_images_by_class,
    write_class_directories,
    write_file,
)


@pytest.fixture
def dataset(photo_directory, output_directory, monkeypatch):
    monkeypatch.setattr(writer, "MAX_SHARD_PIXEL_BYTES", 7 * IMAGE_SIZE * IMAGE_SIZE * 3)
    return prepare(photo_directory, output_directory)


def start_python(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], cwd=REPOSITORY_ROOT, **pipes, **options)


def edit_manifest(output_directory, modify):
    manifest = json.loads((output_directory / "manifest.json").read_text())
    modify(manifest)
    (output_directory / "manifest.json").write_text(json.dumps(manifest))


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=30)
@given(st.lists(st.integers(0, 19)))
def test_take_returns_rows_in_requested_order(dataset, rows):
    train = dataset.split("train")
    images = train.take(np.array(rows, np.int64))
    assert images.shape == (len(rows), IMAGE_SIZE, IMAGE_SIZE, 3)
    assert images.flags.writeable
    for image, path, row in zip(
        images, train.get_paths(np.array(rows, np.int64)), rows, strict=True
    ):
        assert path == f"{train.classes[row // 2]}/{row % 2}.png"
        assert np.array_equal(image, make_pixels(train.classes[row // 2], row % 2))


@pytest.mark.parametrize("row", [-1, 20])
def test_out_of_range_rows_raise_index_error(dataset, row):
    with pytest.raises(IndexError, match="from 0 to 19"):
        dataset.split("train").take(np.array([row]))


def test_shards_are_standard_arrow_files_of_bounded_size(dataset):
    tables = [
        pa.ipc.open_file(shard_path).read_all()
        for shard_path in sorted(dataset.path.glob("train-*"))
    ]
    assert [len(table) for table in tables] == [7, 7, 6]
    table = pa.concat_tables(tables)
    table.validate(full=True)
    assert table["label"].to_pylist() == sorted(2 * list(range(10)))
    stored_pixels = table["image"].combine_chunks().to_numpy_ndarray()
    assert np.array_equal(stored_pixels, dataset.split("train").take(np.arange(20)))


def test_reader_is_zero_copy(dataset):
    """A write to the file is visible through a memory map that was created before it."""
    train = dataset.split("train")
    original_pixels = train.take(np.array([0]))
    shard_path = next(dataset.path.glob("train-00000-*"))
    with shard_path.open("r+b") as shard_file:
        shard_file.seek(shard_path.read_bytes().index(original_pixels.tobytes()))
        shard_file.write(bytes([original_pixels.flat[0] ^ 255]))
    assert train.take(np.array([0])).flat[0] == original_pixels.flat[0] ^ 255
    assert not train.views[0].flags.writeable


def test_pickled_split_excludes_pixels_and_other_splits(dataset):
    train = dataset.split("train")
    expected = train.take(np.arange(20))
    pickled = pickle.dumps(train)
    assert expected[0].tobytes() not in pickled
    for name in (*dataset.split("test").classes, dataset.manifest.splits["test"].shards[0].file):
        assert name.encode() not in pickled
    for shard_path in [*dataset.path.glob("test-*"), dataset.path / "manifest.json"]:
        shard_path.unlink()
    assert np.array_equal(pickle.loads(pickled).take(np.arange(20)), expected)


def test_splits_that_share_a_class_are_rejected(dataset, output_directory):
    shared_class = dataset.split("train").classes[0]

    def add_shared_class(manifest):
        classes = manifest["splits"]["test"]["classes"]
        classes[shared_class] = classes.popitem()[1]

    edit_manifest(output_directory, add_shared_class)
    with pytest.raises(DataError, match=f"share classes: {shared_class}"):
        load(output_directory)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "format version 99"),
        (lambda manifest: manifest.update(size=4), "modified"),
        (lambda manifest: manifest.pop("splits"), "corrupt"),
        (lambda manifest: manifest["splits"]["val"]["shards"].pop(), "corrupt"),
        (
            lambda manifest: manifest["splits"]["val"]["shards"][0].update(file="../x"),
            "corrupt",
        ),
    ],
)
def test_invalid_manifest_is_rejected(dataset, output_directory, modify, message):
    edit_manifest(output_directory, modify)
    with pytest.raises(DataError, match=message):
        load(output_directory)


@pytest.mark.parametrize("corruption", ["truncated", "modified", "missing"])
def test_corrupt_shard_is_rejected_and_rebuilt(
    dataset, photo_directory, output_directory, corruption
):
    shard_path = next(output_directory.glob("val-*"))
    data, stat = shard_path.read_bytes(), shard_path.stat()
    shard_path.write_bytes(
        data[:-1] if corruption == "truncated" else data[:900] + b"XXXX" + data[904:]
    )
    os.utime(shard_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    if corruption == "missing":
        shard_path.unlink()
    with pytest.raises(DataError, match=f"{shard_path.name} .*{corruption}"):
        load(output_directory)
    assert prepare(photo_directory, output_directory).fingerprint == dataset.fingerprint


def test_rebuild_does_not_affect_mapped_split(dataset, photo_directory, output_directory):
    mapped, unmapped = dataset.split("train"), dataset.split("train")
    original_pixels = mapped.take(np.arange(20))
    rewritten = prepare(photo_directory, output_directory, size=4)
    assert np.array_equal(mapped.take(np.arange(20)), original_pixels)
    with pytest.raises(DataError, match="replaced after it was opened"):
        unmapped.take(np.arange(20))
    assert len(list(output_directory.glob("*.arrow"))) == len(rewritten.manifest.shards)


def test_unchanged_source_is_prepared_once(photo_directory, info_log):
    original = load(photo_directory)
    write_file(photo_directory / ".DS_Store", "metadata")
    assert load(photo_directory).path == original.path
    assert info_log.text.count("Preparing") == 1
    write_file(photo_directory / "class00/0.png", make_pixels("replacement"))
    assert load(photo_directory).fingerprint != original.fingerprint


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_output_directory_with_other_files_is_rejected_and_unchanged(
    photo_directory, output_directory, name
):
    write_file(output_directory / name, "{}")
    with pytest.raises(DataError, match=f"contains other files .{name}"):
        prepare(photo_directory, output_directory)
    assert [(path.name, path.read_text()) for path in output_directory.iterdir()] == [(name, "{}")]


def test_rebuild_keeps_unrelated_files(dataset, photo_directory, output_directory):
    write_file(output_directory / "user.arrow", "keep")
    assert prepare(photo_directory, output_directory, size=4).size == 4
    assert (output_directory / "user.arrow").read_text() == "keep"


@pytest.mark.integration
def test_write_error_keeps_previous_shards(dataset, photo_directory, output_directory):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    arguments = ["-m", "data_prep", photo_directory, "--out", output_directory, "--size", "64"]
    process = start_python(*arguments, preexec_fn=limit_file_size)
    assert "Cannot write" in process.communicate()[1]
    assert process.returncode == 2
    assert load(output_directory).fingerprint == dataset.fingerprint


@pytest.mark.integration
@pytest.mark.parametrize("has_previous_shards", [True, False])
def test_killed_process_leaves_no_partial_dataset(
    photo_directory, output_directory, has_previous_shards
):
    """Also checks that the workers exit: an orphan would block `communicate` and the lock."""
    write_class_directories(photo_directory, CLASS_NAMES, range(4))
    previous = prepare(photo_directory, output_directory if has_previous_shards else None)
    process = start_python(
        "-m", "data_prep", photo_directory, "--out", output_directory, "--size", "1024"
    )
    while process.poll() is None and not list(output_directory.glob(".*/train-*")):
        time.sleep(0.001)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    if has_previous_shards:
        assert load(output_directory).fingerprint == previous.fingerprint
    else:
        with pytest.raises(DataError, match="is empty"):
            load(output_directory)
    assert prepare(photo_directory, output_directory, size=4).size == 4


@pytest.mark.integration
def test_concurrent_processes_build_once(photo_directory, output_directory):
    output_directory.mkdir()
    # Holding the lock makes both processes find the directory stale before either builds it.
    with FileLock(output_directory / LOCK_FILENAME):
        processes = [
            start_python("-m", "data_prep", photo_directory, "--out", output_directory)
            for _ in range(2)
        ]
        for process in processes:
            assert "Waiting for another process" in process.stderr.readline()
    stdouts, stderrs = zip(*(process.communicate() for process in processes), strict=True)
    assert all(load(output_directory).fingerprint[:12] in stdout for stdout in stdouts)
    assert "".join(stderrs).count("Preparing") == 1


def test_manifest_uses_stored_key_names(dataset, output_directory):
    content = (output_directory / "manifest.json").read_bytes()
    manifest = json.loads(content)
    assert list(manifest) == [
        *("format_version", "fingerprint", "name", "size", "channels", "kind", "usual_size"),
        *("usual_task", "closed_set", "preprocessing", "source_signature", "splits", "notes"),
        *("skipped", "duplicates"),
    ]
    train = manifest["splits"]["train"]
    assert list(train) == ["classes", "pixels_sha256", "shards"]
    assert list(train["shards"][0]) == ["file", "rows", "bytes", "crc32"]
    assert dataset.manifest.to_json() == content


def test_load_logs_warning_only_if_files_were_skipped(photo_directory, info_log):
    load(photo_directory)
    assert {record.levelname for record in info_log.records} == {"INFO"}
    write_file(photo_directory / "unlabeled.png", make_pixels("unlabeled"))
    load(photo_directory)
    assert info_log.records[-1].levelname == "WARNING"
    assert "unlabeled.png" in info_log.messages[-1]


@pytest.mark.integration
def test_reading_imports_only_numpy_and_pyarrow(dataset):
    script = (
        "import sys, numpy, data_prep; rows = numpy.arange(3);"
        "split = data_prep.load(sys.argv[1]).split('val'); split.take(rows); split.get_paths(rows);"
        "print(*sys.modules)"
    )
    imported_modules = set(start_python("-c", script, dataset.path).communicate()[0].split())
    assert "data_prep.shards.reader" in imported_modules
    forbidden_modules = {"PIL", "matplotlib", "pandas", "filelock", "scipy", "rich", "torch"}
    assert not imported_modules & forbidden_modules


def test_resized_dataset_is_cached_and_records_all_sizes(dataset, photo_directory, info_log):
    resized = dataset.resized(5)
    assert dataset.resized(IMAGE_SIZE) is dataset
    assert dataset.resized(5).path == resized.path
    assert info_log.text.count("Resizing") == 1
    assert resized.preprocessing["sizes"] == [IMAGE_SIZE, 5]
    pixels = read_image(
        photo_directory / "class03/1.png", json.loads(json.dumps(resized.preprocessing))
    )
    assert np.array_equal(read_images_by_class(resized)["class03"][1], pixels)
    with pytest.raises(DataError, match="stored at 8 px"):
        dataset.resized(9)


def test_remote_upload_and_download(photo_directory, tmp_path, monkeypatch):
    filesystem = fsspec.filesystem("memory")
    uri = f"fsspec+memory://{tmp_path.name}/shards"
    prepare(photo_directory, uri, size=4)
    uploaded = prepare(photo_directory, uri)
    shards = filesystem.glob(f"{tmp_path.name}/shards/*.arrow")
    assert len(shards) == 3
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "second_cache"))
    assert load(uri).fingerprint == uploaded.fingerprint
    assert load(uri).path.is_relative_to(tmp_path / "second_cache")

    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "third_cache"))
    filesystem.pipe(shards[0], b"truncated")
    with pytest.raises(DataError, match="truncated or modified"):
        load(uri)
    with pytest.raises(DataError, match="contains other files"):
        prepare(photo_directory, uri.removesuffix("/shards"))
    with pytest.raises(DataError, match="contains no shards"):
        load(f"{uri}-missing")


def test_file_uri_is_local_directory(photo_directory, output_directory):
    prepare(photo_directory, output_directory.as_uri())
    assert load(output_directory.as_uri()).path == output_directory


def test_invalid_uri_error_redacts_credentials():
    with pytest.raises(DataError, match="unknown://bucket") as error_info:
        load("unknown://user:secret@bucket/shards")
    assert "secret" not in str(error_info.value)
