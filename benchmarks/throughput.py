"""Throughput comparisons between implementations, printed as Markdown tables."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.workload_process import WorkloadError, WorkloadProcess
from data_prep.images.worker_pool import count_usable_cores
from pipeline.schemas.config import Config

IMPLEMENTATION_TITLES = {
    "eager": "Ours, eager",
    "captured": "Ours, CUDA graph",
    "fused": "Ours, graph and fused kernels",
    "plain": "Plain",
    "tuned": "Plain with bf16",
    "expert": "Expert",
    "easyfsl": "easyfsl",
}
OUR_IMPLEMENTATIONS = ("eager", "captured", "fused")
_WARMUP_FRACTION = 0.5


def format_number(value: float) -> str:
    """Format with at least three significant digits and no exponent."""
    return f"{value:,.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}"


def format_cells(
    rates: Mapping[str, float],
    implementations: Sequence[str],
    format_rate: Callable[[float], str] = format_number,
) -> list[str]:
    """Format each rate, followed for a baseline by the speedup of our fastest implementation."""
    our_rate = max((rates[name] for name in OUR_IMPLEMENTATIONS if name in rates), default=None)

    def format_cell(name: str) -> str:
        if name not in rates:
            return "not measured"
        if name in OUR_IMPLEMENTATIONS or our_rate is None:
            return format_rate(rates[name])
        return f"{format_rate(rates[name])} ({our_rate / rates[name]:.2f}x)"

    return list(map(format_cell, implementations))


@dataclass
class ThroughputBenchmark:
    """Measures workloads on the images in `image_directory`. A failed workload is skipped."""

    image_directory: Path
    round_count: int
    """Each result is the median of this many measurements."""
    measurement_seconds: float
    timeout_seconds: float
    """For creating a workload, and for each warm-up and measurement."""
    errors: list[WorkloadError] = field(default_factory=list)

    def compare_implementations(
        self, stage: str, config: Config, implementations: Sequence[str]
    ) -> dict[str, float]:
        """Return the items per second of each implementation that did not fail.

        They start concurrently, and are then measured alone and in round-robin order, so that
        a temporary slowdown of the machine does not affect only one of them.
        """
        with ExitStack() as stack:
            processes = {
                name: stack.enter_context(
                    WorkloadProcess(stage, name, config, self.image_directory)
                )
                for name in implementations
            }
            rates: dict[str, list[float]] = {}
            deadline = self._get_deadline()
            for name, process in processes.items():
                try:
                    process.receive_response(deadline)
                    rates[name] = []
                except WorkloadError as error:
                    self._record_error(error)
            for _ in range(self.round_count):
                for name in list(rates):
                    try:
                        rates[name].append(self._measure_total_rate([processes[name]]))
                    except WorkloadError as error:
                        self._record_error(error)
                        del rates[name]
        return {name: median(values) for name, values in rates.items()}

    def print_concurrency_table(
        self, config: Config, implementations: Sequence[str], process_counts: Sequence[int]
    ) -> None:
        """Print the total training throughput of processes that share the cores and one GPU."""
        print_table_header("Total episodes/s, by number of processes", *map(str, process_counts))
        for name in implementations:
            try:
                rates = self._measure_concurrency(config, name, process_counts)
                print_table_row(IMPLEMENTATION_TITLES[name], *map(format_number, rates))
            except WorkloadError as error:
                self._record_error(error)

    def _measure_concurrency(
        self, config: Config, implementation: str, process_counts: Sequence[int]
    ) -> list[float]:
        with ExitStack() as stack:
            processes = [
                stack.enter_context(
                    WorkloadProcess("training", implementation, config, self.image_directory)
                )
                for _ in range(max(process_counts))
            ]
            self._receive_responses(processes)
            return [
                median(
                    self._measure_total_rate(processes[:count], count_usable_cores() // count)
                    for _ in range(self.round_count)
                )
                for count in process_counts
            ]

    def _measure_total_rate(
        self, processes: Sequence[WorkloadProcess], thread_count: int = 0
    ) -> float:
        """Warm up all `processes`, and then measure them over the same interval."""
        for process in processes:
            warmup_seconds = _WARMUP_FRACTION * self.measurement_seconds
            process.send_request("warm_up", warmup_seconds, thread_count)
        self._receive_responses(processes)
        for process in processes:
            process.send_request("measure", self.measurement_seconds, thread_count)
        return sum(self._receive_responses(processes))

    def _receive_responses(self, processes: Sequence[WorkloadProcess]) -> list[float]:
        deadline = self._get_deadline()
        return [process.receive_response(deadline) for process in processes]

    def _get_deadline(self) -> float:
        return time.monotonic() + self.timeout_seconds

    def _record_error(self, error: WorkloadError) -> None:
        print(f"error: {error}", file=sys.stderr, flush=True)
        self.errors.append(error)
