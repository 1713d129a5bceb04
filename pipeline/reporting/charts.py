"""The report's charts. Each `plot_*` function returns an SVG image as a `data:` URI."""

import base64
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Concatenate, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pipeline.reporting.formatting import REFERENCE_COLOR, WINNER_COLOR
from pipeline.schemas.result import ShotScore
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState

_BLOCK_COLORS = ("#c7d2fe", "#a7f3d0", "#fde68a", "#f5d0fe", "#bae6fd")
_SCORE_LABEL = "validation score (%)"
# In inches. The margins are fixed, because automatic layout would render each chart twice.
_FIGURE_WIDTH, _FIGURE_HEIGHT, _CHARACTER_WIDTH, _ROW_HEIGHT = 5.6, 3.0, 0.075, 0.26
_LEFT_MARGIN, _RIGHT_MARGIN, _BOTTOM_MARGIN, _TOP_MARGIN = 0.62, 0.2, 0.46, 0.3


class _SeriesStyle(NamedTuple):
    label: str
    color: str
    line_width: float


_INCOMPLETE = _SeriesStyle("stopped early", "#b6bcc6", 0.8)
_COMPLETE = _SeriesStyle("complete", "#566173", 0.8)
_REFERENCE = _SeriesStyle("reference", REFERENCE_COLOR, 2)
_WINNER = _SeriesStyle("winner", WINNER_COLOR, 2)


def _render_to_data_uri[**Arguments](
    plot: Callable[Concatenate[Axes, Arguments], None],
) -> Callable[Arguments, str]:
    """Decorate `plot` so that it receives new axes, and returns their SVG as a `data:` URI."""

    @functools.wraps(plot)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        with matplotlib.rc_context():
            matplotlib.rcdefaults()
            matplotlib.rc("font", size=9)
            matplotlib.rc("svg", fonttype="none", hashsalt="report")
            matplotlib.rc("text", parse_math=False)
            matplotlib.rc("axes.spines", top=False, right=False)
            matplotlib.rc("axes.formatter", useoffset=False)
            figure = Figure()
            axes = figure.add_axes((0, 0, 1, 1))
            _set_layout(axes, _LEFT_MARGIN, _FIGURE_HEIGHT)
            plot(axes, *args, **kwargs)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

    return render


def _set_layout(axes: Axes, left_margin: float, height: float) -> None:
    width = max(_FIGURE_WIDTH, left_margin + 3)
    assert isinstance(axes.figure, Figure)
    axes.figure.set_size_inches(width, height)
    axes_width = (width - left_margin - _RIGHT_MARGIN) / width
    axes_height = (height - _BOTTOM_MARGIN - _TOP_MARGIN) / height
    axes.set_position((left_margin / width, _BOTTOM_MARGIN / height, axes_width, axes_height))


def _add_labeled_rows(axes: Axes, labels: Sequence[str]) -> list[int]:
    """Lay out one row for each label, from the top, and return the rows' y coordinates."""
    height = _BOTTOM_MARGIN + _TOP_MARGIN + _ROW_HEIGHT * (len(labels) + 1)
    _set_layout(axes, 0.2 + _CHARACTER_WIDTH * max(map(len, labels)), height)
    y_positions = list(range(len(labels)))
    axes.set_yticks(y_positions, labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    return y_positions


def _add_legend(axes: Axes) -> None:
    axes.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=5,
        frameon=False,
        borderaxespad=0,
        handlelength=1.2,
        handletextpad=0.4,
        columnspacing=1.1,
    )


def _group_by_style(
    trials: Sequence[TrialRecord], winner_number: int
) -> dict[_SeriesStyle, list[TrialRecord]]:
    """Group the trials that have a score by series, in drawing order."""
    groups: dict[_SeriesStyle, list[TrialRecord]] = {
        style: [] for style in (_INCOMPLETE, _COMPLETE, _REFERENCE, _WINNER)
    }
    highlighted = {REFERENCE_TRIAL: _REFERENCE, winner_number: _WINNER}
    for trial in trials:
        if trial.score is not None:
            default_style = _COMPLETE if trial.state == TrialState.COMPLETE else _INCOMPLETE
            groups[highlighted.get(trial.number, default_style)].append(trial)
    return {style: group for style, group in groups.items() if group}


def _scatter_scores(
    axes: Axes, trials: Sequence[TrialRecord], winner_number: int, x_by_trial: Mapping[int, float]
) -> None:
    for style, group in _group_by_style(trials, winner_number).items():
        marker_size = 9 if len(group) > 100 else 26
        x_values = [x_by_trial[trial.number] for trial in group]
        scores = [trial.score or 0 for trial in group]
        axes.scatter(x_values, scores, marker_size, style.color, lw=0, label=style.label, zorder=3)
    axes.set_ylabel(_SCORE_LABEL)


def _choose_time_unit(max_seconds: float) -> tuple[str, int]:
    """Return the name of the unit for a time axis, and its length in seconds."""
    if max_seconds < 3 * 60:
        return "seconds", 1
    return ("hours", 3600) if max_seconds > 3 * 3600 else ("minutes", 60)


