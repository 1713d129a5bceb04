"""Compare `pipeline.predict` with a plain PyTorch script: start-up time, throughput and memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.configs import create_config, save_untrained_model
from benchmarks.image_directories import SMALL_SHAPES, generate_images
from benchmarks.markdown import print_table_header, print_table_row

SMALL_RESOLUTION = (84, 84)
CAMERA_RESOLUTION = (4032, 3024)

# A child's peak memory starts at the size of its parent, so this small process is the parent.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


class Measurement(NamedTuple):
    seconds: float
    peak_gigabytes: float
    """The peak resident memory of the command's largest process."""


def write_query_images(directory: Path, resolution: tuple[int, int], count: int) -> Path:
    """Write `count` hard links to one JPEG that compresses like a photo. Return `directory`."""
    rng, (width, height) = np.random.default_rng(0), resolution
    gradients = Image.fromarray(rng.integers(20, 236, (12, 16, 3), np.uint8)).resize(resolution)
    noise = rng.integers(0, 12, (height, width, 1), np.uint8)
    directory.mkdir()
    Image.fromarray(np.asarray(gradients) // 8 * 7 + noise).save(directory / "0.jpg", quality=85)
    for index in range(1, count):
        (directory / f"{index}.jpg").hardlink_to(directory / "0.jpg")
    return directory


def measure_prediction(arguments: Sequence[str], query_directory: Path) -> Measurement:
    """Run `python -m ARGUMENTS QUERY_DIRECTORY`, and check that it prints a row for each image."""
    command = [sys.executable, "-m", *arguments, str(query_directory)]
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *command], capture_output=True, check=True
    )
    elapsed_seconds = time.perf_counter() - start_time
    _header, *rows = process.stdout.splitlines()
    assert len(rows) == len(list(query_directory.iterdir()))
    return Measurement(elapsed_seconds, int(process.stderr.split()[-1]) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("--small", type=int, default=2000, help="number of 84x84 images")
    parser.add_argument("--large", type=int, default=60, help="number of 4032x3024 images")
    parser.add_argument("--repeats", type=int, default=3, help="measurements for each median")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        os.environ["FEWSHOT_CACHE"] = str(temp_directory / "cache")
        images = generate_images(temp_directory / "generated", SMALL_SHAPES | {"test": (5, 5)})
        model, support = temp_directory / "model", images / "test"
        save_untrained_model(create_config(images, "lmpnet"), images, model)
        query_directories = [
            write_query_images(temp_directory / "single", SMALL_RESOLUTION, 1),
            write_query_images(temp_directory / "small", SMALL_RESOLUTION, arguments.small),
            write_query_images(temp_directory / "large", CAMERA_RESOLUTION, arguments.large),
        ]
        commands = {
            "`pipeline.predict`": ["pipeline.predict", str(model), "--support", str(support)],
            "Plain PyTorch": ["benchmarks.baselines.predict", str(model), str(support)],
        }
        print_table_header(
            "", "One image, s", "84x84, images/s", "4032x3024, images/s", "Peak memory, GB"
        )
        for title, command in commands.items():
            measurements = [
                [measure_prediction(command, directory) for _ in range(arguments.repeats)]
                for directory in query_directories
            ]
            startup_seconds, small_seconds, large_seconds = (
                median(run.seconds for run in runs) for runs in measurements
            )
            print_table_row(
                title,
                f"{startup_seconds:.2f}",
                f"{arguments.small / (small_seconds - startup_seconds):,.0f}",
                f"{arguments.large / (large_seconds - startup_seconds):,.0f}",
                f"{max(run.peak_gigabytes for runs in measurements for run in runs):.2f}",
            )


if __name__ == "__main__":
    main()
