import shutil

import pytest

import data_prep
from pipeline.schemas.trial import TrialState
from tests.pipeline.reporting.searches import (
    MARKUP,
    SPACE_YAML,
    TrialSpec,
    create_inputs,
    run_search_in_process,
)


@pytest.fixture(scope="session")
def small_search(blobs_source, tmp_path_factory):
    """A search with complete, stopped and failed trials, and markup in its data and class names."""
    directory = tmp_path_factory.mktemp("reporting")
    source = shutil.copytree(blobs_source, directory / "<i>my *blobs*")
    for index, class_directory in enumerate(sorted((source / "test").iterdir())):
        class_directory.rename(class_directory.with_name(f'<b onclick="x()">kind {index} & co'))
    dataset = data_prep.prepare(source, directory / "<u>shards", size=16)
    specs = [
        TrialSpec({}),
        TrialSpec({"train.lr": 0.01, "model.layers": 2}),
        TrialSpec({"train.lr": 0.003, "model.layers": 2, "model.layer_weights": [0.25, 0.75]}),
        TrialSpec({"train.lr": 1e-6, "model.prototypes": 8}, TrialState.STOPPED),
        TrialSpec({"train.lr": 0.005}, TrialState.FAILED, MARKUP),
    ]
    inputs = create_inputs(directory, dataset.path, SPACE_YAML, {"eval.test_episodes": 600})
    return run_search_in_process(inputs, specs)
