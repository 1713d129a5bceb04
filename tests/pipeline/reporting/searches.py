"""Small searches with real training, final evaluation and report, but without Ray."""

import copy
import time
from typing import NamedTuple

from pipeline.distributed.executor import LocalExecutor
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.planning.inputs import ResolvedInputs, resolve_inputs
from pipeline.planning.resources import allocate_local_resources
from pipeline.planning.run_context import RunContext, open_run
from pipeline.reporting.console import RunOutcome, format_summary
from pipeline.reporting.html_report import write_html_report
from pipeline.schemas.config import Config
from pipeline.schemas.request import RunRequest
from pipeline.schemas.result import SearchResultData, write_result
from pipeline.schemas.trial import TrialRecord, TrialState
from pipeline.training.protocols import create_trainer
from pipeline.workflows.final_evaluation import create_result
from pipeline.workflows.finalists import select_best_trial, validate_finalists
from pipeline.workflows.nested_selection import apply_nested_score
from pipeline.workflows.prediction_times import add_prediction_times
from tests.support import CPU, QUICK_OVERRIDES, format_overrides

MARKUP = "<img src=x onerror=alert(1)> **b** [a](http://example.invalid) `c` | :smile: @d & $e$"
SPACE_YAML = """
format_version: 1
reference: {model.prototypes: 4, model.layers: 1, train.lr: 1e-7, train.head_lr_factor: 1}
search:
  model.prototypes: {choice: [4, 8]}
  model.layers: {int: [1, 2]}
  model.layer_weights: {choice: [learned, searched], when: {model.layers: [2]}}
  train.lr: {log: [1e-7, 0.01]}
"""


class TrialSpec(NamedTuple):
    """A trial to run. One that is not complete ends at its first validation."""

    overrides: dict
    state: TrialState = TrialState.COMPLETE
    reason: str = ""


class FinishedSearch(NamedTuple):
    run: RunContext
    inputs: ResolvedInputs
    trials: list[TrialRecord]
    result: SearchResultData
    report_html: str

    def format_summary(self, result=None):
        outcome = RunOutcome(self.inputs, self.run.directory.path, result or self.result, None)
        return format_summary(outcome)


def create_inputs(directory, data_path, space_yaml, overrides=None):
    (directory / "space.yaml").write_text(space_yaml)
    request = RunRequest(
        command="search",
        start_time=time.time(),
        space=str(directory / "space.yaml"),
        data=str(data_path),
        output_directory=directory / "out",
        overrides=format_overrides(QUICK_OVERRIDES | (overrides or {})),
        device="cpu",
    )
    return resolve_inputs(request)


def run_search_in_process(inputs, trial_specs):
    """Train one trial for each spec, and use all complete ones as finalists."""
    with open_run(inputs, LocalExecutor(allocate_local_resources(inputs))) as run:
        trials = [_run_trial(run, number, spec) for number, spec in enumerate(trial_specs)]
        result = apply_nested_score(run, _evaluate_finalists(run, trials), trials)
        add_prediction_times(run, result)
        write_html_report(run, result, trials)
        write_result(run.directory.result_file, result)
    return FinishedSearch(run, inputs, trials, result, run.directory.report_file.read_text())


def copy_as_benchmark(search, dataset_name, backbone="conv4"):
    """Return copies of the result and the trials, as if the winner had used these at 84 px."""
    result, trials = copy.deepcopy((search.result, search.trials))
    result["dataset"]["name"] = dataset_name
    best = result["best"]
    best["config"] |= {"data.size": 84, "model.backbone": backbone}
    config = trials[best["number"]].config = Config.from_values(best["config"])
    best["contaminated"] = get_contamination_warning(config, dataset_name)
    return result, trials


def _run_trial(run, number, spec):
    config = run.plan.reference_config.with_values(spec.overrides)
    trial = TrialRecord(number, config, spec.state, spec.reason)
    for record in create_trainer(run.create_job(number, config), CPU).iter_validations():
        trial.validations.append(record)
        if spec.state != TrialState.COMPLETE:
            break
    return trial


def _evaluate_finalists(run, trials):
    jobs = {
        trial.number: [run.create_job(trial.number, trial.config)]
        for trial in trials
        if trial.state == TrialState.COMPLETE
    }
    selection = select_best_trial(run, validate_finalists(run, jobs))
    return {
        **create_result(run, selection.best, test_evaluation_count=1),
        **selection._asdict(),
        "final_seeds": 0,
        "trials": [trial.to_result_entry() for trial in trials],
    }
