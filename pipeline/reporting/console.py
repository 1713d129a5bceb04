"""The console output of a run: one line for each trial, and the final summary."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from pipeline.core.progress import format_duration
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.reporting import formatting
from pipeline.reporting.suggested_commands import build_next_commands, get_cluster_file
from pipeline.schemas.config import Config
from pipeline.schemas.result import RunResult, SearchResultData, is_search_result
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord
from search_spaces import Space

if TYPE_CHECKING:
    from pipeline.planning.inputs import ResolvedInputs

_LABEL_WIDTH = 11


@dataclass(frozen=True)
class RunOutcome:
    """What a finished search or training returns to its command."""

    inputs: ResolvedInputs
    output_directory: Path
    result: RunResult
    mlflow_url: str | None
    """None if the run could not be logged to MLflow."""


def format_trial_line(trial: TrialRecord, space: Space, dataset_name: str) -> str:
    """Return the line that is logged when `trial` ends: its state, score and searched values."""
    score = "" if trial.score is None else f"{trial.score:.2f}%"
    line = f"Trial {trial.number:<3} {trial.state:<10}{score:>7}  "
    line += _format_config(trial.config, space, dataset_name)
    return f"{line}: {trial.reason}" if trial.reason else line


def format_summary(outcome: RunOutcome) -> str:
    """Return the summary that a run prints last: scores, output paths and suggested commands."""
    result, output_directory = outcome.result, outcome.output_directory
    location = " (on the cluster's head)" if get_cluster_file() else ""
    if is_search_result(result):
        rows = _get_search_rows(result, outcome.inputs.space)
    else:
        rows = [("Accuracy", formatting.format_test_score(result["best"]))]
    rows += [
        *(("Warning", warning) for warning in formatting.get_warnings(result)),
        *_get_duplicate_warning_rows(outcome),
        ("Took", format_duration(result["seconds"])),
        ("Model", f"{output_directory / 'best'}{location}"),
    ]
    if is_search_result(result):
        rows.append(("Report", f"{output_directory / 'report.html'}{location}"))
    if suspects := result["best"].get("suspect_labels"):
        path = output_directory / "suspect_labels.csv"
        rows.append(("Labels", f"{len(suspects):,} to check, in {path}{location}"))
    if outcome.mlflow_url:
        rows.append(("MLflow", outcome.mlflow_url))
    lines = [
        f"{result['space']} on {result['dataset']['name']}",
        formatting.format_protocol(result),
        "",
        *(f"{label:<{_LABEL_WIDTH}}{text}" for label, text in rows),
        "",
        "Next:",
    ]
    for purpose, command in build_next_commands(outcome.inputs, output_directory, result).items():
        lines += [f"  # {purpose}", f"  {command}"]
    return "\n".join(lines)


def _get_duplicate_warning_rows(outcome: RunOutcome) -> list[tuple[str, str]]:
    """Warn if the run predates `eval.group_duplicates`, and its test data has near-duplicates."""
    result = outcome.result
    split = outcome.inputs.dataset.split("train" if formatting.is_closed_set(result) else "test")
    predates_key = result["best"]["config"].get("eval.group_duplicates") is None
    if not predates_key or len(set(split.groups.tolist())) == len(split):
        return []
    warning = (
        "The data has near-duplicates, which the release that started this run did not keep "
        "together, so the score is too high. Start a new run with a different --out."
    )
    return [("Warning", warning)]


def _get_search_rows(result: SearchResultData, space: Space) -> list[tuple[str, str]]:
    best = result["best"]
    parameters = formatting.format_parameters(best["config"], space)
    rows = []
    for role, entry in formatting.get_tested_models(result).items():
        rows.append((role, formatting.format_tested_model(entry, result)))
        if role == "Winner":
            name = f"trial {best['number']}"
            name += ", with the lowest log loss" if "trials_by_fold" in best else ""
            rows.append(("", name + (f": {parameters}" if parameters else "")))
    rows += [
        ("", formatting.format_comparison(result)),
        ("Trials", f"{len(result['trials'])}: {formatting.format_state_counts(result)}"),
    ]
    return rows + _get_grid_rows(result, space) if space.is_grid else rows


def _get_grid_rows(result: SearchResultData, space: Space) -> list[tuple[str, str]]:
    configs = {trial["number"]: Config.from_values(trial["config"]) for trial in result["trials"]}
    points = [finalist["point"] for finalist in result["finalists"] if "point" in finalist]
    splits = "validation and then test" if points else "validation"
    rows = [("Grid", f"on {splits}, with the paired difference from the reference:")]
    for finalist in result["finalists"]:
        scores, text = [(finalist["score"], finalist["difference"])], ""
        if point := finalist.get("point"):
            scores.append((fmean(point["test_by_seed"]), point["difference"]))
        for score, difference in scores:
            if difference:
                comparison = formatting.format_difference(difference)
            else:
                comparison = "reference" if finalist["number"] == REFERENCE_TRIAL else ""
            text += f"{score:6.2f}% {comparison:>13}  "
        parameters = _format_config(configs[finalist["number"]], space, result["dataset"]["name"])
        rows.append(("", text + parameters + (f"  ({point['model']})" if point else "")))
    return rows


def _format_config(config: Config, space: Space, dataset_name: str) -> str:
    is_contaminated = get_contamination_warning(config, dataset_name) is not None
    suffix = formatting.CONTAMINATED_SUFFIX if is_contaminated else ""
    return formatting.format_parameters(config.to_values(), space) + suffix
