"""Tune's trainable, and the messages that a trial sends to the driver. Imports no torch."""

import json
from collections.abc import Generator
from typing import Any, Protocol

from ray import tune

from pipeline.schemas.trial import TrialAttempt, TrialState
from pipeline.schemas.validation_record import MAX_RESOURCE, ValidationRecord

Message = dict[str, Any]
"""A Tune result. Nested records are JSON strings, because Tune flattens dictionaries."""


class TrialTask(Protocol):
    """The work of one trial."""

    def iter_messages(self) -> Generator[Message, None, None]:
        """Yield a start message, then one per validation, or else an end, failure or abort one."""


def make_start_message(attempt: TrialAttempt) -> Message:
    """Report that a worker has started or resumed the trial."""
    return {"attempt": json.dumps(attempt.to_json())}


def make_validation_message(record: ValidationRecord) -> Message:
    """Report a validation. The last one also ends the trial."""
    message = {
        "validation": json.dumps(record.to_json()),
        "score": record.score,
        "resource_step": record.resource_step,
    }
    is_last = record.resource_step == MAX_RESOURCE
    return message | (make_end_message(TrialState.COMPLETE) if is_last else {})


def make_end_message(state: TrialState, reason: str = "") -> Message:
    """End the trial in `state`."""
    return {"done": True, "state": state.value, "reason": reason}


def make_failure_message(reason: str, *, is_out_of_memory: bool) -> Message:
    """Announce that the trial is about to raise an exception, so that Tune replaces its process.

    A message with `done` would let Tune reuse the process, whose CUDA context may be unusable.
    """
    return {"state": TrialState.FAILED.value, "reason": reason, "out_of_memory": is_out_of_memory}


def make_abort_message(reason: str) -> Message:
    """Abort the search, for an error that would also affect every other trial."""
    return {"done": True, "abort": reason}


class TrialActor(tune.Trainable):
    """Runs the `TrialTask` in `config["task"]`. Tune reuses the process for later trials."""

    def setup(self, config: dict[str, Any]) -> None:
        self._messages = config["task"].iter_messages()
        # Otherwise Tune sends the config back with every result.
        self.config = {}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def step(self) -> Message:
        message: Message = next(self._messages)
        return message

    def cleanup(self) -> None:
        self._messages.close()
