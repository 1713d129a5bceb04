"""Running a searcher's trials in the driver, if they take far less time than starting Ray."""

import socket
from collections.abc import Generator
from dataclasses import dataclass
from itertools import count

import torch
from ray.tune.search import Searcher

from pipeline.core.devices import describe_device
from pipeline.schemas.trial import TrialAttempt
from pipeline.training.job import TrainingJob
from pipeline.training.protocols import create_trainer
from pipeline.tuning.searcher import SearchAborted, StudySearcher
from pipeline.tuning.trainable import Message, make_start_message, make_validation_message
from pipeline.tuning.training_task import make_error_message


@dataclass(frozen=True)
class DriverTask:
    """The `TrialTask` that validates a job without training steps, on the driver's CPUs."""

    job: TrainingJob

    def iter_messages(self) -> Generator[Message, None, None]:
        device = torch.device("cpu")
        try:
            trainer = create_trainer(self.job, device)
            attempt = TrialAttempt(
                host=socket.gethostname(),
                node_id="driver",
                start_episode=0,
                used_fallback_checkpoint=trainer.used_fallback_checkpoint,
                device=describe_device(device),
            )
            yield make_start_message(attempt)
            yield from map(make_validation_message, trainer.iter_validations())
        except Exception as error:
            yield make_error_message(error)


def run_trials_in_driver(searcher: StudySearcher) -> None:
    """Run trials one at a time until `searcher` is finished. Each has only one validation."""
    try:
        for trial_id in map(str, count()):
            if (suggestion := searcher.suggest(trial_id)) == Searcher.FINISHED:
                return
            for message in suggestion["task"].iter_messages():
                searcher.on_trial_result(trial_id, message)
            searcher.on_trial_complete(trial_id, message)
    except SearchAborted as aborted:
        raise aborted.error from aborted.error.__cause__
