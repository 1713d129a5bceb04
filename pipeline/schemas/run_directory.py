"""The layout of a run's output directory, and its lock."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.core.atomic_io import PREVIOUS_SUFFIX
from pipeline.core.errors import UserError
from pipeline.core.network_filesystem import LEASE_SECONDS, lock_across_hosts

PLAN_FILE = "plan.json"


class RunDirectory:
    """The paths inside `--out`. `path` is as the user typed it, and the others are absolute."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Each Tune trial has its own working directory.
        root = path.resolve()
        self.plan_file = root / PLAN_FILE
        self.study_database = root / "study.db"
        self.study_location_file = root / "study.json"
        self.pretrained_directory = root / "pretrained"
        self.checkpoint_directory = root / "checkpoints"
        self.best_model_directory = root / "best"
        self.grid_directory = root / "grid"
        self.result_file = root / "result.json"
        self.report_file = root / "report.html"
        self.suspect_labels_file = root / "suspect_labels.csv"

    def get_checkpoint_path(self, trial_number: int, seed: int) -> Path:
        """Return the path of a trial's latest checkpoint for one training seed."""
        return self.checkpoint_directory / f"trial-{trial_number}-seed-{seed}.pt"

    def prune_checkpoints(self, kept_trials: Collection[int]) -> None:
        """Delete the checkpoints of all trials whose numbers are not in `kept_trials`."""
        for path in self.checkpoint_directory.glob("trial-*-seed-*"):
            if int(path.name.split("-")[1]) not in kept_trials:
                path.unlink(missing_ok=True)

    def delete_fallback_checkpoints(self, trial_numbers: Collection[int]) -> None:
        """Delete the second-latest checkpoints of trials whose latest ones were verified."""
        for number in trial_numbers:
            for path in self.checkpoint_directory.glob(f"trial-{number}-seed-*{PREVIOUS_SUFFIX}"):
                path.unlink()

    def delete_pretraining_checkpoints(self) -> None:
        """Delete pre-training's checkpoints, and keep the finished backbones."""
        for pattern in ("*.pt", f"*.pt{PREVIOUS_SUFFIX}"):
            for path in self.pretrained_directory.glob(pattern):
                path.unlink()

    def delete_plan(self) -> None:
        """Delete the study and then the plan, so that the next command plans the run again."""
        for path in (self.study_location_file, self.study_database, self.plan_file):
            path.unlink(missing_ok=True)

    def has_training_output(self) -> bool:
        """Return whether any training has been saved here."""
        outputs = (self.checkpoint_directory, self.pretrained_directory, self.result_file)
        return any(path.exists() for path in outputs)

    def is_complete(self) -> bool:
        """Return whether the run finished. result.json is the last file that a run writes."""
        return self.result_file.exists() and self.best_model_directory.exists()

    def check_unused(self) -> None:
        """Raise UserError if a new run would overwrite an existing file."""
        for path in vars(self).values():
            if path is not self.path and path.exists():
                raise UserError(f"{path} would be overwritten. Pass a different --out.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and lock it, or raise UserError if another run holds the lock."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path / ".lock", blocking=False))
                # Long enough to take over the lease of a job that was killed on another host.
                stack.enter_context(lock_across_hosts(self.path / ".lease", 1.25 * LEASE_SECONDS))
            except Timeout as error:
                raise UserError(
                    f"another run is using {self.path}. Wait, or pass a different --out."
                ) from error
            except OSError as error:
                raise UserError(
                    f"cannot write to {self.path} ({error.strerror}). Pass a different --out."
                ) from error
            yield
