"""Stored runs and models under a release that has more, or fewer, configuration keys."""

import json
import shutil
import time
from pathlib import Path

import pytest

from pipeline.core.errors import UserError
from pipeline.core.source_files import copy_source_files, list_project_files
from pipeline.distributed.executor import LocalExecutor
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.resources import allocate_local_resources
from pipeline.planning.run_context import find_default_directory, open_run
from pipeline.schemas.model_metadata import ModelMetadata, read_model_metadata, write_model_metadata
from pipeline.schemas.plan import Plan
from pipeline.schemas.request import RunRequest
from pipeline.training.job import get_pretrained_path
from tests.support import QUICK_OVERRIDES, format_overrides, format_set_options, run_module

pytestmark = pytest.mark.integration

# The only edit that adding a key needs. It is inserted before an existing field.
EXISTING_FIELD = "    classifier: str = declare_key("
ADDED_FIELD = '    added_key: int = declare_key(7, "a new key", affects_pretraining=True)\n'


@pytest.fixture(scope="module")
def stored_run(blobs, tmp_path_factory):
    """A run directory with the plan.json and the model.json that this release writes."""
    request = RunRequest(
        command="train",
        start_time=time.time(),
        space="lmpnet",
        data=str(blobs.path),
        output_directory=tmp_path_factory.mktemp("runs") / "stored",
        overrides=format_overrides(QUICK_OVERRIDES),
        device="cpu",
    )
    inputs = resolve_inputs(request)
    with open_run(inputs, LocalExecutor(allocate_local_resources(inputs))) as run:
        plan = run.plan
        metadata = ModelMetadata(plan.reference_config, 3, blobs.preprocessing, plan.dataset, [])
        write_model_metadata(run.directory.best_model_directory, metadata)
    return run


@pytest.fixture(scope="module")
def with_added_key(stored_run, blobs, tmp_path_factory):
    """The output of probe_added_key.py, run on a copy of the source that declares one more key."""
    source_directory = tmp_path_factory.mktemp("source")
    copy_source_files(list_project_files(), source_directory)
    shutil.copy(Path(__file__).with_name("probe_added_key.py"), source_directory)
    options_file = source_directory / "pipeline/schemas/options.py"
    source = options_file.read_text()
    assert source.count(EXISTING_FIELD) == 1
    options_file.write_text(source.replace(EXISTING_FIELD, ADDED_FIELD + EXISTING_FIELD))

    process = run_module(
        "probe_added_key",
        *("--space", "lmpnet", "--data", blobs.path, *format_set_options(QUICK_OVERRIDES)),
        cwd=stored_run.directory.path.parent,
        env={"PYTHONPATH": str(source_directory)},
    )
    return json.loads(process.stdout)


def test_a_new_key_does_not_rename_the_default_run_directory(
    stored_run, with_added_key, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert with_added_key["default_directory"] == str(find_default_directory(stored_run.inputs))


def test_a_new_key_renames_the_pretrained_file_only_at_other_values(stored_run, with_added_key):
    original_name = get_pretrained_path(Path(), stored_run.plan.reference_config).name
    assert with_added_key["pretrained_name"] == original_name
    assert with_added_key["changed_pretrained_name"] != original_name


def test_stored_plans_and_models_take_the_default_of_a_new_key(stored_run, with_added_key):
    expected = stored_run.plan.reference_config.to_values() | {"pretrain.added_key": 7}
    assert with_added_key["plan_values"] == expected
    assert with_added_key["model_values"] == expected


def test_a_new_key_does_not_prevent_resuming(with_added_key):
    assert with_added_key["plan_differences"] == []


def test_a_model_with_an_unknown_key_is_rejected(stored_run, tmp_path):
    stored = json.loads((stored_run.directory.best_model_directory / "model.json").read_text())
    stored["config"]["model.future_key"] = 1
    (tmp_path / "model.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"unknown key model\.future_key.*upgrade"):
        read_model_metadata(tmp_path)


def test_a_plan_with_an_unknown_key_is_rejected(stored_run, tmp_path):
    stored = json.loads(stored_run.directory.plan_file.read_text())
    for section in ("asked", "space"):
        stored[section]["reference"]["train.future_key"] = 1
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"unknown key train\.future_key.*upgrade"):
        _ = Plan.read(tmp_path / "plan.json").reference_config
