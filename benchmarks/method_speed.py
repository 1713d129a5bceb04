"""Time every method's training and test episodes beside a plain implementation, at two sizes.

It needs the `benchmark` extra, and an otherwise idle machine. Episodes are 5-way 5-shot with 15
queries. Our test episode is the mean of a whole test, which embeds each image once.
"""

import argparse
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.baselines import methods as plain
from benchmarks.configs import create_config
from benchmarks.implementations import create_test_workload, create_training_workload
from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.methods import METHODS
from benchmarks.timing import measure_throughput, warm_up_workload
from fsl_models import get_head_entry
from pipeline.core.devices import select_device
from pipeline.core.disposable_process import DisposableProcess
from pipeline.schemas.config import Config

_FACTORIES = {
    "ours": (create_training_workload, create_test_workload),
    "plain": (plain.create_training_workload, plain.create_test_workload),
}
# Without an embedding cache, a longer test has the same time per episode.
_MAX_UNCACHED_EPISODES = 10


def create_method_config(method: str, size: int, arguments: argparse.Namespace) -> Config:
    """Return the reference of `method`, a space name and optional overrides, at `size` pixels."""
    space_name, *overrides = method.split()
    config = create_config(arguments.data, space_name, overrides)
    entry, episode_count = get_head_entry(config.model.head), arguments.test_episodes
    if entry.adapts_backbone:
        episode_count = min(episode_count, _MAX_UNCACHED_EPISODES)
    values = {"data.size": size, "train.size": size, "eval.test_episodes": episode_count}
    # A frozen backbone would leave most methods with nothing to train.
    is_frozen = config.model.frozen and entry.modulates_backbone
    return config.with_values(values | {"model.frozen": is_frozen})


def measure_episodes(
    implementation: str, config: Config, data: Path, seconds: float
) -> list[float]:
    """Return the milliseconds per training episode and per test episode of one implementation."""
    device, milliseconds = select_device(), []
    for create_workload in _FACTORIES[implementation]:
        workload = create_workload(config, data, device)
        warm_up_workload(workload, device, seconds / 5)
        milliseconds.append(1000 / measure_throughput(workload, device, seconds))
    return milliseconds


def print_method_row(
    method: str, size: int, arguments: argparse.Namespace, processes: dict[str, DisposableProcess]
) -> None:
    """Measure each implementation in its own one of `processes`, one after the other."""
    config = create_method_config(method, size, arguments)
    timings = [
        process.submit(measure_episodes, name, config, arguments.data, arguments.seconds).result()
        for name, process in processes.items()
    ]
    cells = []
    for our_time, plain_time in zip(*timings, strict=True):
        cells += [f"{our_time:.1f}", f"{plain_time:.1f} ({plain_time / our_time:.1f}x)"]
    print_table_row(f"`{method}`", str(size), plain.get_implementation_name(config), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.method_speed", description=__doc__)
    add = parser.add_argument
    add("methods", nargs="*", default=METHODS, metavar="'SPACE [KEY=VALUE]...'")
    add("--data", type=Path, required=True, help="photos, as {train,val,test}/CLASS/*.jpg")
    add("--sizes", nargs="+", type=int, default=[28, 84], help="image sizes, in pixels")
    add("--seconds", type=float, default=5, help="the minimum duration of each measurement")
    add("--test-episodes", type=int, default=2000)
    arguments = parser.parse_args()
    print_table_header(
        "Method", "Pixels", "Plain head", "Training, ms", "Plain", "Test, ms", "Plain"
    )
    with ExitStack() as stack:
        # Separate processes, because ours configures the allocator.
        processes = {name: stack.enter_context(closing(DisposableProcess())) for name in _FACTORIES}
        for method in arguments.methods:
            for size in arguments.sizes:
                print_method_row(method, size, arguments, processes)


if __name__ == "__main__":
    main()
