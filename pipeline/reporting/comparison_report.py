"""A comparison's output: table.csv, table.md, table.tex, report.html and the console summary."""

from pipeline.core.atomic_io import write_atomically
from pipeline.prediction.writers import format_csv_row
from pipeline.reporting import charts
from pipeline.reporting.comparison_tables import create_tables, list_published_results
from pipeline.reporting.suggested_commands import get_cluster_file
from pipeline.reporting.table_formats import (
    format_latex_table,
    format_markdown_table,
    format_text_table,
)
from pipeline.reporting.templates import load_template
from pipeline.schemas.comparison import ComparisonDirectory, ComparisonResult, ComparisonRow

_LATEX_HEADER = r"% Needs \usepackage{booktabs}."


def write_comparison_files(directory: ComparisonDirectory, result: ComparisonResult) -> None:
    """Write the three tables and the report, each atomically."""
    tables = create_tables(result)
    contents = {
        directory.csv_file: format_csv(result),
        directory.markdown_file: "\n\n".join(map(format_markdown_table, tables)) + "\n",
        directory.latex_file: "\n\n".join([_LATEX_HEADER, *map(format_latex_table, tables)]) + "\n",
        directory.report_file: render_comparison_report(result),
    }
    for path, text in contents.items():
        # A file name that is not valid UTF-8 must not fail a finished comparison.
        content = text.encode(errors="replace")
        # MLflow's metrics are dated by these files, and a repeated command must not add any.
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)


def format_csv(result: ComparisonResult) -> str:
    """Return one line for each dataset, space and shot. docs/compare.md lists the columns."""
    records = [_create_csv_record(result, row) for row in result.rows]
    lines = [records[0], *(map(_to_csv_cell, record.values()) for record in records)]
    return "".join(format_csv_row(*cells) for cells in lines)


def _to_csv_cell(value: object) -> str | float:
    if isinstance(value, float):
        return value
    return "" if value is None else str(value)


def _create_csv_record(result: ComparisonResult, row: ComparisonRow) -> dict[str, object]:
    cell, config, difference = row.cell, row.cell.config, row.difference
    published = list_published_results(result, row)
    return {
        "dataset": row.dataset_name,
        "space": cell.space_name,
        "way": config.eval.way,
        "shot": cell.shot,
        "test_episodes": config.eval.test_episodes,
        "seeds": len(cell.seeds),
        "accuracy": row.accuracy.mean,
        "episode_ci95": row.accuracy.episode_ci95,
        "class_ci95": row.accuracy.class_ci95,
        "seed_ci95": row.accuracy.seed_ci95,
        "seed_accuracies": " ".join(f"{accuracy:.6g}" for accuracy in row.seed_accuracies),
        "baseline": result.cells[0].space_name,
        "difference": difference and difference.mean,
        "difference_ci95": difference and difference.ci95,
        "p_value": difference and difference.p_value,
        "verdict": difference and difference.verdict,
        "published": "; ".join(f"{p.method}: {p.get_accuracy(cell.shot):.2f}" for p in published),
        "training_dataset": result.plan.dataset["name"],
        "backbone": config.model.backbone,
        "image_size": config.data.size,
        "pretraining_epochs": config.pretrain.epochs,
        "training_episodes": config.train.episodes,
        "trials": cell.trial_count,
        "search_seconds": round(cell.search_seconds),
        "retraining_seconds": round(cell.retraining_seconds),
        "hardware": cell.hardware,
        "directory": cell.directory.relative_path.as_posix(),
        "warnings": " ".join(row.warnings),
    }


def render_comparison_report(result: ComparisonResult) -> str:
    """Return a self-contained page with the tables, the differences and each winner's settings."""
    differences: dict[str, dict[str, tuple[float, float]]] = {}
    for row in result.rows:
        if row.difference:
            label = f"{row.cell.space_name}, {row.cell.shot}-shot"
            interval = row.difference.mean, row.difference.ci95
            differences.setdefault(row.dataset_name, {})[label] = interval
    return load_template("comparison.html").render(
        result=result,
        tables=create_tables(result),
        charts={
            dataset_name: charts.plot_paired_differences(intervals, "", "baseline")
            for dataset_name, intervals in differences.items()
        },
    )


def format_comparison_summary(
    directory: ComparisonDirectory, result: ComparisonResult, mlflow_url: str | None
) -> str:
    """Return what the command prints last: the tables, and where its files are."""
    path, location = directory.path, " (on the cluster's head)" if get_cluster_file() else ""
    lines = [
        f"Tables     {path / 'table'}.csv, .md and .tex{location}",
        f"Report     {path / directory.report_file.name}",
        f"Models     {path / 'SPACE' / 'K-shot' / 'seed-N'}",
    ]
    if mlflow_url:
        lines.append(f"MLflow     {mlflow_url}")
    return "\n\n".join([*map(format_text_table, create_tables(result)), "\n".join(lines)])
