import shutil

import pytest

from pipeline.schemas.trial import TrialState
from pipeline.tracking.store import open_experiment
from tests.pipeline.reporting.searches import (
    MARKUP,
    SPACE_YAML,
    TrialSpec,
    create_inputs,
    run_search_in_process,
)
from tests.pipeline.tracking.helpers import use_store
from tests.support import write_image_collection


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """An mlflow.db to copy, because MLflow's migrations take seconds."""
    directory = tmp_path_factory.mktemp("empty-store")
    with use_store(directory):
        client, experiment_id = open_experiment("unused")
        client.delete_experiment(experiment_id)
    return directory / "mlflow.db"


@pytest.fixture
def project(tmp_path, empty_database):
    """The working directory, with an empty default store."""
    (directory := tmp_path / "project").mkdir()
    shutil.copy(empty_database, directory)
    with use_store(directory):
        yield directory


@pytest.fixture(scope="session")
def search(blobs_source, tmp_path_factory):
    """A search with complete, stopped and failed trials, and markup in its dataset's name."""
    directory = tmp_path_factory.mktemp("search")
    source = shutil.copytree(blobs_source, directory / "<i>my *blobs*")
    specs = [
        TrialSpec({}),
        TrialSpec({"train.lr": 0.01, "model.layers": 2}),
        TrialSpec({"train.lr": 0.003, "model.layers": 2}),
        TrialSpec({"train.lr": 1e-6, "model.prototypes": 8}, TrialState.STOPPED),
        TrialSpec({"train.lr": 0.005}, TrialState.FAILED, MARKUP),
    ]
    inputs = create_inputs(directory, source, SPACE_YAML, {"eval.test_episodes": 600})
    return run_search_in_process(inputs, specs)


@pytest.fixture(scope="session")
def closed_set_search(tmp_path_factory):
    """A search on imbalanced classes that are hard enough for the report to show errors."""
    directory = tmp_path_factory.mktemp("closed-set-search")
    photos = write_image_collection(directory / "photos", [16, 8, 8], contrast=3)
    inputs = create_inputs(directory, photos, SPACE_YAML, {"train.episodes": 2})
    return run_search_in_process(inputs, [TrialSpec({}), TrialSpec({"train.lr": 0.01})])
