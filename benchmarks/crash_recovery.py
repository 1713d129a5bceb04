"""Measure the work that a search loses when it receives SIGKILL repeatedly, at random times.

Two of every three kills include all of Ray's processes, and the third only the driver. An
uninterrupted search of one trial provides the expected weights of the reference.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from benchmarks.run_stores import open_mlflow_store, read_study
from benchmarks.subprocesses import get_child_environment
from pipeline.models.factory import StateDict
from pipeline.schemas.result import read_result
from pipeline.schemas.run_directory import RunDirectory
from pipeline.schemas.trial import REFERENCE_TRIAL, TrialRecord, TrialState
from pipeline.training.checkpoint import read_checkpoint

StudySnapshot = dict[int, TrialRecord]
"""The trials by number."""


class Stage(NamedTuple):
    """A stage of the search, during which it is killed."""

    name: str
    start_pattern: str
    """Matches the log line at which the stage starts, or any line of a later stage."""
    max_delay_seconds: float
    kill_fraction: float


_OVERRIDES = (
    *("model.backbone=conv4_pooled", "model.width=8", "pretrain.epochs=1", "train.episodes=90"),
    *("train.way=5", "train.shot=2", "train.query=2"),
    *("eval.episodes=20", "eval.pool=600", "eval.test_episodes=600"),
)
_TRIAL_END_PATTERN = r"left\] Trial (\d+)"
_FINAL_STAGE_PATTERN = "Scoring the finalists|is complete"
_STAGES = (
    Stage("start-up", "", 20, 0.2),
    Stage("Ray start-up", f"Starting trials|{_FINAL_STAGE_PATTERN}", 8, 0.1),
    Stage("trials", f"{_TRIAL_END_PATTERN}|{_FINAL_STAGE_PATTERN}", 3, 0.45),
    Stage("final evaluation", _FINAL_STAGE_PATTERN, 10, 0.25),
)
_ORPHAN_TIMEOUT_SECONDS = 30


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


class SearchProcess:
    """A `pipeline.search` command that can be killed and started again."""

    def __init__(self, working_directory: Path, trial_count: int) -> None:
        working_directory.mkdir()
        self.working_directory = working_directory
        self.run_directory = RunDirectory(working_directory / "out")
        self.stderr = ""
        """The log of all starts."""
        self._command = [
            *(sys.executable, "-m", "pipeline.search", "--space=protonet", "--out=out"),
            *("--device=cpu", "--cpus-per-trial=1", f"--trials={trial_count}"),
            *(f"--set={override}" for override in _OVERRIDES),
        ]

    def start(self) -> None:
        """Start or resume the search."""
        self._driver = subprocess.Popen(
            self._command,
            cwd=self.working_directory,
            env=get_child_environment(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )

    def wait_for_line(self, pattern: str) -> None:
        """Read the log until a line matches `pattern`, or the log ends."""
        assert self._driver.stderr
        line = ""
        while not re.search(pattern, line) and (line := self._driver.stderr.readline()):
            self.stderr += line

    def wait_for_exit(self) -> None:
        """Read the rest of the log. Exit this program if the search reported an error."""
        assert self._driver.stderr
        self.stderr += self._driver.stderr.read()
        if self._driver.wait() > 0:
            sys.exit(f"The search failed:\n{self.stderr[-3000:]}")

    def kill(self, *, include_ray: bool) -> int | None:
        """Send SIGKILL, and return the number of orphans, or None if the search had exited."""
        if self._driver.poll() is not None:
            self.wait_for_exit()
            return None
        descendants = psutil.Process(self._driver.pid).children(recursive=True)
        self._driver.kill()
        for process in descendants if include_ray else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.time() + _ORPHAN_TIMEOUT_SECONDS
        while (orphans := list(filter(_is_running, descendants))) and time.time() < deadline:
            time.sleep(0.2)
        for process in orphans:
            process.kill()
        self.wait_for_exit()
        return len(orphans)

    def read_trials(self) -> StudySnapshot:
        """Return the latest record of each trial."""
        return {record.number: record for _, record in read_study(self.run_directory)}

    def read_reference_weights(self) -> StateDict:
        """Return the last weights of the reference trial."""
        path = self.run_directory.get_checkpoint_path(REFERENCE_TRIAL, seed=0)
        return read_checkpoint(path).module_state


def _count_states(trials: StudySnapshot) -> dict[str, int]:
    return dict(Counter(trial.state.value for trial in trials.values()))


def kill_repeatedly(
    search: SearchProcess, kill_count: int, rng: random.Random
) -> list[StudySnapshot]:
    """Start and kill `search` about `kill_count` times, and return the study after each kill."""
    snapshots: list[StudySnapshot] = []
    for stage in _STAGES:
        stage_kill_count = round(stage.kill_fraction * kill_count)
        delays = [rng.uniform(0, stage.max_delay_seconds) for _ in range(stage_kill_count)]
        # Shortest first, since the stage may complete before a late kill.
        for delay in sorted(delays):
            include_ray = len(snapshots) % 3 < 2
            while True:
                search.start()
                search.wait_for_line(stage.start_pattern)
                time.sleep(delay)
                if (orphan_count := search.kill(include_ray=include_ray)) is not None:
                    break
                delay /= 2
            snapshots.append(search.read_trials())
            print(
                f"Kill {len(snapshots)} ({'all processes' if include_ray else 'driver only'}), "
                f"{delay:.1f} s into {stage.name}: {orphan_count} orphaned processes; "
                f"trials {_count_states(snapshots[-1])}",
                file=sys.stderr,
            )
    return snapshots


def summarize_recovery(
    search: SearchProcess, snapshots: list[StudySnapshot], expected_weights: StateDict
) -> dict[str, object]:
    """Compare the completed `search` with its `snapshots`, and return the results by label."""
    final_trials = search.read_trials()
    earlier_trials = [trial for snapshot in snapshots for trial in snapshot.values()]
    changed_numbers = {
        trial.number
        for trial in earlier_trials
        if trial.state != TrialState.RUNNING and final_trials.get(trial.number) != trial
    }
    # By trial and attempt: the last validated episode minus the episode of the next restart.
    repeated_episodes = {
        (trial.number, len(trial.attempts)): max(
            0, trial.validations[-1].episode - later_attempts[0].start_episode
        )
        for trial in earlier_trials
        if trial.validations
        and (later_attempts := final_trials[trial.number].attempts[len(trial.attempts) :])
    }
    end_counts = Counter(re.findall(_TRIAL_END_PATTERN, search.stderr))
    client = open_mlflow_store(search.working_directory)
    runs = client.search_runs([entry.experiment_id for entry in client.search_experiments()])
    histories = [client.get_metric_history(run.info.run_id, "val_accuracy") for run in runs]
    weights = search.read_reference_weights()
    return {
        "kills": len(snapshots),
        "trials": _count_states(final_trials),
        "finished trials lost or changed": len(changed_numbers),
        "trials that finished twice": sum(count > 1 for count in end_counts.values()),
        "trial restarts after a validation": len(repeated_episodes),
        "validated episodes that were repeated": sum(repeated_episodes.values()),
        "MLflow runs, including the parent": len(runs),
        "MLflow runs still RUNNING": sum(run.info.status == "RUNNING" for run in runs),
        "validations in the study": sum(len(trial.validations) for trial in final_trials.values()),
        "validations in MLflow": sum(map(len, histories)),
        "test evaluations": read_result(search.run_directory.result_file)["test_looks"],
        "reference weights match uninterrupted": all(
            torch.equal(weights[name], expected) for name, expected in expected_weights.items()
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.crash_recovery", description=__doc__
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0, help="seed of the kill times")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        interrupted = SearchProcess(Path(temp_directory, "interrupted"), arguments.trials)
        snapshots = kill_repeatedly(interrupted, arguments.kills, random.Random(arguments.seed))
        uninterrupted = SearchProcess(Path(temp_directory, "uninterrupted"), trial_count=1)
        for search in (interrupted, uninterrupted):
            search.start()
            search.wait_for_exit()
        summary = summarize_recovery(interrupted, snapshots, uninterrupted.read_reference_weights())
    for label, value in summary.items():
        print(f"{label:<40}{value}")


if __name__ == "__main__":
    main()
