"""The planner keeps the pretrained backbones that are available and that fit the time."""

import json
import logging
import time

import pytest

from fsl_models.errors import WeightsUnavailableError
from pipeline.core.errors import UserError
from pipeline.distributed.executor import LocalExecutor
from pipeline.planning.backbone_selection import select_backbones
from pipeline.planning.initial_trials import list_initial_params
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.planner import create_plan
from pipeline.planning.resources import allocate_local_resources
from pipeline.schemas.request import RunRequest
from tests.support import write_image_collection
from tests.timm_networks import save_network

pytestmark = pytest.mark.integration

SMALL, LARGE, MISSING = (f"hf-hub:someone/{name}" for name in ("small", "large", "missing"))
IMAGE_COUNT = 10


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """The repositories whose weights were requested from a mock hub. LARGE costs 4 times SMALL."""
    from pipeline.models.timm_weights import load_shared_network

    save_network(tmp_path / "someone/small", "test_vit", depth=4)
    save_network(tmp_path / "someone/large", "test_vit", depth=20, global_pool="map")
    requested = []

    def download_file(repo_id, filename, **options):
        if not (path := tmp_path / repo_id / filename).exists():
            raise FileNotFoundError(f"{repo_id} has no {filename}")
        if filename != "config.json":
            requested.append(f"hf-hub:{repo_id}")
        return str(path)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download_file)
    monkeypatch.setattr(
        "pipeline.planning.backbone_selection.measure_seconds_per_image", lambda _: 1
    )
    monkeypatch.setattr("pipeline.planning.backbone_selection._MIN_SECONDS_AFTER_FEATURES", 0)
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))
    load_shared_network.cache_clear()
    return requested


@pytest.fixture
def create_inputs(tmp_path):
    source = write_image_collection(tmp_path / "photos", [IMAGE_COUNT // 2] * 2)

    def create_request_inputs(backbones, input_sizes=(0,), time_limit=1000, max_milliseconds=0):
        space = {
            "reference": {
                "model.backbone": backbones[0],
                "model.frozen": True,
                "model.head": "lda",
                "eval.max_milliseconds": max_milliseconds,
            },
            "search": {
                "model.backbone": {"choice": backbones},
                "model.input_size": {"choice": input_sizes, "when": {"model.backbone": SMALL}},
            },
        }
        (path := tmp_path / "space.yaml").write_text(json.dumps(space))
        options = {
            "space": str(path),
            "data": str(source),
            "device": "cpu",
            "time_limit": time_limit,
        }
        inputs = resolve_inputs(RunRequest(command="search", start_time=time.time(), **options))
        return inputs, LocalExecutor(allocate_local_resources(inputs))

    return create_request_inputs


def test_backbone_that_does_not_fit_is_not_downloaded(create_inputs, downloads, caplog):
    with caplog.at_level(logging.INFO):
        selection = select_backbones(*create_inputs([SMALL, LARGE], [0, 96]), 3 * IMAGE_COUNT)
    assert selection.space.enumerate_values("model.backbone") == downloads == [SMALL]
    assert selection.space.enumerate_values("model.input_size") == [0, 96]
    assert selection.dropped_choices == {LARGE: pytest.approx(4, abs=1)}
    assert f"once: {SMALL} (1 MB)\n" in caplog.text


def test_backbones_have_priority_over_input_sizes(create_inputs, downloads):
    selection = select_backbones(*create_inputs([SMALL, LARGE], [0, 288]), 11 * IMAGE_COUNT)
    assert downloads == [SMALL, LARGE]
    assert list(selection.dropped_choices) == ["model.input_size=288"]


@pytest.mark.parametrize("missing_file", ["config.json", "model.safetensors"])
def test_unavailable_backbone_is_omitted_and_frees_its_time(
    missing_file, create_inputs, tmp_path, caplog
):
    save_network(tmp_path / "someone/missing", "test_vit", depth=20)
    (tmp_path / "someone/missing" / missing_file).unlink()
    selection = select_backbones(*create_inputs([SMALL, MISSING, LARGE]), 11 * IMAGE_COUNT)
    assert selection.space.enumerate_values("model.backbone") == [SMALL, LARGE]
    assert not selection.dropped_choices
    assert f"Continuing without one backbone: {MISSING} cannot be loaded" in caplog.text


def test_unavailable_reference_is_an_error(create_inputs):
    with pytest.raises(WeightsUnavailableError, match=MISSING):
        select_backbones(*create_inputs([MISSING, SMALL]), 1000)


def test_too_short_time_is_rejected_before_any_download(create_inputs, downloads):
    with pytest.raises(UserError, match=r"computing the features of .* takes about 10s"):
        select_backbones(*create_inputs([SMALL], time_limit=IMAGE_COUNT / 2), IMAGE_COUNT / 2)
    assert not downloads


def test_slow_start_leaves_only_the_reference(create_inputs):
    selection = select_backbones(*create_inputs([SMALL, LARGE], time_limit=2 * IMAGE_COUNT), -1)
    assert selection.space.enumerate_values("model.backbone") == [SMALL]


def test_plan_has_no_episodes_and_its_cached_features_fit_any_time(create_inputs):
    plan = create_plan(*create_inputs([SMALL, LARGE]))
    assert plan.reference_config.train.episodes == 0 and plan.trial_count is not None
    assert not select_backbones(*create_inputs([SMALL, LARGE]), 0.001).dropped_choices


def test_concatenation_costs_only_the_features_of_its_networks(create_inputs):
    backbones = [SMALL, LARGE, f"{SMALL}+{MISSING}", f"{SMALL}+{LARGE}"]
    selection = select_backbones(*create_inputs(backbones), 11 * IMAGE_COUNT)
    assert selection.space.enumerate_values("model.backbone") == [SMALL, LARGE, backbones[-1]]
    assert list(select_backbones(*create_inputs(backbones), 30).dropped_choices) == [LARGE]
    ratios = select_backbones(*create_inputs([SMALL, backbones[-1]]), 30).dropped_choices
    assert ratios == {backbones[-1]: pytest.approx(5, abs=1)}


def test_prediction_time_limit_omits_slower_choices(create_inputs, monkeypatch, caplog):
    def get_seconds(context):
        options = context.job.config.model
        return 0.2 if options.input_size == 288 else {SMALL: 0.02, LARGE: 0.09}[options.backbone]

    monkeypatch.setattr("pipeline.planning.feature_costs.measure_seconds_per_image", get_seconds)
    backbones = [SMALL, LARGE, f"{SMALL}+{LARGE}"]
    space, _ = select_backbones(*create_inputs(backbones, [0, 96, 288], max_milliseconds=100), 1e4)
    assert "110 ms per image exceeds eval.max_milliseconds=100" in caplog.text
    assert list_initial_params(space) == [
        {"model.backbone": SMALL, "model.input_size": "0"},
        {"model.backbone": SMALL, "model.input_size": "96"},
        {"model.backbone": LARGE},
    ]
    with pytest.raises(UserError, match="takes 20 ms per image here"):
        select_backbones(*create_inputs(backbones, max_milliseconds=10), 1e4)
