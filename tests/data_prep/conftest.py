import pytest

from tests.data_prep.helpers import CLASS_NAMES, write_class_directories


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEWSHOT_CACHE", str(directory))
    return directory


@pytest.fixture
def source_directory(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def photo_directory(source_directory):
    """The smallest source that is split by class: 20 classes of 2 images."""
    return write_class_directories(source_directory, CLASS_NAMES)
