"""The body of `pipeline.compare`: a search for each cell, retraining, and the tables."""

import logging
import time
from collections.abc import Iterable
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from data_prep import Dataset
from data_prep.errors import format_truncated_list
from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.devices import configure_training_process
from pipeline.core.progress import format_duration
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.evaluation.multiple_comparisons import compute_corrected_difference, summarize_seeds
from pipeline.evaluation.scores import get_independent_classes, sample_scoring_episodes
from pipeline.planning.comparison_inputs import (
    Cell,
    ComparisonInputs,
    get_test_split,
    prefix_errors,
)
from pipeline.planning.comparison_plan import open_comparison_plan
from pipeline.planning.comparison_schedule import ComparisonSchedule, RetrainingBudget
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.run_context import open_run
from pipeline.reporting.comparison_report import write_comparison_files
from pipeline.reporting.formatting import format_parameters
from pipeline.schemas.comparison import (
    CellRecord,
    CellResult,
    ComparisonPlan,
    ComparisonResult,
    ComparisonRow,
)
from pipeline.schemas.config import Config
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.schemas.options import STANDARD_TEST_EPISODES
from pipeline.schemas.plan import Plan
from pipeline.schemas.result import SearchResultData, is_search_result
from pipeline.schemas.run_directory import RunDirectory
from pipeline.tracking.comparison_tracker import ComparisonTracker
from pipeline.workflows.compare_seeds import SeedRunner, list_seeds, measure_cell_time
from pipeline.workflows.search import run_search_workflow
from pipeline.workflows.search_executor import create_executor

logger = logging.getLogger(__name__)


class ComparisonOutcome(NamedTuple):
    result: ComparisonResult
    mlflow_url: str | None
    """None if the comparison could not be logged to MLflow."""


def run_comparison_workflow(
    inputs: ComparisonInputs, cluster: ClusterInfo | None = None
) -> ComparisonOutcome:
    """Run, resume or extend a comparison, on `cluster` or else on this machine."""
    configure_training_process()
    with RunDirectory(inputs.directory.path).lock():
        with closing(create_executor(inputs.cells[0].inputs, cluster)) as executor:
            if not inputs.directory.plan_file.exists():
                executor.wait_for_workers()
            worker_count = executor.worker_count
        plan = open_comparison_plan(inputs, worker_count)
        plan, search_plans = _plan_searches(inputs, plan, cluster)
        schedule = ComparisonSchedule(inputs, plan, worker_count) if plan.time_limit else None
        for cell, search_plan in zip(inputs.cells, search_plans, strict=True):
            if schedule and not cell.directory.search.has_training_output():
                with prefix_errors(cell.label):
                    schedule.check_test_length(search_plan)
        with ComparisonTracker(inputs, plan) as tracker:
            cells = []
            for index, cell in enumerate(inputs.cells):
                logger.info(f"\n{cell.label} ({index + 1} of {len(inputs.cells)})")
                with prefix_errors(cell.label):
                    search, search_plan = _run_search(cell, plan, cluster), search_plans[index]
                    budget = None
                    if schedule:
                        budget = schedule.get_retraining_budget(index, search_plan, search)
                    cells.append(
                        _retrain_winner(inputs, cell, plan, search_plan, search, budget, cluster)
                    )
            result = ComparisonResult(plan, cells, _create_rows(inputs, cells))
            write_comparison_files(inputs.directory, result)
            tracker.finish_comparison(result)
    return ComparisonOutcome(result, tracker.get_url())


def _start_search_clock(cell: Cell, plan: ComparisonPlan) -> ResolvedInputs:
    """Return the inputs of the cell's search, with the shared budget counted from now."""
    request = replace(
        cell.inputs.request,
        start_time=time.time(),
        time_limit=plan.search_seconds,
        trials=None if cell.inputs.space.is_grid else plan.trial_count,
    )
    return replace(cell.inputs, request=request)


def _plan_searches(
    inputs: ComparisonInputs, plan: ComparisonPlan, cluster: ClusterInfo | None
) -> tuple[ComparisonPlan, list[Plan]]:
    """Plan every search first, so that a budget that is too short for one fails at once."""
    budget = f" of {format_duration(plan.search_seconds)} each" if plan.search_seconds else ""
    logger.info(f"Planning {len(inputs.cells)} searches{budget}")
    search_plans = []
    for cell in inputs.cells:
        search_inputs = _start_search_clock(cell, plan)
        with (
            prefix_errors(f"{cell.label}, one of {len(inputs.cells)} searches{budget}"),
            closing(create_executor(search_inputs, cluster)) as executor,
            open_run(search_inputs, executor) as run,
        ):
            search_plans.append(run.plan)
    if plan.test_episodes is None:
        count = min(search.reference_config.eval.test_episodes for search in search_plans)
        if any(c.inputs.space.reference["eval.test_episodes"] is None for c in inputs.cells):
            count = max(count, STANDARD_TEST_EPISODES)
        plan = replace(plan, test_episodes=count)
        plan.write(inputs.directory.plan_file)
    return plan, search_plans


