"""Measure the peak memory of `pipeline.evaluate`, on a test split of tieredImageNet's size."""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.configs import create_config, prepare_evaluation_command
from benchmarks.image_directories import SMALL_SHAPES, generate_images

_POLL_INTERVAL_SECONDS = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.evaluation_memory", description=__doc__
    )
    parser.add_argument("--classes", type=int, default=160)
    parser.add_argument("--images-per-class", type=int, default=1288)
    parser.add_argument("--episodes", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["FEWSHOT_CACHE"] = temp_directory
        shapes = SMALL_SHAPES | {"test": (arguments.classes, arguments.images_per_class)}
        image_directory = generate_images(Path(temp_directory, "generated"), shapes)
        overrides = [f"eval.test_episodes={arguments.episodes}"]
        config = create_config(image_directory, "lmpnet", overrides)
        command = prepare_evaluation_command(config, image_directory, Path(temp_directory))
        process = psutil.Popen([sys.executable, "-m", *command])
        peak_private_bytes = peak_shared_bytes = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak_private_bytes = max(peak_private_bytes, memory.rss - memory.shared)
                peak_shared_bytes = max(peak_shared_bytes, memory.shared)
            time.sleep(_POLL_INTERVAL_SECONDS)
    print(f"Test images: {arguments.classes * arguments.images_per_class:,}")
    print(f"Peak private memory: {peak_private_bytes / 1e9:.2f} GB")
    print(f"Peak mapped files (shared and evictable): {peak_shared_bytes / 1e9:.2f} GB")
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
