"""When a training run is validated, and what each validation records."""

from dataclasses import dataclass
from typing import Self

from pipeline.schemas.result import ValidationEntry

MAX_RESOURCE = 9
"""ASHA's resource at the end of training. With 9, its rungs at 1/9 and 1/3 are integers."""
# The end of training, then ASHA's rungs.
_STEPS_BY_PRIORITY = (9, 3, 1, 5, 7)
VALIDATION_STEPS = tuple(sorted(_STEPS_BY_PRIORITY))
"""The resource steps at which a trial is validated."""


@dataclass(frozen=True)
class ValidationRecord:
    """One validation during training."""

    episode: int
    resource_step: int
    """Training progress, from 1 to `MAX_RESOURCE`."""
    score: float
    """The validation accuracy of the weights that the run would keep at this point."""
    metrics: dict[str, float]
    seconds: float
    """Spent on training and validation since the previous record."""
    timestamp: float

    def to_json(self) -> ValidationEntry:
        """Serialize for checkpoints, the study and result.json."""
        return {
            "episode": self.episode,
            "ninths": self.resource_step,
            "score": self.score,
            "metrics": self.metrics,
            "seconds": self.seconds,
            "time": self.timestamp,
        }

    @classmethod
    def from_json(cls, stored: ValidationEntry) -> Self:
        """Invert `to_json`."""
        return cls(
            episode=stored["episode"],
            resource_step=stored["ninths"],
            score=stored["score"],
            metrics=stored["metrics"],
            seconds=stored["seconds"],
            timestamp=stored["time"],
        )


def get_validation_steps(count: int | None) -> list[int]:
    """Return `count` of `VALIDATION_STEPS`, or all for None. The end and the rungs come first."""
    return sorted(_STEPS_BY_PRIORITY[:count])