@_render_to_data_uri
def plot_best_over_time(
    axes: Axes, trials: Sequence[TrialRecord], winner_number: int, end_seconds: Mapping[int, float]
) -> None:
    """Plot each trial's score at `end_seconds[trial.number]`, and the running maximum."""
    unit_name, unit_seconds = _choose_time_unit(max(end_seconds.values()))
    end_times = {number: seconds / unit_seconds for number, seconds in end_seconds.items()}
    _scatter_scores(axes, trials, winner_number, end_times)
    completions = sorted(
        (end_times[trial.number], trial.score or 0)
        for trial in trials
        if trial.state == TrialState.COMPLETE
    )
    times = [*(time for time, _ in completions), max(end_times.values())]
    best_scores = list(accumulate((score for _, score in completions), max))
    best_scores.append(best_scores[-1])
    axes.step(times, best_scores, where="post", color=_COMPLETE.color, lw=1, label="best so far")
    axes.set_xlabel(f"{unit_name} of trials")
    axes.set_xlim(left=0)
    _add_legend(axes)


@_render_to_data_uri
def plot_learning_curves(
    axes: Axes, trials: Sequence[TrialRecord], winner_number: int, x_label: str
) -> None:
    """Plot each trial's validation score against its number of training episodes."""
    for (label, color, line_width), group in _group_by_style(trials, winner_number).items():
        curves = [
            [(record.episode, record.metrics["val_accuracy"]) for record in trial.validations]
            for trial in group
        ]
        axes.add_collection(LineCollection(curves, colors=color, lw=line_width, label=label))
        # Mark each curve's end, since a trial that stopped at its first validation has no line.
        episodes, accuracies = zip(*(curve[-1] for curve in curves), strict=True)
        axes.plot(episodes, accuracies, ".", color=color, markersize=3 + 2 * line_width)
    axes.set(xlabel=x_label, ylabel=_SCORE_LABEL)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _add_legend(axes)


@_render_to_data_uri
def plot_prototype_counts(axes: Axes, trials: Sequence[TrialRecord], winner_number: int) -> None:
    """Plot each trial's score against its `model.prototypes`."""
    counts = {trial.number: trial.config.model.prototypes for trial in trials}
    _scatter_scores(axes, trials, winner_number, counts)
    if len(distinct_counts := sorted(set(counts.values()))) <= 8:
        axes.set_xticks(distinct_counts)
    axes.set_xlabel("prototypes per class")
    _add_legend(axes)


@_render_to_data_uri
def plot_importances(axes: Axes, importances: Mapping[str, float]) -> None:
    """Plot a bar for each key of `importances`, whose values are fractions."""
    y_positions = _add_labeled_rows(axes, list(importances))
    axes.barh(y_positions, list(importances.values()), 0.65, color=_COMPLETE.color)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlim=(0, 1), xlabel="explained variance of the trials' ranks")


@_render_to_data_uri
def plot_layer_weights(axes: Axes, weights: Mapping[str, Mapping[int, float]]) -> None:
    """Plot stacked bars. `weights` maps each row's label to its weight for each block number."""
    y_positions = _add_labeled_rows(axes, list(weights))
    offsets = [0.0] * len(weights)
    for block in sorted({block for row in weights.values() for block in row}):
        widths = [row.get(block, 0.0) for row in weights.values()]
        color = _BLOCK_COLORS[block % len(_BLOCK_COLORS)]
        axes.barh(y_positions, widths, 0.8, offsets, color=color, label=f"block {block}")
        for y, width in zip(y_positions, widths, strict=True):
            if width >= 0.08:
                axes.text(offsets[y] + width / 2, y, f"{width:.2f}", ha="center", va="center")
            offsets[y] += width
    axes.set(xlim=(0, 1), xlabel="weight")
    _add_legend(axes)


@_render_to_data_uri
def plot_paired_differences(
    axes: Axes,
    differences: Mapping[str, tuple[float, float]],
    winner_label: str,
    baseline_label: str = "reference",
) -> None:
    """Plot error bars. `differences` maps each row's label to a mean and a half-width."""
    y_positions = _add_labeled_rows(axes, list(differences))
    colors = [WINNER_COLOR if label == winner_label else _COMPLETE.color for label in differences]
    lower_bounds = [mean - half_width for mean, half_width in differences.values()]
    upper_bounds = [mean + half_width for mean, half_width in differences.values()]
    axes.hlines(y_positions, lower_bounds, upper_bounds, colors)
    axes.scatter([mean for mean, _ in differences.values()], y_positions, 26, colors, lw=0)
    axes.axvline(0, color=REFERENCE_COLOR, lw=1, label=baseline_label)
    axes.set_xlabel(f"points above the {baseline_label}")
    _add_legend(axes)


@_render_to_data_uri
def plot_shot_curve(axes: Axes, curve: Sequence[ShotScore], y_label: str) -> None:
    """Plot the out-of-fold score against the number of photos per class."""
    shots, scores = [point["shot"] for point in curve], [point["score"] for point in curve]
    axes.plot(shots, scores, "o-", color=WINNER_COLOR, markersize=4)
    for shot, score in zip(shots, scores, strict=True):
        axes.annotate(
            f"{score:.1f}", (shot, score), (0, 6), textcoords="offset points", ha="center"
        )
    axes.set(xlabel="photos per class", ylabel=y_label)
    axes.margins(y=0.12)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))


@_render_to_data_uri
def plot_prediction_times(
    axes: Axes, trials: Sequence[TrialRecord], winner_number: int, milliseconds: Mapping[int, float]
) -> None:
    """Plot each trial's score against `milliseconds[trial.number]`. `trials` are best first."""
    _scatter_scores(axes, trials, winner_number, milliseconds)
    for trial in {milliseconds[trial.number]: trial for trial in reversed(trials)}.values():
        position = milliseconds[trial.number], trial.score or 0
        axes.annotate(str(trial.number), position, (0, 5), textcoords="offset points", ha="center")
    axes.set_xlabel("milliseconds per image")
    axes.margins(y=0.12)
    axes.set_xlim(left=0)
    _add_legend(axes)
