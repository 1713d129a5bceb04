"""A comparison in MLflow: a parent run, a child for each cell, and under that the cell's search."""

from dataclasses import replace
from types import TracebackType
from typing import Self

from pipeline.planning.comparison_inputs import ComparisonInputs
from pipeline.reporting.comparison_tables import create_tables
from pipeline.reporting.table_formats import format_markdown_table
from pipeline.schemas.comparison import CellResult, ComparisonPlan, ComparisonResult, ComparisonRow
from pipeline.tracking.provenance import get_provenance_tags
from pipeline.tracking.run_state import (
    DESCRIPTION_TAG,
    PARENT_KEY,
    Artifact,
    MetricPoint,
    RunState,
    RunStatus,
)
from pipeline.tracking.run_sync import RunSynchronizer
from pipeline.tracking.saved_view import SavedView
from pipeline.tracking.store import get_experiment_url
from search_spaces import format_value

# MLflow rejects a longer tag.
_MAX_DESCRIPTION_LENGTH = 5000
_VIEW_METRICS = ("test_accuracy", "test_ci95", "test_seed_ci95", "test_gain", "test_gain_ci95")


class ComparisonTracker:
    """A context manager that logs a comparison. On exit it waits for the pending writes."""

    def __init__(self, inputs: ComparisonInputs, plan: ComparisonPlan) -> None:
        self._directory = inputs.directory
        path = inputs.directory.path.resolve()
        self._synchronizer = RunSynchronizer(plan.id, plan.dataset, inputs.dataset.path)
        name = f"comparison ({path.name})"
        self._view = SavedView(inputs.directory.plan_file.stat().st_mtime, name, plan.id)
        self._common_tags = get_provenance_tags() | {
            "data.fingerprint": plan.dataset["fingerprint"],
            "folder": str(path),
            "mlflow.source.name": "pipeline.compare",
        }
        self._parent = RunState(
            name,
            RunStatus.RUNNING,
            tags=self._common_tags | {"state": "running"},
            experiment_tags=self._view.to_comparison_tags(_VIEW_METRICS),
        )
        self._publish_state(PARENT_KEY, self._parent)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            self._publish_state(PARENT_KEY, self._parent.to_unfinished(error))
        self._synchronizer.close()

    def get_url(self) -> str | None:
        """Return the URL of the comparison's saved view, or None if the store was not reached."""
        experiment_id = self._synchronizer.experiment_id
        return self._view.get_url(get_experiment_url(experiment_id)) if experiment_id else None

    def finish_comparison(self, result: ComparisonResult) -> None:
        """Log every cell, and the tables and the report, which must have been written."""
        timestamp = self._directory.csv_file.stat().st_mtime
        for cell in result.cells:
            key = cell.directory.relative_path.as_posix()
            self._publish_state(key, self._create_cell_state(result, cell, timestamp))
        description = format_markdown_table(create_tables(result)[0])
        if len(description) > _MAX_DESCRIPTION_LENGTH:
            description = "The tables are in **report.html**, in Artifacts."
        parent = replace(
            self._parent,
            status=RunStatus.FINISHED,
            tags=self._parent.tags | {"state": "complete", DESCRIPTION_TAG: description},
            artifacts=list(map(Artifact, self._directory.output_files)),
        )
        self._publish_state(PARENT_KEY, parent)

    def _create_cell_state(
        self, result: ComparisonResult, cell: CellResult, timestamp: float
    ) -> RunState:
        rows = [row for row in result.rows if row.cell is cell]
        values = _get_row_metrics(rows[0])
        tags = self._common_tags | {"state": "complete"}
        # A dataset's name may have characters that a metric's name may not.
        for number, row in enumerate(rows[1:], 1):
            tags[f"test_data_{number}"] = row.dataset_name
            values |= {f"test_data_{number}/{k}": v for k, v in _get_row_metrics(row).items()}
        if rows[0].difference:
            tags["verdict"] = rows[0].difference.verdict
        if rows[0].warnings:
            tags["warnings"] = " ".join(rows[0].warnings)
        values |= {
            "trials": cell.trial_count,
            "search_seconds": round(cell.search_seconds),
            "retraining_seconds": round(cell.retraining_seconds),
        }
        params = {key: format_value(value) for key, value in cell.config.to_values().items()}
        return RunState(
            f"{cell.space_name}, {cell.shot}-shot",
            RunStatus.FINISHED,
            params=params | {"space": cell.space_name},
            tags=tags,
            metrics=[MetricPoint(name, value, 0, timestamp) for name, value in values.items()],
            artifacts=[Artifact(cell.directory.get_model_directory(seed)) for seed in cell.seeds],
            child_plan_id=cell.search_plan_id,
        )

    def _publish_state(self, key: str, state: RunState) -> None:
        self._synchronizer.publish(key, state.with_name_tag())


def _get_row_metrics(row: ComparisonRow) -> dict[str, float]:
    values = {
        "test_accuracy": row.accuracy.mean,
        "test_ci95": row.accuracy.episode_ci95,
        "test_class_ci95": row.accuracy.class_ci95,
        "test_seed_ci95": row.accuracy.seed_ci95,
    }
    if row.difference:
        values |= {"test_gain": row.difference.mean, "test_gain_ci95": row.difference.ci95}
    return {name: round(value, 2) for name, value in values.items() if value is not None}
