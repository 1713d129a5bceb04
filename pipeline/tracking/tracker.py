"""The mapping from a search or a training to MLflow runs, with their names, tags and artifacts."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

from fsl_models.plugins import abbreviate_backbone_name
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.planning.run_context import RunContext
from pipeline.prediction.adapted_state import write_model_without_images
from pipeline.reporting import formatting
from pipeline.reporting.html_report import render_report
from pipeline.reporting.leaderboard import build_leaderboard
from pipeline.reporting.markdown import escape_markdown, format_run_description
from pipeline.schemas.result import RunResult, SearchResultData, TrainingResult
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from pipeline.schemas.validation_record import ValidationRecord
from pipeline.tracking.metrics import (
    create_curve_points,
    create_result_points,
    create_trial_points,
    get_finalist_metrics,
    get_parent_metrics,
    get_search_metrics,
    get_test_metrics,
)
from pipeline.tracking.provenance import get_provenance_tags
from pipeline.tracking.run_state import (
    DESCRIPTION_TAG,
    PARENT_KEY,
    Artifact,
    MetricPoint,
    ModelRegistration,
    RunState,
    RunStatus,
)
from pipeline.tracking.run_sync import RunSynchronizer
from pipeline.tracking.saved_view import SavedView
from pipeline.tracking.store import get_experiment_url
from search_spaces import format_value

_STATUS_BY_TRIAL_STATE = {
    TrialState.RUNNING: RunStatus.RUNNING,
    TrialState.COMPLETE: RunStatus.FINISHED,
    # MLflow draws KILLED as a failure, and pruning is a trial's normal end.
    TrialState.STOPPED: RunStatus.FINISHED,
    TrialState.TIMED_OUT: RunStatus.KILLED,
    TrialState.FAILED: RunStatus.FAILED,
    TrialState.DIVERGED: RunStatus.FAILED,
}
_COLOR_TAG = "mlflow.runColor"
_MAX_NAME_LENGTH = 200
_LENGTH_KEYS = ("pretrain.epochs", "train.episodes")


class Tracker:
    """Logs a training as one MLflow run, or a search as a parent run with a child for each trial.

    Use it as a context manager. Its methods do not block. On exit it ends every run that is still
    RUNNING, and waits for the pending writes.
    """

    def __init__(self, run: RunContext) -> None:
        plan, space, output_directory = run.plan, run.plan.space, run.directory.path.resolve()
        self._run = run
        self._synchronizer = RunSynchronizer(plan.id, plan.dataset, run.inputs.dataset.path)
        self._states: dict[str, RunState] = {}
        self._trials: dict[int, TrialRecord] = {}
        self._common_tags = get_provenance_tags() | {
            "data.fingerprint": plan.dataset["fingerprint"],
            "folder": str(output_directory),
            "mlflow.source.name": f"pipeline.{plan.command}",
        }
        name = f"{space.name} {plan.command} ({output_directory.name})"
        if (options := plan.reference_config.eval).is_closed_set:
            image_count = len(run.inputs.dataset.split("train"))
            name += f", {image_count:,} photos in {options.folds} folds"
        self._view = SavedView(run.inputs.request.start_time, name, plan.id)
        parent = RunState(
            name,
            RunStatus.RUNNING,
            params={key: space.describe_key(key) for key in space.reference}
            | {"space": space.name},
            tags=self._common_tags | {"state": TrialState.RUNNING},
            experiment_tags=self._create_view_tags(is_ranked=False),
        )
        self._publish_state(PARENT_KEY, parent)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        for key, state in list(self._states.items()):
            if state.status == RunStatus.RUNNING:
                self._publish_state(key, state.to_unfinished(error if key == PARENT_KEY else None))
        self._synchronizer.close()

    def get_url(self) -> str | None:
        """Return the URL of this run's saved view, or None if the store was never reached."""
        experiment_id = self._synchronizer.experiment_id
        return self._view.get_url(get_experiment_url(experiment_id)) if experiment_id else None

    def log_validations(self, records: Iterable[ValidationRecord]) -> None:
        """Log a training's learning curves. `records` are all of its validations so far."""
        metrics = create_curve_points(records)
        self._publish_state(PARENT_KEY, replace(self._states[PARENT_KEY], metrics=metrics))

    def log_trial(self, trial: TrialRecord) -> None:
        """Create or update the child run of `trial`."""
        self._trials[trial.number] = trial
        self._publish_state(str(trial.number), self._create_trial_state(trial))

    def finish_training(self, result: TrainingResult) -> None:
        """Log a training's scores and files, and register its model."""
        metrics = create_curve_points(map(ValidationRecord.from_json, result["reports"]))
        self._finish_parent(replace(self._states[PARENT_KEY], metrics=metrics), result)

    def finish_search(self, result: SearchResultData) -> None:
        """Log a search's ranking, scores and files, and register its winner.

        Every trial must have been passed to `log_trial`.
        """
        for rank, trial in enumerate(build_leaderboard(self._trials.values(), result), 1):
            self._publish_state(str(trial.number), self._create_ranked_state(trial, rank, result))
        name, tags = self._view.name, {"best_trial": str(result["best"]["number"])}
        if difference := result["difference"]:
            tags["verdict"] = difference["verdict"]
            name += f": {difference['mean']:+.2f}, {formatting.format_state(tags['verdict'])}"
        metrics = create_result_points(result, get_search_metrics(result))
        report = Artifact(
            self._run.directory.report_file, partial(self._write_report_without_images, result)
        )
        parent = _extend_state(self._states[PARENT_KEY], tags, metrics, [report])
        view_tags = self._create_view_tags(is_ranked=True)
        self._finish_parent(replace(parent, name=name, experiment_tags=view_tags), result)

    def _finish_parent(self, state: RunState, result: RunResult) -> None:
        directory, name = self._run.directory, state.name
        tags = {
            "state": TrialState.COMPLETE,
            "protocol": result["protocol"],
            DESCRIPTION_TAG: format_run_description(result, self._run.plan.space),
        }
        # Params cannot change, and hold the plan's estimates of these.
        tags |= {f"best.{key}": format_value(result["best"]["config"][key]) for key in _LENGTH_KEYS}
        if warning := result["best"]["contaminated"]:
            tags["contaminated"], name = warning, f"[contaminated] {name}"
        metrics = create_result_points(result, get_parent_metrics(result))
        artifacts = [self._create_model_artifact(), Artifact(directory.result_file)]
        state = _extend_state(state, tags, metrics, artifacts)
        model = ModelRegistration(directory.best_model_directory, result, self._run.inputs.dataset)
        self._publish_state(
            PARENT_KEY, replace(state, name=name, status=RunStatus.FINISHED, model=model)
        )

    def _create_view_tags(self, *, is_ranked: bool) -> dict[str, str]:
        plan = self._run.plan
        options = plan.reference_config.eval
        metric = options.metric if options.is_closed_set else "accuracy"
        return self._view.to_experiment_tags(plan.space, metric, is_ranked=is_ranked)

    def _create_model_artifact(self) -> Artifact:
        directory = self._run.directory.best_model_directory
        return Artifact(directory, partial(write_model_without_images, directory))

    def _write_report_without_images(self, result: SearchResultData, path: Path) -> None:
        inputs, space, trials = self._run.inputs, self._run.plan.space, list(self._trials.values())
        page = render_report(inputs, space, result, trials, include_images=False)
        path.write_bytes(page.encode(errors="replace"))

    def _create_trial_state(self, trial: TrialRecord, *, is_winner: bool = False) -> RunState:
        tags = self._common_tags | {"trial": str(trial.number), "state": trial.state}
        if is_winner:
            tags[_COLOR_TAG] = formatting.WINNER_COLOR
        elif trial.number == REFERENCE_TRIAL:
            tags[_COLOR_TAG] = formatting.REFERENCE_COLOR
        if trial.config.model.uses_timm_backbone:
            tags["backbone"] = abbreviate_backbone_name(trial.config.model.backbone)
        if trial.attempts:
            tags["hosts"] = ", ".join(dict.fromkeys(attempt.host for attempt in trial.attempts))
        if trial.reason:
            state_name = formatting.format_state(trial.state).capitalize()
            tags["reason"] = trial.reason
            tags[DESCRIPTION_TAG] = escape_markdown(f"{state_name}: {trial.reason}")
        if warning := get_contamination_warning(trial.config, self._run.plan.dataset["name"]):
            tags["contaminated"] = warning
        return RunState(
            self._format_trial_name(trial, is_winner=is_winner, is_contaminated=bool(warning)),
            _STATUS_BY_TRIAL_STATE[trial.state],
            params={key: format_value(value) for key, value in trial.config.to_values().items()},
            tags=tags,
            metrics=create_trial_points(trial),
        )

    def _create_ranked_state(
        self, trial: TrialRecord, rank: int, result: SearchResultData
    ) -> RunState:
        """Return the state of a trial's run once the search has ended."""
        is_winner = trial.number == result["best"]["number"]
        values = {"rank": rank, **get_finalist_metrics(result, trial.number)}
        if milliseconds := result["trials"][trial.number].get("milliseconds_per_image"):
            values["ms_per_image"] = milliseconds
        # A final training's scores and model belong to the parent run, not to the shorter trial.
        winning_trial = result.get("winning_trial")
        if is_winner and winning_trial:
            values |= get_test_metrics(winning_trial["test"])
        elif is_winner:
            values |= get_test_metrics(result["best"]["test"], result["best"]["other_shot"])
        elif trial.number == REFERENCE_TRIAL and result["reference"]:
            values |= get_test_metrics(result["reference"]["test"])
        return _extend_state(
            self._create_trial_state(trial, is_winner=is_winner),
            {"winner": str(is_winner).lower()},
            create_result_points(result, values),
            [self._create_model_artifact()] if is_winner and not winning_trial else [],
        )

    def _format_trial_name(
        self, trial: TrialRecord, *, is_winner: bool, is_contaminated: bool
    ) -> str:
        """Put the labels before the parameters, because MLflow's UI truncates names."""
        has_ended_early = trial.state not in (TrialState.RUNNING, TrialState.COMPLETE)
        conditions = {
            "winner": is_winner,
            "reference": trial.number == REFERENCE_TRIAL,
            formatting.format_state(trial.state): has_ended_early,
            "contaminated": is_contaminated,
        }
        labels = ", ".join(label for label, applies in conditions.items() if applies)
        parameters = formatting.format_parameters(trial.config.to_values(), self._run.plan.space)
        parts = (f"trial {trial.number}", labels and f"({labels})", parameters)
        return " ".join(filter(None, parts))[:_MAX_NAME_LENGTH]

    def _publish_state(self, key: str, state: RunState) -> None:
        upload_images = self._run.inputs.request.upload_images
        self._states[key] = replace(state.with_name_tag(), upload_images=upload_images)
        self._synchronizer.publish(key, self._states[key])


def _extend_state(
    state: RunState,
    tags: dict[str, str],
    metrics: Iterable[MetricPoint] = (),
    artifacts: Iterable[Artifact] = (),
) -> RunState:
    return replace(
        state,
        tags=state.tags | tags,
        metrics=[*state.metrics, *metrics],
        artifacts=[*state.artifacts, *artifacts],
    )
