"""Opening a run: lock its directory, and create its plan or read the existing one."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from data_prep.cache import compute_digest
from pipeline.core.errors import UserError
from pipeline.distributed.executor import Executor
from pipeline.planning.gpu_settings import apply_gpu_benchmark
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.photo_settings import PHOTO_KEYS, apply_photo_settings
from pipeline.planning.planner import create_plan, get_time_budget
from pipeline.schemas.config import SCHEMA, Config, get_space_keys
from pipeline.schemas.plan import Plan
from pipeline.schemas.resources import ResourceAllocation
from pipeline.schemas.run_directory import PLAN_FILE, RunDirectory
from pipeline.training.job import TrainingJob
from search_spaces.loading import list_shipped_spaces, parse_overrides

_SUFFIX_LENGTH = 6


@dataclass(frozen=True)
class RunContext:
    """A search or a training whose inputs are valid and whose directory is locked."""

    inputs: ResolvedInputs
    executor: Executor
    directory: RunDirectory
    plan: Plan

    @property
    def allocation(self) -> ResourceAllocation:
        return self.executor.allocation

    def create_job(self, trial_number: int, config: Config) -> TrainingJob:
        """Return the job that trains `config` as trial `trial_number`."""
        return TrainingJob(
            config=config,
            train_split=self.inputs.dataset.split("train"),
            val_split=self.inputs.dataset.split("val"),
            checkpoint_path=self.directory.get_checkpoint_path(trial_number, config.seed),
            pretrained_directory=self.directory.pretrained_directory,
        )


@contextmanager
def open_run(inputs: ResolvedInputs, executor: Executor) -> Iterator[RunContext]:
    """Lock the output directory, and yield the run with its existing or newly created plan.

    Raises:
        UserError: If the directory is locked, or contains a different run.
    """
    directory = RunDirectory(inputs.request.output_directory or find_default_directory(inputs))
    with directory.lock():
        plan = _read_matching_plan(directory, inputs)
        if plan is None:
            directory.check_unused()
            executor.wait_for_workers()
            time_budget = get_time_budget(inputs, executor.allocation)
            adapted_inputs = apply_photo_settings(inputs, executor.allocation, time_budget)
            plan = create_plan(adapted_inputs, executor)
            plan.write(directory.plan_file)
        inputs = inputs.with_auto_values({key: plan.space.reference[key] for key in PHOTO_KEYS})
        executor.allocation = apply_gpu_benchmark(inputs, executor.allocation, plan.gpu_benchmark)
        yield RunContext(inputs, executor, directory, plan)


def _read_matching_plan(directory: RunDirectory, inputs: ResolvedInputs) -> Plan | None:
    if not directory.plan_file.exists():
        return None
    plan, path = Plan.read(directory.plan_file), directory.path
    if differences := find_plan_differences(plan, inputs):
        arguments = shlex.join(["--space", str(path / PLAN_FILE), "--out", str(path)])
        raise UserError(
            f"{path} contains a different run: {'; '.join(differences)}. Pass a different --out, "
            "or repeat the earlier command to resume. If the space has changed since, resume "
            f"with {arguments}"
        )
    # A user who reads the plan, stops the run and changes --time expects a new plan.
    has_new_limit = inputs.request.time_limit not in (None, plan.time_limit)
    if has_new_limit and not directory.has_training_output():
        directory.delete_plan()
        return None
    return plan


def find_plan_differences(plan: Plan, inputs: ResolvedInputs) -> list[str]:
    """Describe each way in which `inputs` differ from those that `plan` was created for."""
    if plan.command != inputs.request.command:
        return [f"it is from pipeline.{plan.command}"]
    differences, dataset = [], inputs.dataset
    if inputs.requested_space.reference["data.size"] is None:
        dataset = inputs.stored_dataset.resized(min(plan.reference_config.data.size, dataset.size))
    if plan.dataset["fingerprint"] != dataset.fingerprint:
        differences.append(
            f"the data was {plan.dataset['name']} ({plan.dataset['fingerprint'][:12]}), "
            f"now {dataset.name} ({dataset.fingerprint[:12]})"
        )
    # A plug-in may have declared another key since, which the run then has at its default.
    defaults = {name: key.default for name, key in get_space_keys(inputs.requested_space).items()}
    planned_space = replace(
        plan.requested_space, reference=defaults | plan.requested_space.reference
    )
    for key in inputs.requested_space.reference:
        before = planned_space.describe_key(key)
        now = inputs.requested_space.describe_key(key)
        if before != now and not _is_compatible_change(key, plan, inputs):
            differences.append(f"{key} was {before}, now {now}")
    return differences


def _is_compatible_change(key: str, plan: Plan, inputs: ResolvedInputs) -> bool:
    """Return whether `key` differs from the plan's only in speed, or because of an upgrade."""
    before, now = plan.requested_space, inputs.requested_space
    if key in ("train.capture", "train.fused_kernels"):
        return now.reference[key] is None
    if not plan.is_from_first_release:
        return False
    if key == "model.mirror":
        # Its default was false.
        return now.reference[key] is None and not before.reference[key]
    # A shipped space's choices have changed. The run keeps those of its plan.
    return (
        inputs.request.space in list_shipped_spaces()
        and key in before.parameters.keys() & now.parameters.keys()
        and before.reference[key] == now.reference[key]
    )


def find_default_directory(inputs: ResolvedInputs) -> Path:
    """Return the directory for a command without `--out`, so that repeating it resumes.

    With overrides, a new directory's name ends in their digest. An existing run of the same
    command is found by its plan, whatever its suffix.
    """
    request = inputs.request
    name = f"{inputs.space.name}-{inputs.dataset.name}" + ("" if request.is_search else "-train")
    if not request.overrides:
        return Path("runs", name)
    digest = compute_digest(sorted(parse_overrides(request.overrides, SCHEMA).items()))
    default_path = Path("runs", f"{name}-{digest[:_SUFFIX_LENGTH]}")
    if not default_path.exists():
        for plan_file in sorted(Path("runs").glob(f"*-{'[0-9a-f]' * _SUFFIX_LENGTH}/{PLAN_FILE}")):
            with suppress(UserError):
                has_same_name = plan_file.parent.name.rpartition("-")[0] == name
                if has_same_name and not find_plan_differences(Plan.read(plan_file), inputs):
                    return plan_file.parent
    return default_path
