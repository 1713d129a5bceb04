"""Invalid input exits with status 2 and one message, before anything is trained or written."""

import shutil

import pytest

from tests.support import run_module

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("arguments", "expected_fragments"),
    [
        (["--space", "lmpnett"], ["lmpnett", "Did you mean 'lmpnet'"]),
        (["--space", "missing.yaml"], ["missing.yaml does not exist"]),
        (["--set", "model.prototype=5"], ["Did you mean 'model.prototypes'"]),
        (["--set", "model.backbone=resnet121"], ["resnet121", "Did you mean 'resnet12'"]),
        (["--set", "train.lr=fast"], ["train.lr must be a number"]),
        (["--set", "train.lr"], ["KEY=VALUE"]),
        (["--time", "30"], ["such as 90s, 30m"]),
        (["--trials", "0"], ["--trials: '0' is not an integer from 1"]),
        (["--data", "glyps"], ["glyphs"]),
        (["--set", "eval.query=30"], ["val_kind_0 (24)", "--set eval.query=19"]),
        (["--set", "eval.way=8"], ["val split has 7 classes", "--set eval.way=7"]),
        (["--set", "train.size=32"], ["never enlarged", "train.size=16"]),
        # planning/test_resources.py has the other hardware errors, without the import time.
        (["--device", "cuda"], ["no CUDA GPU", "remove --device cuda"]),
        (["--time", "40s", "--set", "train.episodes=1000000"], ["too short", "Increase --time"]),
    ],
)
def test_search_rejects_invalid_arguments(arguments, expected_fragments, blobs, tmp_path):
    valid_arguments = ["--space", "lmpnet", "--data", blobs.path]
    process = run_module("pipeline.search", *valid_arguments, *arguments, cwd=tmp_path, status=2)
    assert all(fragment in process.stderr for fragment in expected_fragments), process.stderr
    assert process.stdout == ""
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.name != ".lock"] == []


def test_a_class_with_too_few_images_is_named(blobs_source, tmp_path):
    source = shutil.copytree(blobs_source, tmp_path / "photos")
    for path in sorted((source / "test/test_kind_3").iterdir())[8:]:
        path.unlink()
    arguments = ["--space", "lmpnet", "--data", source]
    stderr = run_module("pipeline.search", *arguments, cwd=tmp_path, status=2).stderr
    assert "test_kind_3 (8)" in stderr and "eval.query=3" in stderr


def test_an_existing_file_in_the_output_directory_is_not_overwritten(blobs, tmp_path):
    (tmp_path / "result.json").write_text("user content")
    arguments = ["--space", "lmpnet", "--data", blobs.path, "--out", "."]
    stderr = run_module("pipeline.train", *arguments, cwd=tmp_path, status=2).stderr
    assert "result.json would be overwritten" in stderr
    assert (tmp_path / "result.json").read_text() == "user content"
