"""The prediction time of each trial's pretrained backbone, for the report."""

from pipeline.planning.feature_costs import PredictionTimer
from pipeline.planning.run_context import RunContext
from pipeline.schemas.config import Config
from pipeline.schemas.result import SearchResultData
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialState


def add_prediction_times(run: RunContext, result: SearchResultData) -> None:
    """Set `milliseconds_per_image` in each complete trial that has a pretrained backbone."""
    reference = run.plan.reference_config
    if not reference.model.uses_timm_backbone or reference.model.uses_legacy_timm_backbone:
        return
    timer = PredictionTimer(run.executor, run.create_job(REFERENCE_TRIAL, reference))
    for trial in result["trials"]:
        if trial["state"] == TrialState.COMPLETE:
            config = Config.from_values(trial["config"])
            trial["milliseconds_per_image"] = timer.measure_milliseconds(config)
