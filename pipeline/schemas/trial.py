"""The record of a trial, which the study stores and which tracking and reporting read."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from pipeline.schemas.config import Config
from pipeline.schemas.result import AttemptEntry, TrialEntry
from pipeline.schemas.validation_record import ValidationRecord

REFERENCE_TRIAL = 0
"""The number of the trial that runs the space's reference configuration."""


class TrialState(StrEnum):
    """docs/search.md defines each state."""

    RUNNING = "running"
    COMPLETE = "complete"
    STOPPED = "stopped"
    TIMED_OUT = "timed_out"
    DIVERGED = "diverged"
    FAILED = "failed"


@dataclass(frozen=True)
class TrialAttempt:
    """One start or restart of a trial on a worker."""

    host: str
    node_id: str
    """A prefix of Ray's node id."""
    start_episode: int
    """The episode of the checkpoint that was loaded, or 0."""
    used_fallback_checkpoint: bool
    """Whether the latest checkpoint was corrupt."""
    device: str = ""
    """The device that the trial really trained on. Empty in the first release's records."""

    def to_json(self) -> AttemptEntry:
        """Serialize for the study and result.json."""
        return {
            "host": self.host,
            "node": self.node_id,
            "episode": self.start_episode,
            "fell_back": self.used_fallback_checkpoint,
            "device": self.device,
        }

    @classmethod
    def from_json(cls, stored: AttemptEntry) -> Self:
        """Invert `to_json`."""
        return cls(
            stored["host"],
            stored["node"],
            stored["episode"],
            stored["fell_back"],
            stored.get("device", ""),
        )


@dataclass
class TrialRecord:
    """A trial's configuration and everything that has happened to it."""

    number: int
    config: Config
    state: TrialState = TrialState.RUNNING
    reason: str = ""
    """Why the trial failed, diverged or timed out."""
    validations: list[ValidationRecord] = field(default_factory=list)
    attempts: list[TrialAttempt] = field(default_factory=list)

    @property
    def score(self) -> float | None:
        """The best validation accuracy. None for a failed or diverged trial, which cannot win."""
        has_failed = self.state in (TrialState.DIVERGED, TrialState.FAILED)
        return self.validations[-1].score if self.validations and not has_failed else None

    @property
    def seconds(self) -> float:
        """The time spent on training and validation."""
        return sum(validation.seconds for validation in self.validations)

    def to_json(self) -> dict[str, Any]:
        """Serialize for the Optuna study."""
        return {
            "number": self.number,
            "config": self.config.to_values(),
            "state": self.state.value,
            "reason": self.reason,
            "reports": [validation.to_json() for validation in self.validations],
            "starts": [attempt.to_json() for attempt in self.attempts],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(
            number=stored["number"],
            config=Config.from_values(stored["config"]),
            state=TrialState(stored["state"]),
            reason=stored["reason"],
            validations=list(map(ValidationRecord.from_json, stored["reports"])),
            attempts=list(map(TrialAttempt.from_json, stored["starts"])),
        )

    def to_result_entry(self) -> TrialEntry:
        """Summarize for the `trials` list of result.json."""
        return {
            "number": self.number,
            "state": self.state.value,
            "reason": self.reason,
            "score": self.score,
            "episodes": self.validations[-1].episode if self.validations else 0,
            "seconds": self.seconds,
            "starts": [attempt.to_json() for attempt in self.attempts],
            "config": self.config.to_values(),
        }
