"""The parsed command line of `pipeline.search` or `pipeline.train`."""

from dataclasses import dataclass, field
from pathlib import Path

DEMO_DATASET = "glyphs"


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """The command's options. None means that the planner chooses the value."""

    command: str
    """`search` or `train`."""
    start_time: float
    space: str
    data: str | None = None
    output_directory: Path | None = None
    time_limit: float | None = None
    """`--time`, in seconds."""
    overrides: list[str] = field(default_factory=list)
    """The `KEY=VALUE` arguments of `--set`."""
    device: str | None = None
    upload_images: bool = False
    trials: int | None = None
    final_seeds: int | None = None
    gpus_per_trial: float | None = None
    cpus_per_trial: int | None = None

    @property
    def is_search(self) -> bool:
        return self.command == "search"
