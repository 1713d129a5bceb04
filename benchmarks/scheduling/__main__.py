"""Measure the driver's overhead, with trials that only sleep but use the real Tune and MLflow."""

import argparse
import os
import tempfile
from contextlib import chdir

from benchmarks.subprocesses import get_child_environment
from pipeline.distributed.environment import configure_ray_environment
from pipeline.tracking.environment import configure_mlflow_environment


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling", description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--concurrency", type=int, default=32, help="concurrent trials")
    parser.add_argument("--seconds", type=float, default=0.9, help="duration of an unpruned trial")
    parser.add_argument("--no-baseline", action="store_true", help="skip stock Ray Tune")
    arguments = parser.parse_args()
    if arguments.trials < 10:
        parser.error(f"--trials must be at least 10, got {arguments.trials}")
    if arguments.trials < arguments.concurrency:
        parser.error(f"--trials must be at least --concurrency, which is {arguments.concurrency}")
    # Ray's workers inherit this environment, and the driver must not use a shared store either.
    environment = get_child_environment()
    os.environ.clear()
    os.environ.update(environment)
    configure_mlflow_environment()
    configure_ray_environment(joins_cluster=False)
    from benchmarks.scheduling.driver import measure_driver_overhead

    with tempfile.TemporaryDirectory() as temp_directory, chdir(temp_directory):
        measure_driver_overhead(
            arguments.trials,
            arguments.concurrency,
            arguments.seconds,
            with_baseline=not arguments.no_baseline,
        )


if __name__ == "__main__":
    main()
