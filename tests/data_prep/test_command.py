import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from data_prep import load
from data_prep.__main__ import main
from data_prep.contact_sheet import CAPTION_HEIGHT, TILE_SIZE
from tests.data_prep.helpers import (
    CLASS_NAMES,
    REPOSITORY_ROOT,
    make_pixels,
    write_class_directories,
    write_file,
)


@pytest.mark.integration
def test_command_prints_summary_and_writes_contact_sheet(photo_directory, output_directory, capsys):
    write_class_directories(photo_directory, CLASS_NAMES[1:], range(20))
    shutil.move(photo_directory / "class00", photo_directory / "[bold]small")
    assert main([str(photo_directory), "--out", str(output_directory)]) == 0
    stdout = capsys.readouterr().out
    assert "too small for 5 shots and 15 queries: [bold]small (2)." in stdout
    dataset = load(output_directory)
    for name in ("train", "val", "test"):
        split = dataset.split(name)
        assert f"{name} {len(split.classes)} {len(split)}" in " ".join(stdout.split())
    assert str(output_directory / "contact_sheet.png") in stdout
    with Image.open(output_directory / "contact_sheet.png") as sheet:
        tile = sheet.crop((0, CAPTION_HEIGHT, TILE_SIZE - 2, CAPTION_HEIGHT + TILE_SIZE - 2))
    first_image = Image.fromarray(dataset.split("train").take(np.array([0]))[0])
    assert np.array_equal(tile, first_image.resize(tile.size))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["glyph"], "Did you mean glyphs?"),
        (["source", "--dataset", "mini_imagenet"], "Did you mean miniimagenet?"),
        (["source", "--size", "0"], "from 1 to 1024"),
        (["source", "--splits", "missing"], "no files for the train split"),
        (["source/class00"], "no labeled classes in class00"),
        (["source/class00/0.png"], "no labeled classes"),
        (["empty"], "is empty"),
        (["source", "--out", "file.png"], "Cannot write"),
    ],
)
def test_invalid_input_exits_2_with_one_line(
    photo_directory, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(photo_directory.parent)
    (photo_directory.parent / "empty").mkdir()
    write_file(photo_directory.parent / "file.png", make_pixels("file"))
    assert main(["--out", "out", *arguments]) == 2
    captured = capsys.readouterr()
    assert not captured.out
    assert message in captured.err
    assert len(captured.err.splitlines()) == 1


@pytest.mark.integration
def test_help_does_not_import_numpy_or_pyarrow():
    command = [sys.executable, "-X", "importtime", "-m", "data_prep", "--help"]
    result = subprocess.run(
        command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True
    )
    imported_modules = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "argparse" in imported_modules
    assert not imported_modules & {"numpy", "pyarrow", "PIL"}
