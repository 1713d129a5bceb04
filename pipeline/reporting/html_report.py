"""report.html: a self-contained page about one search, without scripts or external resources."""

from __future__ import annotations

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from pipeline.core.atomic_io import write_atomically
from pipeline.core.progress import format_duration
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.reporting import charts, formatting, published_results
from pipeline.reporting.importance import MIN_TRIAL_COUNT, compute_importances
from pipeline.reporting.leaderboard import build_leaderboard
from pipeline.reporting.suggested_commands import build_train_command
from pipeline.reporting.templates import load_template
from pipeline.reporting.timeline import compute_stage_durations, compute_trial_end_times
from pipeline.schemas.result import Confusion, SearchResultData, SuspectLabel, get_metric_value
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from search_spaces import Space

if TYPE_CHECKING:
    from data_prep import Dataset, Split
    from pipeline.planning.inputs import ResolvedInputs
    from pipeline.planning.run_context import RunContext

_LAYER_WEIGHT_METRIC_PREFIX = "layer_weight/block"
_LAYER_KEYS = ("model.head", "model.backbone", "model.layers", "model.fusion")
_MAX_DIFFERENCE_ROWS = 24
_MAX_LAYER_WEIGHT_ROWS = 8
_MAX_MATRIX_CLASSES = 30
_MAX_SUSPECTS = 12
_THUMBNAIL_SIZE = 128
_THUMBNAILS_PER_CLASS = 3


class _Thumbnail(NamedTuple):
    source_path: str
    data_uri: str


class _ConfusionExamples(NamedTuple):
    confusion: Confusion
    misclassified: list[_Thumbnail]
    predicted_class: list[_Thumbnail]
    """Images of the class that the misclassified ones were assigned to."""


class _ClassResult(NamedTuple):
    name: str
    predicted_counts: list[int]
    """The class's row of the confusion matrix."""
    image_count: int
    recall: float


def write_html_report(
    run: RunContext, result: SearchResultData, trials: Sequence[TrialRecord]
) -> None:
    """Render the report, and write it to the run directory atomically."""
    page = render_report(run.inputs, run.plan.space, result, trials)
    # An image path that is not valid UTF-8 must not fail a finished search.
    write_atomically(run.directory.report_file, page.encode(errors="replace"))


def render_report(
    inputs: ResolvedInputs,
    space: Space,
    result: SearchResultData,
    trials: Sequence[TrialRecord],
    *,
    include_images: bool = True,
) -> str:
    """Return the report's HTML.

    Args:
        inputs: The request and the dataset, for the reproduction command and the thumbnails.
        space: The plan's space, without the choices that the planner dropped.
        result: The content of result.json.
        trials: Every trial of the study.
        include_images: Whether to show thumbnails of the dataset's images, with their paths.
    """
    leaderboard = build_leaderboard(trials, result)
    importances = compute_importances(trials, space)
    seconds_by_state: defaultdict[str, float] = defaultdict(float)
    for trial in trials:
        seconds_by_state[formatting.format_state(trial.state)] += trial.seconds
    return load_template("report.html").render(
        formatting=formatting,
        published_results=published_results,
        format_duration=format_duration,
        get_metric_value=get_metric_value,
        REFERENCE_TRIAL=REFERENCE_TRIAL,
        MIN_TRIAL_COUNT=MIN_TRIAL_COUNT,
        MAX_MATRIX_CLASSES=_MAX_MATRIX_CLASSES,
        result=result,
        is_nested=result["best"]["config"].get("eval.selection") == "nested",
        milliseconds=_get_prediction_times(result),
        class_results=_list_class_results(result, inputs.dataset),
        suspect_examples=_list_suspects(result, inputs.dataset if include_images else None),
        space=space,
        dataset_notes=inputs.dataset.manifest.notes,
        finalists={finalist["number"]: finalist for finalist in result["finalists"]},
        leaderboard=leaderboard,
        contaminated_trials={
            trial.number
            for trial in trials
            if get_contamination_warning(trial.config, result["dataset"]["name"])
        },
        importances=importances,
        charts=_render_charts(space, result, leaderboard, importances),
        include_images=include_images,
        confusion_examples=[
            _load_confusion_examples(confusion, inputs.dataset)
            if include_images
            else _ConfusionExamples(confusion, [], [])
            for confusion in result["best"]["confusions"]
        ],
        stage_durations=compute_stage_durations(result, trials),
        active_seconds=max(compute_trial_end_times(trials).values()),
        seconds_by_state=seconds_by_state,
        train_command=build_train_command(inputs, result),
    )


