"""Configuration keys that plug-ins declare."""

import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import optuna
import pytest
import torch

from pipeline.core.errors import UserError
from pipeline.models.factory import create_model
from pipeline.models.serialization import load_network
from pipeline.planning.inputs import open_space, resolve_inputs
from pipeline.planning.profiler import get_worst_case_config
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.request import RunRequest
from pipeline.training.job import get_pretrained_path, list_pretraining_keys
from pipeline.workflows.train import run_training_workflow
from search_spaces import SpaceError, load_space
from tests.pipeline.mlflow_store import read_runs
from tests.support import CPU, QUICK_OVERRIDES, ROOT, format_overrides

OTHER_PLUGINS_SOURCE = """
from fsl_models.backbones.base import Backbone

class OtherRidgeHead(RidgeHead):
    hyperparameters = {"ridge": Hyperparameter(float, 5)}

class Stack(Backbone):
    hyperparameters = {"depth": Hyperparameter(int, 1, minimum=1, increases_cost=True)}

    def __init__(self, *, channels, width, depth):
        widths = [channels] + [width] * depth
        super().__init__([torch.nn.Conv2d(c, width, 3) for c in widths[:-1]], widths[1:])
"""


@pytest.fixture(autouse=True)
def documented_example(tmp_path, monkeypatch):
    """Write ridge.py and ridge.yaml from docs/models.md to the working directory."""
    section = (ROOT / "docs/models.md").read_text().partition("own hyperparameters")[2]
    source, space = re.findall(r"```(?:python|yaml)\n(.*?)```", section, re.S)
    (tmp_path / "ridge.py").write_text(source + OTHER_PLUGINS_SOURCE)
    (tmp_path / "ridge.yaml").write_text(space)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("ridge", None)


def test_searched_value_reaches_the_constructor():
    space = load_space("ridge.yaml", SCHEMA)
    assert space.reference["head.ridge"] == 0.1
    values = space.sample(optuna.trial.FixedTrial({"head.ridge": 2.0}))
    config = Config.from_values(values)
    assert config.to_values() == values
    assert create_model(config, 3, CPU).heads[0].ridge == 2


def test_model_from_before_the_key_existed_gets_the_default():
    config = Config.from_values({"model.head": "ridge:RidgeHead"})
    assert create_model(config, 3, CPU).heads[0].ridge == 0.1


def test_overrides_are_typed_in_any_order_and_follow_the_plugin():
    space = load_space("protonet", SCHEMA, ["head.ridge=3", "model.head=ridge:RidgeHead"])
    assert repr(space.reference["head.ridge"]) == "3.0"
    space = load_space("ridge.yaml", SCHEMA, ["model.head=protonet", "head.ridge=3"])
    assert "head.ridge" not in space.reference and not space.parameters


@pytest.mark.parametrize(
    ("space_name", "override", "message"),
    [
        ("ridge.yaml", "head.ridge=0", "head.ridge must be at least 1e-06"),
        ("ridge.yaml", "head.ridge=large", "head.ridge must be a number"),
        ("ridge.yaml", "head.rigde=1", r"unknown key.*head\.ridge"),
        ("protonet", "head.ridge=1", "unknown key"),
        ("ridge.yaml", "model.head=ridge:OtherRidgeHead", "declare head.ridge differently"),
    ],
)
def test_invalid_override_is_rejected(space_name, override, message):
    with pytest.raises(SpaceError, match=message):
        load_space(space_name, SCHEMA, [override])


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ('["ridge"]', "must be a dictionary"),
        ('{"ridge": 0.1}', "Declare it as in"),
        ('{"a.b": Hyperparameter(int, 1)}', "invalid name"),
        ('{"options": Hyperparameter(int, 1)}', "built-in argument"),
        ('{"ridge": Hyperparameter(list, 1)}', "Use bool, int, float or str"),
        ('{"ridge": Hyperparameter(int, 0.5)}', "invalid default: head.ridge must be an integer"),
        ('{"steps": Hyperparameter(int, 1)}', "Add the keyword argument steps"),
    ],
)
def test_invalid_declaration_is_rejected(declaration, message):
    with Path("ridge.py").open("a") as file:
        file.write(f"\nRidgeHead.hyperparameters = {declaration}\n")
    with pytest.raises(SpaceError, match=message):
        load_space("ridge.yaml", SCHEMA)


def test_backbone_key_separates_pretrained_files_and_is_profiled_at_its_maximum():
    Path("stack.yaml").write_text(
        "reference: {model: {backbone: 'ridge:Stack'}}\ngrid: {backbone: {depth: [1, 3]}}"
    )
    space = load_space("stack.yaml", SCHEMA)
    all_values = space.enumerate_boundary_configs(list_pretraining_keys(space))
    assert len({get_pretrained_path(Path(), Config.from_values(v)) for v in all_values}) == 2
    assert len(create_model(get_worst_case_config(space, "lmpnet"), 3, CPU).backbone.blocks) == 3


@pytest.mark.integration
def test_value_is_stored_in_the_plan_the_model_and_mlflow(blobs, tmp_path):
    overrides = format_overrides(QUICK_OVERRIDES | {"train.episodes": 0, "head.ridge": 0.5})
    request = RunRequest(
        command="train",
        start_time=time.time(),
        space="ridge.yaml",
        data=str(blobs.path),
        output_directory=Path("out"),
        overrides=overrides,
    )
    run_training_workflow(resolve_inputs(request))
    assert load_network(Path("out/best"), torch.device("cpu")).heads[0].ridge == 0.5
    assert open_space("out/plan.json", []).reference["head.ridge"] == 0.5
    (run,) = read_runs(tmp_path)[1]
    assert run.data.params["head.ridge"] == "0.5"
    with pytest.raises(UserError, match=r"head\.ridge was 0\.5, now 0\.1"):
        run_training_workflow(resolve_inputs(replace(request, overrides=overrides[:-1])))
