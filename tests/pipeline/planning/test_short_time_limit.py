"""A search that only fits heads to a closed set needs no Ray, and gives a model if it is late."""

import json
import time

import pytest

from pipeline import load_model
from pipeline.planning.inputs import resolve_inputs
from pipeline.schemas.request import RunRequest
from pipeline.workflows.search import run_search_workflow
from tests.support import write_image_collection
from tests.timm_networks import save_network

pytestmark = pytest.mark.integration

TIME_LIMIT = 60


def test_late_search_tries_each_kind_of_feature_that_it_computed(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("pipeline.distributed.ray_executor.start_local_ray")
    photos = write_image_collection(tmp_path / "photos", [4, 4])
    name, _ = save_network(tmp_path / "network", "test_vit", depth=4)
    reference = {"model.backbone": name, "model.frozen": True, "model.head": "lda"}
    search = {"model.input_size": {"choice": [32, 48]}, "model.shrinkage": {"log": [0.1, 10]}}
    space = {"reference": reference | {"model.input_size": 32}, "search": search}
    (tmp_path / "space.yaml").write_text(json.dumps(space))
    # Features that take no time are admitted, however late it is.
    monkeypatch.setattr(
        "pipeline.planning.backbone_selection.measure_seconds_per_image", lambda _: 0
    )
    request = RunRequest(
        command="search",
        start_time=time.time() - TIME_LIMIT,
        time_limit=TIME_LIMIT,
        space="space.yaml",
        data=str(photos),
        output_directory=tmp_path / "run",
        device="cpu",
    )
    trials = run_search_workflow(resolve_inputs(request)).result["trials"]
    assert [trial["config"]["model.input_size"] for trial in trials] == [32, 48]
    assert {trial["state"] for trial in trials} == {"complete"}
    assert "--time 1m00s is too short here" in caplog.text
    assert len(load_model(tmp_path / "run/best").predict(photos)) == 8
