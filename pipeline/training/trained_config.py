"""The configuration that reproduces a finished job, whose lengths may have been adjusted."""

import json

from safetensors import safe_open

from pipeline.schemas.config import Config
from pipeline.training.checkpoint import read_checkpoint
from pipeline.training.job import TrainingJob
from pipeline.training.pretrainer import TRAINED_VALUES_FIELD
from pipeline.training.step_schedule import get_segment_lengths


def read_trained_config(job: TrainingJob) -> Config:
    """Return `job.config`, with the lengths that its timed stages really had."""
    values = {}
    if job.config.pretrain.epochs:
        with safe_open(job.pretrained_path, "pt") as file:
            values = json.loads((file.metadata() or {}).get(TRAINED_VALUES_FIELD, "{}"))
    if schedule_state := read_checkpoint(job.checkpoint_path).schedule_state:
        milestones = schedule_state["milestones"]
        values["train.episodes"] = milestones[-1]
        values["train.segment_steps"] = get_segment_lengths(milestones)
    return job.config.with_values(values)
