"""Profile LMPNet's training steps and test episodes: the top GPU kernels and the launch counts.

Without a GPU, it lists ATen operators by CPU time instead of kernels.
"""

import argparse
from collections import Counter, defaultdict

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.configs import add_workload_arguments, create_stage_config
from benchmarks.implementations import WORKLOAD_FACTORIES
from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.timing import (
    Workload,
    measure_throughput,
    synchronize_device,
    warm_up_workload,
)
from pipeline.core.devices import select_device

# The stage, backbone and implementation. Capture is last, since its failure can disable CUDA.
_PROFILES = (
    ("test", "conv4", "eager"),
    ("training", "conv4", "captured"),
    ("training", "conv4", "fused"),
    ("training", "resnet12", "fused"),
)
_TRAINING_STEP_COUNT = 5
# The profiler's post-processing is slow, so a test is profiled on fewer episodes.
_MAX_TEST_EPISODES = 500
_TIMING_SECONDS = 0.3
_MAX_NAME_LENGTH = 150
_LAUNCH_CALL_NAMES = ("LaunchKernel", "GraphLaunch", "Memcpy", "Memset", "Synchronize")


def _shorten_kernel_name(name: str) -> str:
    for namespace in ("void ", "at::native::", "(anonymous namespace)::", "c10::"):
        name = name.replace(namespace, "")
    return name[:_MAX_NAME_LENGTH].replace("|", "/")


def print_profile(workload: Workload, device: torch.device, step_count: int, top: int) -> None:
    """Profile `step_count` steps. Print the totals and the `top` kernels, per episode."""
    is_gpu = device.type == "cuda"
    warm_up_workload(workload, device, _TIMING_SECONDS)
    wall_microseconds = 1e6 / measure_throughput(workload, device, _TIMING_SECONDS)
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if is_gpu else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        for _ in range(step_count):
            workload.run_step()
        synchronize_device(device)
    episode_count = step_count * workload.items_per_step
    durations: defaultdict[str, list[float]] = defaultdict(list)
    api_call_counts: Counter[str] = Counter()
    for event in profiler.events():
        if event.device_type.name == "CUDA":
            durations[event.name].append(event.time_range.elapsed_us())
        elif not is_gpu:
            durations[event.name].append(event.self_cpu_time_total)
        elif event.name.startswith("cu") and any(n in event.name for n in _LAUNCH_CALL_NAMES):
            api_call_counts[event.name] += 1
    if not durations:
        raise RuntimeError("torch.profiler recorded no GPU kernel. Check that CUPTI is available.")
    total_microseconds = sum(map(sum, durations.values()))
    print(
        f"Per episode: {wall_microseconds:,.0f} µs of wall time without the profiler, and "
        f"{sum(map(len, durations.values())) / episode_count:,.1f} "
        f"{'kernels and copies' if is_gpu else 'CPU operators'} that run for "
        f"{total_microseconds / episode_count:,.0f} µs."
    )
    if api_call_counts:
        counts = (f"{name} {n / episode_count:,.2f}" for name, n in api_call_counts.most_common())
        print(f"CUDA API calls per episode: {', '.join(counts)}.")
    print_table_header("Time", "µs per episode", "Calls per episode", "Name")
    for name, values in sorted(durations.items(), key=lambda item: -sum(item[1]))[:top]:
        print_table_row(
            f"{sum(values) / total_microseconds:.1%}",
            f"{sum(values) / episode_count:,.1f}",
            f"{len(values) / episode_count:,.2f}",
            f"`{_shorten_kernel_name(name)}`",
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kernel_profile", description=__doc__
    )
    add_workload_arguments(parser)
    parser.add_argument("--top", type=int, default=15, help="kernels in each table")
    arguments = parser.parse_args()
    arguments.test_episodes = min(arguments.test_episodes, _MAX_TEST_EPISODES)
    device = select_device()
    for stage, backbone, implementation in _PROFILES:
        size = f", {arguments.test_episodes} episodes with embedding" if stage == "test" else ""
        print(f"\n### {stage.capitalize()}: {backbone}, {implementation}{size}\n", flush=True)
        config = create_stage_config(arguments, stage, backbone)
        workload = WORKLOAD_FACTORIES[stage][implementation](config, arguments.data, device)
        step_count = _TRAINING_STEP_COUNT if stage == "training" else 1
        print_profile(workload, device, step_count, arguments.top)


if __name__ == "__main__":
    main()
