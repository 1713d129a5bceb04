"""Describe the machine, and create the image directory and the shards that the other parts use."""

import argparse
import platform
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import data_prep
from benchmarks.image_directories import (
    MINIIMAGENET_SHAPES,
    SMALL_SHAPES,
    export_images,
    generate_images,
)
from data_prep.images.worker_pool import count_usable_cores

_PACKAGES = ("torch", "torchvision", "triton", "numpy", "ray", "optuna", "mlflow")
_SPLIT_NAMES = ("train", "val", "test")
_TINY_IMAGE_SIZE = 28


def print_machine_description() -> None:
    """Print the CPU count, the GPUs and the package versions as a Markdown list."""
    print(f"- Python {platform.python_version()}, {count_usable_cores()} CPU cores")
    versions = dict.fromkeys(_PACKAGES, "not installed")
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    print(f"- {', '.join(f'{name} {number}' for name, number in versions.items())}")
    if shutil.which("nvidia-smi"):
        query = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        process = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True)
        for line in process.stdout.splitlines():
            print(f"- GPU, memory and driver: {line}")


def create_image_directory(directory: Path, data: str | None, *, is_tiny: bool) -> None:
    """Create `directory`/{train,val,test}/CLASS/*, which the plain baseline requires."""
    if data is None and is_tiny:
        generate_images(directory, SMALL_SHAPES, _TINY_IMAGE_SIZE)
    elif data is None:
        generate_images(directory, MINIIMAGENET_SHAPES)
    elif all(any(Path(data, name).glob("*/*.*")) for name in _SPLIT_NAMES):
        directory.symlink_to(data)
    else:
        dataset = data_prep.load(data)
        export_images(dataset.resized(dataset.default_size), directory, _SPLIT_NAMES, ".jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path, help="the directory to create")
    parser.add_argument("--data", help="default: generated JPEGs, as many as miniImageNet has")
    parser.add_argument("--tiny", action="store_true", help="generate few, small images")
    arguments = parser.parse_args()
    print_machine_description()
    create_image_directory(arguments.image_directory, arguments.data, is_tiny=arguments.tiny)
    dataset = data_prep.load(arguments.image_directory)
    dataset = dataset.resized(dataset.default_size)
    print(f"- Data: {arguments.data or 'generated JPEGs'}, {dataset.size} px")
    for split in map(dataset.split, _SPLIT_NAMES):
        print(f"  - {split.name}: {len(split):,} images of {len(split.classes)} classes")


if __name__ == "__main__":
    main()