def _render_charts(
    space: Space,
    result: SearchResultData,
    leaderboard: list[TrialRecord],
    importances: dict[str, float] | None,
) -> dict[str, str]:
    """Map the id of each chart that this search has data for to its `data:` URI."""
    winner_number = result["best"]["number"]
    scored_trials = [trial for trial in leaderboard if trial.score is not None]
    # A closed set's episodes are only the batches of each fold's training.
    x_label = "training steps per fold" if formatting.is_closed_set(result) else "training episodes"
    chart_uris = {}
    if any(len(trial.validations) > 1 for trial in scored_trials):
        chart_uris["curves"] = charts.plot_learning_curves(scored_trials, winner_number, x_label)
    if len(scored_trials) > 1:
        end_times = compute_trial_end_times(leaderboard)
        chart_uris["progress"] = charts.plot_best_over_time(scored_trials, winner_number, end_times)
    if importances:
        chart_uris["importance"] = charts.plot_importances(importances)
    prototype_trials = [
        trial
        for trial in scored_trials
        if "model.prototypes" in formatting.get_active_parameters(trial.config.to_values(), space)
    ]
    if len({trial.config.model.prototypes for trial in prototype_trials}) > 1:
        chart_uris["prototypes"] = charts.plot_prototype_counts(prototype_trials, winner_number)
    labels = _label_trials(leaderboard, space, winner_number)
    if weights := _collect_layer_weights(scored_trials, labels):
        chart_uris["layers"] = charts.plot_layer_weights(weights)
    differences = {
        labels[finalist["number"]]: (
            difference["mean"],
            formatting.compute_combined_ci95(difference),
        )
        for finalist in result["finalists"][:_MAX_DIFFERENCE_ROWS]
        if (difference := finalist["difference"])
    }
    if space.is_grid and differences:
        chart_uris["differences"] = charts.plot_paired_differences(
            differences, labels[winner_number]
        )
    if len(set((milliseconds := _get_prediction_times(result)).values())) > 1:
        timed_trials = [trial for trial in scored_trials if trial.number in milliseconds]
        chart_uris["speed"] = charts.plot_prediction_times(
            timed_trials, winner_number, milliseconds
        )
    if curve := result["best"].get("shot_curve"):
        y_label = f"{formatting.get_metric_name(result['best']['test'])} (%)"
        chart_uris["shot-curve"] = charts.plot_shot_curve(curve, y_label)
    return chart_uris


def _get_prediction_times(result: SearchResultData) -> dict[int, float]:
    return {
        trial["number"]: trial["milliseconds_per_image"]
        for trial in result["trials"]
        if "milliseconds_per_image" in trial
    }


def _list_class_results(result: SearchResultData, dataset: Dataset) -> list[_ClassResult]:
    """Return an entry for each class of a closed set, and none for another protocol."""
    if "confusion_counts" not in result["best"]:
        return []
    names = dataset.split("train").classes
    matrix = [[0] * len(names) for _ in names]
    for true_label, predicted_label, count in result["best"]["confusion_counts"]:
        matrix[true_label][predicted_label] = count
    return [
        _ClassResult(name, counts, sum(counts), 100 * counts[label] / sum(counts))
        for label, (name, counts) in enumerate(zip(names, matrix, strict=True))
    ]


def _list_suspects(
    result: SearchResultData, dataset: Dataset | None
) -> list[tuple[SuspectLabel, _Thumbnail | None]]:
    """Return the first suspect labels, each with its thumbnail if there is a `dataset`."""
    suspects = result["best"].get("suspect_labels", [])[:_MAX_SUSPECTS]
    split = dataset.split("train") if dataset else None
    return [(s, _load_thumbnails(split, [s["row"]])[0] if split else None) for s in suspects]


def _label_trials(trials: list[TrialRecord], space: Space, winner_number: int) -> dict[int, str]:
    """Return a distinct label for each trial: its values of the searched keys that vary.

    A sampled search has too many keys for a label, so there it has only those of the layers.
    """
    values = {
        t.number: formatting.get_active_parameters(t.config.to_values(), space) for t in trials
    }
    keys = [key for key in space.parameters if len({v.get(key) for v in values.values()}) > 1]
    keys = keys if space.is_grid else [key for key in keys if key in _LAYER_KEYS]
    names = formatting.abbreviate_keys(keys)
    texts = {
        number: " ".join(f"{names[key]}={active[key]}" for key in keys if key in active)
        for number, active in values.items()
    }
    counts, labels = Counter(texts.values()), {}
    for number, text in texts.items():
        if not text or counts[text] > 1:
            text = f"{text}, trial {number}".removeprefix(", ")
        role = {REFERENCE_TRIAL: " (reference)", winner_number: " (winner)"}.get(number, "")
        labels[number] = text + role
    return labels


def _collect_layer_weights(
    trials: list[TrialRecord], labels: dict[int, str]
) -> dict[str, dict[int, float]]:
    """Return the block weights of the first `trials` that fuse several layers, by row label."""
    weights_by_label: dict[str, dict[int, float]] = {}
    for trial in trials:
        # The validation of the weights that the trial kept: its best one, or a closed set's last.
        kept_record = next(
            (r for r in reversed(trial.validations) if r.metrics["val_accuracy"] == trial.score),
            trial.validations[-1],
        )
        weights = {
            int(name.removeprefix(_LAYER_WEIGHT_METRIC_PREFIX)): value
            for name, value in kept_record.metrics.items()
            if name.startswith(_LAYER_WEIGHT_METRIC_PREFIX)
        }
        if len(weights) > 1 and len(weights_by_label) < _MAX_LAYER_WEIGHT_ROWS:
            suffix = "" if trial.state == TrialState.COMPLETE else " (stopped early)"
            weights_by_label[labels[trial.number] + suffix] = weights
    return weights_by_label


def _load_confusion_examples(confusion: Confusion, dataset: Dataset) -> _ConfusionExamples:
    split = dataset.split(confusion["split"])
    label = split.classes.index(confusion["predicted"])
    first_row = int(split.counts[:label].sum())
    class_rows = range(first_row, first_row + int(split.counts[label]))
    return _ConfusionExamples(
        confusion, _load_thumbnails(split, confusion["rows"]), _load_thumbnails(split, class_rows)
    )


def _load_thumbnails(split: Split, rows: Sequence[int]) -> list[_Thumbnail]:
    """Return JPEG thumbnails of the first few `rows`."""
    indices = np.array(rows[:_THUMBNAILS_PER_CLASS])
    thumbnails = []
    for path, pixels in zip(split.get_paths(indices), split.take(indices), strict=True):
        image = Image.fromarray(pixels[..., 0] if split.channels == 1 else pixels)
        image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=88)
        data_uri = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
        thumbnails.append(_Thumbnail(path, data_uri))
    return thumbnails
