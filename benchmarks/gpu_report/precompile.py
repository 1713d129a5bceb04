"""Compile the expert baselines concurrently, so that the timed parts load them from the cache."""

import argparse
import time
from contextlib import ExitStack

from benchmarks.configs import add_workload_arguments, create_stage_config
from benchmarks.workload_process import WorkloadProcess

_BACKBONES_BY_STAGE = {
    "training": ("conv4", "resnet12"),
    "pretraining": ("conv4", "resnet12"),
    "test": ("conv4",),
}
# The report's own timeout for this part is shorter.
_TIMEOUT_SECONDS = 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=_BACKBONES_BY_STAGE)
    add_workload_arguments(parser)
    arguments = parser.parse_args()
    start_time, processes = time.monotonic(), {}
    with ExitStack() as stack:
        for stage in arguments.stages:
            for backbone in _BACKBONES_BY_STAGE[stage]:
                config = create_stage_config(arguments, stage, backbone)
                process = WorkloadProcess(stage, "expert", config, arguments.data)
                processes[f"{stage}, {backbone}"] = stack.enter_context(process)
        for description, process in processes.items():
            process.receive_response(start_time + _TIMEOUT_SECONDS)
            print(f"- {description}: compiled within {time.monotonic() - start_time:.0f} s")


if __name__ == "__main__":
    main()
