"""Measure the throughput and memory use of `data_prep` on generated JPEG files.

    python -m benchmarks.data_prep_speed           # compare with torchvision's ImageFolder
    python -m benchmarks.data_prep_speed --scale   # time and memory, up to 779,000 images

Exits with status 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from data_prep.images.worker_pool import count_usable_cores

STORED_SIZE = 84
SMALL_RESOLUTION = (STORED_SIZE, STORED_SIZE)
CAMERA_RESOLUTION = (4032, 3024)
TIERED_IMAGENET_IMAGES, TIERED_IMAGENET_CLASSES = 779_000, 608
MAX_MEMORY_BYTES = 2e9

# Each implementation runs in a new process. Its imports are not timed.
TIMED_SCRIPT_TEMPLATE = """\
import sys, time
{imports}
start_time = time.perf_counter()
{body}
print(time.perf_counter() - start_time)
"""
DATA_PREP_SCRIPT = TIMED_SCRIPT_TEMPLATE.format(
    imports="import data_prep.api, data_prep.builder, data_prep.sources.detect",
    body=f"data_prep.prepare(sys.argv[1], sys.argv[2], size={STORED_SIZE})",
)
IMAGE_FOLDER_SCRIPT = TIMED_SCRIPT_TEMPLATE.format(
    imports="from torch.utils.data import DataLoader\nfrom torchvision import datasets, transforms",
    body=f"""\
transform = transforms.Compose([transforms.Resize({SMALL_RESOLUTION}), transforms.PILToTensor()])
dataset = datasets.ImageFolder(sys.argv[1], transform)
worker_count = {count_usable_cores()}
batch_size = min(256, len(dataset) // (8 * worker_count))
for _ in DataLoader(dataset, batch_size, num_workers=worker_count, multiprocessing_context="fork"):
    pass""",
)


def write_photos(
    root: Path, resolution: tuple[int, int], class_count: int, indices: Sequence[int]
) -> None:
    """Write JPEGs of smooth color with fine noise, which compress about as photographs do."""
    width, height = resolution
    noise = np.random.default_rng(0).integers(0, 16, (height, width, 3), np.uint8)
    for index in indices:
        coarse_pixels = np.random.default_rng(index).integers(0, 240, (9, 12, 3), np.uint8)
        smooth_image = Image.fromarray(coarse_pixels).resize(resolution, Image.Resampling.BILINEAR)
        path = root / f"class{index % class_count:03d}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(smooth_image) + noise).save(path, quality=90)


def generate_source(
    work_directory: Path, image_count: int, resolution: tuple[int, int], class_count: int
) -> Path:
    """Return a directory of generated class directories, reusing one from an earlier run."""
    root = work_directory / f"{image_count}-{resolution[0]}px"
    if not root.exists():
        staging_directory = work_directory / "staging"
        shutil.rmtree(staging_directory, ignore_errors=True)
        core_count = count_usable_cores()
        index_ranges = [range(start, image_count, core_count) for start in range(core_count)]
        write_range = partial(write_photos, staging_directory, resolution, class_count)
        with ProcessPoolExecutor() as pool:
            list(pool.map(write_range, index_ranges))
        staging_directory.rename(root)
        os.sync()
    return root


def run_timed_script(script: str, source: Path, track_memory: bool = False) -> tuple[float, int]:
    """Return the script's elapsed seconds, and its peak resident bytes if `track_memory` is set."""
    peak_bytes = 0
    with tempfile.TemporaryDirectory(dir=source.parent) as temp_directory:
        command = [sys.executable, "-c", script, str(source), f"{temp_directory}/out"]
        environment = os.environ | {"FEWSHOT_CACHE": temp_directory}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            while track_memory and process.poll() is None:
                peak_bytes = max(peak_bytes, get_resident_bytes(process.pid))
                time.sleep(0.2)
            return float(process.communicate()[0]), peak_bytes


def get_resident_bytes(pid: int) -> int:
    """Return the RSS of a process plus its children's. Shared pages are counted once for each."""
    try:
        parent = psutil.Process(pid)
        return sum(process.memory_info().rss for process in [parent, *parent.children()])
    except psutil.NoSuchProcess:
        return 0


def compare_with_image_folder(work_directory: Path, repeat_count: int) -> bool:
    """Print both throughputs for large and small files, and return whether the targets are met."""
    targets_met = True
    for image_count, resolution, target_ratio in (
        (200, CAMERA_RESOLUTION, 3),
        (30_000, SMALL_RESOLUTION, 1),
    ):
        source = generate_source(work_directory, image_count, resolution, 20)
        kilobytes = statistics.mean(path.stat().st_size for path in source.glob("*/*")) / 1000
        throughputs = [
            [
                image_count / run_timed_script(script, source)[0]
                for script in (DATA_PREP_SCRIPT, IMAGE_FOLDER_SCRIPT)
            ]
            for _ in range(repeat_count)
        ]
        throughput, baseline_throughput = np.median(throughputs, axis=0)
        ratio = throughput / baseline_throughput
        print(
            f"{image_count:,} files, {resolution[0]}x{resolution[1]}, {kilobytes:,.0f} kB: "
            f"data_prep {throughput:,.0f}/s, ImageFolder {baseline_throughput:,.0f}/s, "
            f"ratio {ratio:.2f} (target {target_ratio})"
        )
        targets_met &= bool(ratio >= target_ratio)
    return targets_met


def measure_scaling(work_directory: Path, image_counts: list[int]) -> bool:
    """Print time and peak memory for each dataset size, and return whether memory is in bounds."""
    targets_met = True
    for count in image_counts:
        source = generate_source(work_directory, count, SMALL_RESOLUTION, TIERED_IMAGENET_CLASSES)
        seconds, peak_bytes = run_timed_script(DATA_PREP_SCRIPT, source, track_memory=True)
        print(
            f"{count:,} files: {seconds:.0f} s, {count / seconds:,.0f}/s, {peak_bytes / 1e9:.2f} GB"
        )
        targets_met &= peak_bytes < MAX_MEMORY_BYTES
    return targets_met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--scale", type=int, nargs="*", metavar="IMAGES", help="image counts; needs 25 GB of disk"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse generated files")
    arguments = parser.parse_args()
    print(f"{count_usable_cores()} cores")
    with tempfile.TemporaryDirectory() as temp_directory:
        work_directory = arguments.keep or Path(temp_directory)
        if arguments.scale is None:
            targets_met = compare_with_image_folder(work_directory, arguments.repeats)
        else:
            default_counts = [TIERED_IMAGENET_IMAGES // 10, TIERED_IMAGENET_IMAGES]
            targets_met = measure_scaling(work_directory, arguments.scale or default_counts)
    return 0 if targets_met else 1


if __name__ == "__main__":
    sys.exit(main())
