"""A search of sleeping trials, with the driver's time recorded at intervals."""

import math
import random
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.scheduling.sleeping_task import SleepingTask, StartupBarrier
from benchmarks.scheduling.stock_tune import run_stock_search
from pipeline.core.progress import Progress
from pipeline.distributed.ray_executor import LocalRayExecutor
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.run_context import open_run
from pipeline.schemas.request import RunRequest
from pipeline.schemas.resources import ResourceAllocation
from pipeline.schemas.trial import TrialRecord, TrialState
from pipeline.tracking.store import open_experiment
from pipeline.tracking.tracker import Tracker
from pipeline.tuning.limits import SearchSchedule, TrialLimits
from pipeline.tuning.runner import run_trials
from pipeline.tuning.searcher import StudySearcher
from pipeline.tuning.study import Study
from pipeline.tuning.study_storage import StudyStorage
from pipeline.workflows.search_callbacks import TrialCallbacks
from search_spaces import Space

_INTERVAL_COUNT = 5


class Counters(NamedTuple):
    """Cumulative values at one moment of the search."""

    finished_trials: int
    wall_seconds: float
    main_thread_cpu_seconds: float
    process_cpu_seconds: float
    trial_seconds: float


class CounterRecorder:
    """Records `Counters` at the first event, and after each fifth of `trial_count` trials."""

    def __init__(self, trial_count: int) -> None:
        self._trial_count, self._interval = trial_count, max(1, trial_count // _INTERVAL_COUNT)
        self._finished_trials, self._trial_seconds = 0, 0.0
        self.samples: list[Counters] = []

    def record_event(self, finished_trial_seconds: float | None) -> None:
        """Count an event: the end of a trial that slept this long, or any other if None."""
        is_due = not self.samples
        if finished_trial_seconds is not None:
            self._finished_trials += 1
            self._trial_seconds += finished_trial_seconds
            count = self._finished_trials
            is_due |= count % self._interval == 0 or count == self._trial_count
        if is_due:
            self.add_sample()

    def add_sample(self) -> None:
        """Append the current counters."""
        clocks = time.time(), time.thread_time(), time.process_time()
        self.samples.append(Counters(self._finished_trials, *clocks, self._trial_seconds))


def _print_intervals(samples: Sequence[Counters], concurrency: int) -> None:
    print_table_header(
        "Trials",
        "Trials/s",
        "Worker utilization",
        "Main thread CPU per trial",
        "Process CPU per trial (includes MLflow)",
    )
    # The total omits the first interval, which is a warm-up.
    for start, end in [*pairwise(samples[:-1]), (samples[1], samples[-1])]:
        trial_count, wall_seconds, main_thread_seconds, process_seconds, trial_seconds = (
            after - before for before, after in zip(start, end, strict=True)
        )
        print_table_row(
            f"{start.finished_trials} to {end.finished_trials}",
            f"{trial_count / wall_seconds:.1f}",
            f"{trial_seconds / wall_seconds / concurrency:.0%}",
            f"{1000 * main_thread_seconds / trial_count:.0f} ms",
            f"{1000 * process_seconds / trial_count:.0f} ms",
        )


def measure_driver_overhead(
    trial_count: int, concurrency: int, trial_seconds: float, *, with_baseline: bool
) -> None:
    """Run the search and then its baseline in the current directory, and print their rates."""
    settings = trial_count, concurrency, trial_seconds
    print("This project; the last row includes the last writes to MLflow:\n")
    space, samples = _run_search(*settings)
    _print_intervals(samples, concurrency)
    if with_baseline:
        print("\nStock Tune with MLflowLoggerCallback:\n")
        recorder = CounterRecorder(trial_count)
        run_stock_search(space, *settings, recorder.record_event)
        _print_intervals([*recorder.samples, recorder.samples[-1]], concurrency)
        ratio = _compute_rate(samples) / _compute_rate(recorder.samples)
        print(f"\nThis project runs {ratio:.1f} times as many trials per second.")


def _compute_rate(samples: Sequence[Counters]) -> float:
    start, end = samples[1], samples[-1]
    return (end.finished_trials - start.finished_trials) / (end.wall_seconds - start.wall_seconds)


def _run_search(
    trial_count: int, concurrency: int, trial_seconds: float
) -> tuple[Space, list[Counters]]:
    """Return the searched space and the samples, of which the last follows MLflow's last write."""
    recorder, barrier = CounterRecorder(trial_count), StartupBarrier.create(concurrency)

    def on_trial_change(trial: TrialRecord) -> None:
        callbacks.on_trial_change(trial)
        if trial.validations:
            recorder.record_event(None if trial.state == TrialState.RUNNING else trial.seconds)

    def create_task(trial: TrialRecord, deadline: float) -> SleepingTask:
        return SleepingTask(random.Random(trial.number).uniform(40, 80), trial_seconds, barrier)

    request = RunRequest(
        command="search", start_time=time.time(), space="lmpnet", trials=trial_count, device="cpu"
    )
    allocation = ResourceAllocation(
        cpus_per_node=concurrency,
        gpus_per_node=0,
        cpus_per_trial=1,
        gpus_per_trial=0,
        max_concurrent_trials=concurrency,
        max_trials_per_node=concurrency,
    )
    executor = LocalRayExecutor(allocation)
    with closing(executor), open_run(resolve_inputs(request), executor) as run:
        study = Study(StudyStorage(run.directory, run.plan.id), run.plan.space)
        schedule = SearchSchedule(run, study, needs_pretraining=False)
        with Tracker(run) as tracker:
            progress = Progress(time.time(), time.time())
            callbacks = TrialCallbacks(run, study, schedule, tracker, progress)
            limits = TrialLimits(trial_count, math.inf, trial_seconds)
            searcher = StudySearcher(study, limits, create_task, on_trial_change)
            run_trials(executor, searcher, callbacks.on_heartbeat)
        recorder.add_sample()
    client, experiment_id = open_experiment(run.plan.dataset["name"])
    runs = client.search_runs([experiment_id], "status = 'FINISHED'", max_results=trial_count + 1)
    assert len(runs) == trial_count, f"{len(runs)} of {trial_count} trials finished in MLflow"
    return run.plan.space, recorder.samples
