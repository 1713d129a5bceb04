"""What a comparison validates and plans before it trains anything."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.cluster.config_file import read_cluster_file
from pipeline.cluster.job_spec import JobSpec
from pipeline.cluster.submit_comparison import prepare_comparison_job
from pipeline.compare import create_argument_parser
from pipeline.core.errors import UserError
from pipeline.planning.comparison_inputs import resolve_comparison_inputs
from pipeline.planning.comparison_plan import open_comparison_plan
from pipeline.schemas.comparison import ComparisonRequest
from tests.support import ROOT, write_image_collection


@pytest.fixture
def comparison_request(blobs, tmp_path):
    return ComparisonRequest(
        spaces=["protonet", "frn"], shots=[1, 5], data=str(blobs.path), output_directory=tmp_path
    )


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"spaces": ["frn", str(ROOT / "search_spaces/frn.yaml")]}, "share the directory frn"),
        ({"shots": [1, 1]}, "lists a value twice"),
        ({"overrides": ["eval.shot=2"]}, "--shots and --set eval.shot"),
        ({"shots": [1, 30]}, "protonet: an episode needs 45 images"),
    ],
)
def test_invalid_request_is_rejected(comparison_request, changes, expected_message):
    with pytest.raises(UserError, match=expected_message):
        resolve_comparison_inputs(replace(comparison_request, **changes))


def test_spaces_with_different_test_episodes_are_rejected(comparison_request, tmp_path):
    (path := tmp_path / "mine.yaml").write_text("reference: {eval.query: 3}")
    comparison_request = replace(comparison_request, spaces=["frn", str(path)])
    with pytest.raises(UserError, match=r"different episodes.*--set eval.query=15"):
        resolve_comparison_inputs(comparison_request)
    inputs = resolve_comparison_inputs(replace(comparison_request, overrides=["eval.query=15"]))
    assert [cell.label for cell in inputs.cells][1:3] == ["frn, 5-shot", "mine, 1-shot"]


@pytest.mark.integration
def test_unsuitable_datasets_are_rejected(comparison_request, tmp_path):
    collection = str(write_image_collection(tmp_path / "photos", [6, 6, 6]))
    with pytest.raises(UserError, match="needs held-out test classes"):
        resolve_comparison_inputs(replace(comparison_request, data=collection, shots=[1]))
    with pytest.raises(UserError, match="--test-data photos: the train split has 3 classes"):
        resolve_comparison_inputs(replace(comparison_request, test_data=[collection]))
    with pytest.raises(UserError, match="two datasets named blobs"):
        resolve_comparison_inputs(replace(comparison_request, test_data=[comparison_request.data]))


def test_time_is_divided_equally_and_is_fixed_once_a_search_has_trained(comparison_request):
    def open_plan(worker_count=1, **changes):
        inputs = resolve_comparison_inputs(replace(comparison_request, **changes))
        return open_comparison_plan(inputs, worker_count)

    assert open_plan(worker_count=3, time_limit=7200).search_seconds == 1000
    plan = open_plan(time_limit=1400)
    assert plan.search_seconds == 102
    (search_directory := comparison_request.output_directory / "frn/1-shot/search").mkdir(
        parents=True
    )
    (search_directory / "plan.json").touch()
    (search_directory / "checkpoints").mkdir()
    assert open_plan() == open_plan(time_limit=1400, spaces=["gnn"], seed_count=5) == plan
    with pytest.raises(UserError, match="--time was 23m20s, now 1h00m; --trials was not set"):
        open_plan(time_limit=3600, trials=2)


def test_existing_table_is_not_overwritten(comparison_request):
    (comparison_request.output_directory / "table.tex").write_text("results")
    with pytest.raises(UserError, match="is not from a comparison"):
        open_comparison_plan(resolve_comparison_inputs(comparison_request), 1)


def test_cluster_job_has_the_same_request_with_the_heads_paths(comparison_request, hues, tmp_path):
    text = (ROOT / "cluster-local.yaml").read_text().replace("FILL_IN_", "")
    (cluster_path := tmp_path / "cluster.yaml").write_text(text)
    space_path = shutil.copy(ROOT / "search_spaces/frn.yaml", tmp_path / "mine.yaml")
    comparison_request = replace(
        comparison_request,
        **{"spaces": ["gnn", str(space_path)], "test_data": [str(hues.path)], "trials": 4},
        **{"time_limit": 7200, "overrides": ["seed=1"], "seed_count": 2, "gpus_per_trial": 0.5},
        output_directory=Path("runs/paper"),
    )
    spec, uploads = prepare_comparison_job(read_cluster_file(cluster_path), comparison_request)
    assert JobSpec.from_json(spec.to_json()).command == "compare"
    options = vars(create_argument_parser().parse_args(spec.arguments))
    fields = {name: options[name] for name in vars(comparison_request)}
    space, data, test_data = (str(upload.remote_directory) for upload in uploads)
    assert ComparisonRequest(**fields) == replace(
        comparison_request, spaces=["gnn", f"{space}/mine.yaml"], data=data, test_data=[test_data]
    )
