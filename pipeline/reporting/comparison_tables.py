"""The content of a comparison's tables, as plain text that each output format then escapes."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.progress import format_duration
from pipeline.reporting.formatting import format_state
from pipeline.reporting.published_results import (
    PUBLISHED_SHOTS,
    PublishedResult,
    find_method_results,
)
from pipeline.schemas.comparison import (
    CellResult,
    ComparisonResult,
    ComparisonRow,
    CorrectedDifference,
)


class TextTable(NamedTuple):
    """A table whose strings are all literal text."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    numeric_columns: range


def create_tables(result: ComparisonResult) -> list[TextTable]:
    """Return each dataset's accuracies and differences, and then the compute that was used."""
    tables = []
    for dataset_name in dict.fromkeys(row.dataset_name for row in result.rows):
        rows = [row for row in result.rows if row.dataset_name == dataset_name]
        tables.append(_create_accuracy_table(result, rows))
        if any(row.difference for row in rows):
            tables.append(_create_difference_table(result, rows))
    return [*tables, _create_compute_table(result)]


def list_published_results(result: ComparisonResult, row: ComparisonRow) -> list[PublishedResult]:
    """Return the published results of the row's method, if its protocol matches the papers'."""
    is_transfer = row.dataset_name != result.plan.dataset["name"]
    if is_transfer or row.cell.shot not in PUBLISHED_SHOTS:
        return []
    return find_method_results(row.dataset_name, row.cell.config)


def _group_by_space(rows: Sequence[ComparisonRow]) -> dict[str, list[ComparisonRow]]:
    groups: dict[str, list[ComparisonRow]] = {}
    for row in rows:
        groups.setdefault(row.cell.space_name, []).append(row)
    return groups


def _format_half_width(half_width: float | None) -> str:
    return "" if half_width is None else f"±{half_width:.2f}"


def _create_accuracy_table(result: ComparisonResult, rows: Sequence[ComparisonRow]) -> TextTable:
    groups, options = _group_by_space(rows), rows[0].cell.config.eval
    shots = list(dict.fromkeys(row.cell.shot for row in rows))
    header = ["Method"]
    for shot in shots:
        header += [f"{shot}-shot", "Classes", "Seeds"]
    body = []
    for space_name, space_rows in groups.items():
        line = [space_name + (" †" if any(row.warnings for row in space_rows) else "")]
        for row in space_rows:
            mean, episode_ci95, class_ci95, seed_ci95 = row.accuracy
            line.append(f"{mean:.2f} {_format_half_width(episode_ci95)}")
            line += map(_format_half_width, (class_ci95, seed_ci95))
        body.append(line)
    published = dict.fromkeys(p for row in rows for p in list_published_results(result, row))
    citations = list(dict.fromkeys(entry.source for entry in published))
    for entry in published:
        line = [f"Published: {entry.method} [{citations.index(entry.source) + 1}]"]
        for shot in shots:
            line += [f"{entry.get_accuracy(shot):.2f}" if shot in PUBLISHED_SHOTS else "", "", ""]
        body.append(line)
    seed_count = len(rows[0].cell.seeds) + len(rows[0].cell.diverged_seeds)
    notes = [
        f"Mean of {seed_count} training seed{'s' * (seed_count > 1)} on the same "
        f"{options.test_episodes:,} test episodes, with {options.query} queries per class. The 95% "
        "intervals are over episodes, over the choice of test classes, and over seeds.",
        *(f"† {text}" for text in dict.fromkeys(w for row in rows for w in row.warnings)),
    ]
    if published:
        notes.append(
            "Published rows have the same dataset, class split and way, but their own backbone "
            "and training budget."
        )
        notes += [f"[{number}] {text}." for number, text in enumerate(citations, 1)]
    title = f"{options.way}-way accuracy (%) on {rows[0].dataset_name}"
    if rows[0].dataset_name != result.plan.dataset["name"]:
        title += f", after training on {result.plan.dataset['name']}"
    return TextTable(title, header, body, notes, range(1, len(header)))


def _format_difference(difference: CorrectedDifference) -> list[str]:
    return [
        f"{difference.mean:+.2f} ±{difference.ci95:.2f}",
        "<0.001" if difference.p_value < 0.001 else f"{difference.p_value:.3f}",
        format_state(difference.verdict),
    ]


def _create_difference_table(result: ComparisonResult, rows: Sequence[ComparisonRow]) -> TextTable:
    (baseline_name, baseline_rows), *groups = _group_by_space(rows).items()
    header = ["Method"]
    for row in baseline_rows:
        header += [f"{row.cell.shot}-shot", "p", "Verdict"]
    body = [
        [name, *(text for r in group if r.difference for text in _format_difference(r.difference))]
        for name, group in groups
    ]
    count = result.comparison_count
    notes = [
        "Paired by episode. The 95% intervals and the p-values cover test classes and seeds, with "
        f"Bonferroni's correction for {count} comparison{'s' * (count > 1)}."
    ]
    verdicts = {row.difference.verdict for row in rows if row.difference}
    if "unconfirmed" in verdicts:
        notes.append("Unconfirmed: with one seed, the variation over seeds is unknown.")
    if "too_few_classes" in verdicts:
        notes.append("Too few classes: the interval covers episodes instead of classes.")
    title = f"Points above {baseline_name} on {rows[0].dataset_name}"
    return TextTable(title, header, body, notes, range(1, len(header)))


def _describe_compute(cell: CellResult) -> list[str]:
    config = cell.config
    return [
        cell.space_name,
        config.model.backbone,
        *map(str, (cell.shot, config.data.size, cell.trial_count)),
        f"{config.pretrain.epochs:g}",
        f"{config.train.episodes:,}",
        format_duration(cell.search_seconds),
        format_duration(cell.retraining_seconds),
    ]


def _create_compute_table(result: ComparisonResult) -> TextTable:
    header = ["Method", "Backbone", "Shot", "Pixels", "Trials", "Epochs", "Episodes"]
    header += ["Search", "Retraining"]
    plan, limits = result.plan, []
    if plan.search_seconds:
        limits.append(format_duration(plan.search_seconds))
    if plan.trial_count:
        limits.append(f"{plan.trial_count} trial{'s' * (plan.trial_count > 1)}")
    hardware = "; ".join(dict.fromkeys(cell.hardware for cell in result.cells))
    note = (
        f"Each search had {' and '.join(limits) or 'the default budget'}, and selected its winner "
        "on validation classes. Epochs of pre-training and episodes are the winner's. Times are "
        f"wall times on {hardware}; retraining includes all seeds and their tests."
    )
    body = list(map(_describe_compute, result.cells))
    return TextTable("Compute", header, body, [note], range(2, len(header)))
