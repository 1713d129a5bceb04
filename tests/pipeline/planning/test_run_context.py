"""Opening a run directory: its lock, and the reuse or rejection of its plan."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.core.errors import UserError
from pipeline.distributed.executor import LocalExecutor
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.resources import allocate_local_resources
from pipeline.planning.run_context import find_default_directory, find_plan_differences, open_run
from pipeline.tuning.study import Study
from pipeline.tuning.study_storage import StudyStorage

pytestmark = pytest.mark.integration


def open_local_run(request):
    inputs = resolve_inputs(replace(request, device="cpu"))
    return open_run(inputs, LocalExecutor(allocate_local_resources(inputs)))


def plan_run(request, **changed_fields):
    """Open and close the run, and return its context."""
    with open_local_run(replace(request, **changed_fields)) as run:
        return run


def test_a_second_run_cannot_open_a_locked_directory(run_request):
    with open_local_run(run_request), pytest.raises(UserError, match="another run is using"):
        plan_run(run_request)


def test_a_different_dataset_or_space_is_rejected_and_leaves_the_plan_unchanged(run_request):
    plan_file = plan_run(run_request).directory.plan_file
    original_content = plan_file.read_bytes()
    with pytest.raises(UserError, match=r"the data was blobs \(\w+\), now glyphs"):
        plan_run(run_request, data="glyphs")
    with pytest.raises(UserError, match=r"model\.head was lmpnet, now protonet"):
        plan_run(run_request, space="protonet")
    assert plan_file.read_bytes() == original_content


def test_the_suggested_arguments_resume_a_run_whose_space_file_changed(run_request, tmp_path):
    space_file = tmp_path / "custom.yaml"
    space_file.write_text("search: {model.diversity: {log: [0.00001, 1]}}")
    original_plan = plan_run(run_request, space=str(space_file)).plan

    space_file.write_text("search: {model.diversity: {log: [0.1, 1]}}")
    with pytest.raises(UserError, match="diversity was") as error:
        plan_run(run_request, space=str(space_file))
    _, space, _, directory = shlex.split(str(error.value).partition("resume with")[2])
    resumed_run = plan_run(run_request, space=space, output_directory=Path(directory))
    assert resumed_run.plan == original_plan


def test_a_new_time_limit_replaces_the_plan_only_before_any_training(run_request):
    def plan_search(time_limit):
        run = plan_run(run_request, time_limit=time_limit)
        # Opening the study fails if one from a replaced plan was only partly deleted.
        Study(StudyStorage(run.directory, run.plan.id), run.plan.space)
        return run

    first_plan = plan_search(600).plan
    assert plan_search(600).plan == plan_search(None).plan == first_plan
    second_run = plan_search(900)
    assert second_run.plan.id != first_plan.id
    second_run.directory.checkpoint_directory.mkdir()
    assert plan_search(1200).plan == second_run.plan


def test_the_default_directory_depends_on_override_values_but_not_their_spelling(run_request):
    def find_directory(*overrides):
        return find_default_directory(resolve_inputs(replace(run_request, overrides=overrides)))

    assert find_directory() == Path("runs/lmpnet-blobs")
    directory = find_directory("train.lr=0.001", "seed=1")
    assert find_directory("seed=1", "train.lr=1e-3") == directory
    assert find_directory("train.lr=0.002", "seed=1") != directory


def test_a_first_release_run_resumes_with_the_choices_that_its_shipped_space_had(run_request):
    with open_local_run(run_request) as run:
        inputs = run.inputs
        narrowed_space = run.plan.requested_space.without_choice("model.backbone", "resnet8")
    plan = replace(run.plan, requested_space=narrowed_space)
    assert "model.backbone was" in find_plan_differences(plan, inputs)[0]
    plan = replace(plan, is_from_first_release=True)
    assert find_plan_differences(plan, inputs) == []
    overrides = [*run_request.overrides, "model.backbone=conv4"]
    fixed_inputs = resolve_inputs(replace(inputs.request, overrides=overrides))
    assert "model.backbone was" in find_plan_differences(plan, fixed_inputs)[0]