def _run_search(cell: Cell, plan: ComparisonPlan, cluster: ClusterInfo | None) -> SearchResultData:
    directory = cell.directory
    timer = measure_cell_time(CellRecord.read(directory.record_file), directory, "search_seconds")
    with nullcontext() if directory.search.is_complete() else timer:
        search = run_search_workflow(_start_search_clock(cell, plan), cluster).result
    assert is_search_result(search)
    return search


def _retrain_winner(
    inputs: ComparisonInputs,
    cell: Cell,
    plan: ComparisonPlan,
    search_plan: Plan,
    search: SearchResultData,
    budget: RetrainingBudget | None,
    cluster: ClusterInfo | None,
) -> CellResult:
    directory, search_inputs = cell.directory, _start_search_clock(cell, plan)
    winner = search["best"]["config"]
    config = Config.from_values(winner | {"eval.test_episodes": plan.test_episodes})
    record = SeedRunner(inputs, search_inputs, directory, config, cluster, budget).complete_seeds()
    seeds = list_seeds(config, inputs.request.seed_count)
    trained_seeds = [seed for seed in seeds if not record.seeds[seed]["diverged"]]
    return CellResult(
        space_name=cell.inputs.space.name,
        config=_average_lengths(config, map(directory.get_model_directory, trained_seeds)),
        directory=directory,
        search_plan_id=search_plan.id,
        winner_parameters=format_parameters(winner, search_plan.space),
        trial_count=len(search["trials"]),
        hardware=search["hardware"],
        search_seconds=record.search_seconds,
        retraining_seconds=record.retraining_seconds,
        seeds=trained_seeds,
        diverged_seeds=[seed for seed in seeds if record.seeds[seed]["diverged"]],
    )


def _average_lengths(config: Config, model_directories: Iterable[Path]) -> Config:
    """Return `config` with the mean lengths of saved models, which `--time` may have changed."""
    configs = [read_model_metadata(directory).config for directory in model_directories]
    return config.with_values(
        {
            "pretrain.epochs": round(fmean(item.pretrain.epochs for item in configs), 6),
            "train.episodes": round(fmean(item.train.episodes for item in configs)),
        }
    )


def _create_rows(inputs: ComparisonInputs, cells: list[CellResult]) -> list[ComparisonRow]:
    datasets = [inputs.dataset, *inputs.other_datasets]
    baselines = [cell for cell in cells if cell.space_name == cells[0].space_name]
    comparison_count = len(datasets) * (len(cells) - len(baselines))
    rows = []
    for dataset in datasets:
        split, classes, baseline_accuracies = get_test_split(dataset), {}, {}
        for cell in cells:
            record, difference = CellRecord.read(cell.directory.record_file), None
            accuracies = np.array(
                [record.seeds[seed]["accuracies"][dataset.fingerprint] for seed in cell.seeds]
            )
            if cell in baselines:
                options = cell.config.eval
                episodes = sample_scoring_episodes(split, options, range(options.test_episodes))
                classes[cell.shot] = get_independent_classes(split.classes, episodes)
                baseline_accuracies[cell.shot] = accuracies
            else:
                difference = compute_corrected_difference(
                    accuracies, baseline_accuracies[cell.shot], classes[cell.shot], comparison_count
                )
            rows.append(
                ComparisonRow(
                    cell=cell,
                    dataset_name=dataset.name,
                    seed_accuracies=accuracies.mean(1).tolist(),
                    accuracy=summarize_seeds(accuracies, classes[cell.shot]),
                    difference=difference,
                    warnings=_list_warnings(cell, inputs.dataset, dataset),
                )
            )
    return rows


def _list_warnings(cell: CellResult, training_dataset: Dataset, dataset: Dataset) -> list[str]:
    warnings = []
    if contamination := get_contamination_warning(cell.config, dataset.name):
        warnings.append(contamination)
    training_classes = set(training_dataset.split("train").classes)
    if shared_classes := sorted(training_classes.intersection(get_test_split(dataset).classes)):
        warnings.append(
            f"{dataset.name} has test classes with the names of training classes: "
            f"{format_truncated_list(shared_classes)}. If they are the same classes, this is not "
            "a few-shot score."
        )
    if cell.diverged_seeds:
        warnings.append(
            f"{cell.space_name}, {cell.shot}-shot, diverged with {len(cell.diverged_seeds)} of "
            f"{len(cell.diverged_seeds) + len(cell.seeds)} seeds, which its mean excludes."
        )
    return warnings
