"""The metrics that are logged to MLflow. docs/mlflow.md defines each name.

Values are rounded, because the UI shows every digit. result.json has them in full.
"""

import math
from collections.abc import Iterable, Mapping

from pipeline.reporting.formatting import compute_combined_ci95
from pipeline.schemas.result import (
    PairedDifference,
    RunResult,
    ScoreSummary,
    SearchResultData,
    get_metric_value,
)
from pipeline.schemas.trial import TrialRecord
from pipeline.schemas.validation_record import ValidationRecord
from pipeline.tracking.run_state import MetricPoint


def create_curve_points(records: Iterable[ValidationRecord]) -> list[MetricPoint]:
    """Return the metrics of each validation, with the training episode as the step."""
    return [
        MetricPoint(name, _round_curve_value(name, value), record.episode, record.timestamp)
        for record in records
        for name, value in (record.metrics | {"score": record.score}).items()
    ]


def create_trial_points(trial: TrialRecord) -> list[MetricPoint]:
    """Return a trial's curves. If it failed or diverged, `score` ends in NaN, to sort last."""
    points = create_curve_points(trial.validations)
    if points and trial.score is None:
        points.append(MetricPoint("score", math.nan, points[-1].step + 1, points[-1].timestamp))
    return points


def create_result_points(result: RunResult, values: Mapping[str, float]) -> list[MetricPoint]:
    """Return `values` with the test evaluation count as the step, so that earlier ones remain."""
    step, timestamp = result["test_looks"], result["finished"]
    return [MetricPoint(name, round(value, 2), step, timestamp) for name, value in values.items()]


def get_parent_metrics(result: RunResult) -> dict[str, float]:
    """Return the best model's final validation and test metrics."""
    best = result["best"]
    return {
        "fresh_val_accuracy": get_metric_value(best["validation"]),
        **get_test_metrics(best["test"], best["other_shot"]),
    }


def get_search_metrics(result: SearchResultData) -> dict[str, float]:
    """Return the comparison with the reference, and rank 0, which sorts above every trial."""
    values = {"rank": 0, **_get_gain_metrics("test", result["difference"])}
    if result["reference"]:
        test_metrics = get_test_metrics(result["reference"]["test"])
        values |= {
            f"reference_{name}": value
            for name, value in test_metrics.items()
            if name.endswith("accuracy")
        }
    return values


def get_finalist_metrics(result: SearchResultData, trial_number: int) -> dict[str, float]:
    """Return a finalist's final validation metrics, and a grid point's test metrics too."""
    for finalist in result["finalists"]:
        if finalist["number"] == trial_number:
            gain = _get_gain_metrics("val", finalist["difference"])
            values = {"fresh_val_accuracy": finalist["score"], **gain}
            if (log_loss := finalist.get("log_loss")) is not None:
                values["log_loss"] = log_loss
            if point := finalist.get("point"):
                values |= get_test_metrics(point["test"])
                values |= _get_gain_metrics("test", point["difference"])
            return values
    return {}


def get_test_metrics(
    score: ScoreSummary, other_shot_score: ScoreSummary | None = None
) -> dict[str, float]:
    """Return the test metrics. With two shots, each accuracy is also named after its shot."""
    values = {"test_accuracy": score["accuracy"], "test_ci95": score["ci95"]}
    if "balanced_accuracy" in score:
        values["test_balanced_accuracy"] = score["balanced_accuracy"]
        values["test_balanced_ci95"] = score["balanced_ci95"]
    if score["class_ci95"] is not None:
        values["test_class_ci95"] = score["class_ci95"]
    if other_shot_score:
        for summary in (score, other_shot_score):
            values[f"test_accuracy_{summary['shot']}shot"] = summary["accuracy"]
    return values


def _round_curve_value(name: str, value: float) -> float:
    is_percentage = name == "score" or name.endswith("accuracy")
    return round(value, 2) if is_percentage else float(f"{value:.4g}")


def _get_gain_metrics(split_name: str, difference: PairedDifference | None) -> dict[str, float]:
    if difference is None:
        return {}
    return {
        f"{split_name}_gain": difference["mean"],
        f"{split_name}_gain_ci95": compute_combined_ci95(difference),
    }
