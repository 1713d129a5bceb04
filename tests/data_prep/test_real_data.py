"""Tests on real copies of the benchmarks, which are not part of the repository."""

import tarfile

import pytest

from data_prep import prepare
from data_prep.catalog.benchmarks import BENCHMARKS
from tests.data_prep.helpers import REPOSITORY_ROOT, SPLIT_NAMES, count_classes, get_published_keys

DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data"
pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason=f"no real datasets in {DATA_DIRECTORY}"),
]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_catalog_matches_published_class_lists(name):
    for split in SPLIT_NAMES:
        labels = (DATA_DIRECTORY / "splits" / name / f"{split}.txt").read_text().splitlines()
        assert set(map(BENCHMARKS[name].get_class_key, labels)) == set(
            get_published_keys(name, split)
        )


def test_cub200_2010_from_archive(output_directory):
    dataset = prepare(DATA_DIRECTORY / "cub200_2010.tar.gz", output_directory)
    assert dataset.name == "cub200_2010"
    assert [len(dataset.split(name)) for name in SPLIT_NAMES] == [3928, 641, 1464]


def test_stanford_dogs_and_cars_samples(source_directory, output_directory):
    with tarfile.open(DATA_DIRECTORY / "layout-samples.tar.gz") as archive:
        archive.extractall(source_directory, filter="data")
    dogs = prepare(source_directory / "stanford_dogs", output_directory)
    assert (dogs.name, count_classes(dogs)) == ("stanford_dogs-incomplete", (70, 20, 30))
    cars = prepare(source_directory / "stanford_cars", output_directory)
    assert cars.name == "stanford_cars-incomplete"
    assert sum(len(cars.split(name)) for name in SPLIT_NAMES) == 100
