"""A trial that sleeps instead of training. Workers import this module, and so not torch."""

import os
import random
import tempfile
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from ray import tune

from pipeline.schemas.trial import TrialAttempt
from pipeline.schemas.validation_record import MAX_RESOURCE, VALIDATION_STEPS, ValidationRecord
from pipeline.tuning.trainable import Message, make_start_message, make_validation_message


@dataclass(frozen=True)
class StartupBarrier:
    """Holds the first trials until every worker has started, so that imports are not measured."""

    directory: Path
    worker_count: int

    @classmethod
    def create(cls, worker_count: int) -> Self:
        """Return a barrier with a new directory in the working directory."""
        return cls(Path(tempfile.mkdtemp(dir=Path.cwd())), worker_count)

    def wait_for_workers(self) -> None:
        """Register this process, and block until `worker_count` have registered."""
        (self.directory / str(os.getpid())).touch()
        while len(list(self.directory.iterdir())) < self.worker_count:
            time.sleep(0.1)


@dataclass(frozen=True)
class SleepingTask:
    """A `TrialTask` whose score is `base_score` plus its resource step."""

    base_score: float
    total_seconds: float
    barrier: StartupBarrier

    def iter_messages(self) -> Generator[Message, None, None]:
        # The process id stands for the host, so that the driver can count distinct workers.
        attempt = TrialAttempt(
            host=str(os.getpid()), node_id="", start_episode=0, used_fallback_checkpoint=False
        )
        yield make_start_message(attempt)
        yield from map(make_validation_message, self.iter_validations())

    def iter_validations(self) -> Iterator[ValidationRecord]:
        """Sleep until each validation, and yield its record."""
        self.barrier.wait_for_workers()
        for previous_step, step in pairwise((0, *VALIDATION_STEPS)):
            sleep_seconds = self.total_seconds * (step - previous_step) / MAX_RESOURCE
            time.sleep(sleep_seconds)
            score = self.base_score + step
            yield ValidationRecord(
                episode=step,
                resource_step=step,
                score=score,
                metrics={"train_loss": 1 / step, "val_accuracy": score},
                seconds=sleep_seconds,
                timestamp=time.time(),
            )


def report_to_tune(total_seconds: float, barrier: StartupBarrier, config: dict[str, Any]) -> None:
    """Run a `SleepingTask` as a function trainable of stock Tune."""
    task = SleepingTask(random.Random(repr(config)).uniform(40, 80), total_seconds, barrier)
    for record in task.iter_validations():
        slept_seconds = total_seconds * record.resource_step / MAX_RESOURCE
        values = {"resource_step": record.resource_step, "slept_seconds": slept_seconds}
        tune.report(record.metrics | values | {"score": record.score})
