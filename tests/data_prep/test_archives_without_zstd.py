"""Archives on a Python that lacks `compression.zstd`, such as 3.12."""

import runpy
import shutil
import sys

import pytest

from data_prep.errors import DataError
from data_prep.sources import archives


@pytest.fixture
def extract_archive(tmp_path, monkeypatch):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/0.png").write_bytes(b"pixels")
    for archive_format in ("gztar", "zstdtar"):
        shutil.make_archive(tmp_path / "images", archive_format, tmp_path / "source")
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    extract_archives = runpy.run_path(archives.__file__)["extract_archives"]
    return lambda name: extract_archives(tmp_path, [name], [], tmp_path / "output")


def test_gzip_archive_is_extracted(extract_archive, tmp_path):
    extract_archive("images.tar.gz")
    assert (tmp_path / "output/0.png").read_bytes() == b"pixels"


def test_zstandard_archive_error_names_the_required_python(extract_archive):
    with pytest.raises(DataError, match=r"images\.tar\.zst .* needs Python 3\.14"):
        extract_archive("images.tar.zst")
