"""Compare training, pre-training and test throughput with baselines, and time the start-up.

Exits with status 1 if an implementation fails or times out.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import data_prep
from benchmarks.configs import (
    create_config,
    prepare_evaluation_command,
    with_fixed_size_pretraining,
)
from benchmarks.image_directories import SMALL_SHAPES, generate_images
from benchmarks.implementations import WORKLOAD_FACTORIES
from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.throughput import (
    IMPLEMENTATION_TITLES,
    OUR_IMPLEMENTATIONS,
    ThroughputBenchmark,
    format_cells,
    format_number,
)
from data_prep.images.worker_pool import count_usable_cores
from pipeline.core.devices import select_device, uses_bf16
from pipeline.schemas.config import Config

# By name: the row's title, the space and its overrides.
MODELS = {
    "lmpnet": ("LMPNet Conv-4", "lmpnet", ""),
    "protonet": ("ProtoNet Conv-4", "protonet", ""),
    "layerwise": (
        "Layerwise",
        "layerwise",
        "model.fusion=probabilities model.projection=0 model.distance=squared",
    ),
    "resnet12": ("LMPNet ResNet-12", "lmpnet", "model.backbone=resnet12"),
    "1-shot": ("LMPNet Conv-4, 1-shot", "lmpnet", "train.shot=1"),
    "20-way": ("LMPNet Conv-4, 20-way, 28 px crops", "lmpnet", "train.way=20 train.size=28"),
}
PRETRAINING_MODELS = {"lmpnet": "Conv-4", "resnet12": "ResNet-12"}
TABLES = ("training", "concurrency", "pretraining", "test", "startup")
_DEFAULT_IMPLEMENTATIONS = {
    "cpu": ["eager", "plain", "tuned"],
    "cuda": ["eager", "captured", "fused", "plain", "expert"],
}
_PROCESS_COUNTS = (1, 2, 4, 8)


def measure_command_seconds(arguments: Sequence[str], expected_status: int = 0) -> float:
    """Return the wall time of `python -m ARGUMENTS`, or raise RuntimeError on another status."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    if process.returncode != expected_status:
        raise RuntimeError(f"{arguments} exited with {process.returncode}:\n{process.stderr}")
    return time.perf_counter() - start_time


class TablePrinter:
    """Measures and prints each of `TABLES`, for the parsed command-line `arguments`."""

    def __init__(self, arguments: argparse.Namespace, temp_directory: Path) -> None:
        self._arguments, self._temp_directory = arguments, temp_directory
        default_implementations = _DEFAULT_IMPLEMENTATIONS[select_device().type]
        self._implementations: list[str] = arguments.implementations or default_implementations
        self.benchmark = ThroughputBenchmark(
            arguments.data, arguments.rounds, arguments.seconds, arguments.timeout
        )

    def _create_config(self, model_name: str, *overrides: str) -> Config:
        _, space_name, model_overrides = MODELS[model_name]
        all_overrides = [*model_overrides.split(), *overrides, *self._arguments.overrides]
        return create_config(self._arguments.data, space_name, all_overrides)

    def _print_header(self, title: str, implementations: Sequence[str]) -> None:
        print_table_header(title, *(IMPLEMENTATION_TITLES[name] for name in implementations))

    def print_training_table(self) -> None:
        """Print episodes per second. easyfsl, if it is installed, has only ProtoNet."""
        has_easyfsl = "protonet" in self._arguments.models and find_spec("easyfsl")
        with_easyfsl = [*self._implementations, *(["easyfsl"] if has_easyfsl else [])]
        self._print_header("Training episodes/s", with_easyfsl)
        for model_name in self._arguments.models:
            config = self._create_config(model_name)
            implementations = with_easyfsl if model_name == "protonet" else self._implementations
            rates = self.benchmark.compare_implementations("training", config, implementations)
            print_table_row(MODELS[model_name][0], *format_cells(rates, with_easyfsl))

    def print_concurrency_table(self) -> None:
        """Print the total LMPNet Conv-4 episodes per second of concurrent processes."""
        self.benchmark.print_concurrency_table(
            self._create_config("lmpnet"),
            [name for name in self._implementations if name in OUR_IMPLEMENTATIONS],
            [count for count in _PROCESS_COUNTS if count <= count_usable_cores()],
        )

    def print_pretraining_table(self) -> None:
        """Print images per second, at the final crop size."""
        implementations = self._implementations
        self._print_header("Pre-training images/s", implementations)
        for model_name, backbone_title in PRETRAINING_MODELS.items():
            if model_name not in self._arguments.models:
                continue
            config = with_fixed_size_pretraining(self._create_config(model_name))
            rates = self.benchmark.compare_implementations("pretraining", config, implementations)
            title = f"{backbone_title}, {config.pretrain.batch} crops of {config.pretrain.size} px"
            print_table_row(title, *format_cells(rates, implementations))

    def print_test_table(self) -> None:
        """Print the seconds of a test, and those of the whole `pipeline.evaluate` command."""
        episode_count = self._arguments.test_episodes
        implementations = [n for n in self._implementations if n in WORKLOAD_FACTORIES["test"]]
        config = self._create_config("lmpnet", f"eval.test_episodes={episode_count}")
        self._print_header(f"Seconds for {episode_count:,} test episodes", implementations)
        rates = self.benchmark.compare_implementations("test", config, implementations)
        cells = format_cells(rates, implementations, lambda r: format_number(episode_count / r))
        print_table_row("LMPNet Conv-4 (plain is extrapolated)", *cells)
        command = prepare_evaluation_command(config, self._arguments.data, self._temp_directory)
        seconds = median(measure_command_seconds(command) for _ in range(self._arguments.rounds))
        print(f"\nThe whole `pipeline.evaluate` command takes {format_number(seconds)} s.")

    def print_startup_table(self) -> None:
        """Print the time until `pipeline.search` shows its help, or rejects its arguments."""
        print_table_header("`pipeline.search`", "Seconds")
        for arguments, status in ((["--help"], 0), (["--space", "unknown"], 2)):
            seconds = measure_command_seconds(["pipeline.search", *arguments], status)
            print_table_row(f"`{' '.join(arguments)}`", format_number(seconds))


def create_parser() -> argparse.ArgumentParser:
    """Return the command-line parser."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="{train,val,test}/CLASS/*.jpg (default: generated images)")
    add("--size", type=int, default=84, help="height and width of the generated images")
    add("--classes", type=int, default=20, help="generated test classes, of 600 images each")
    add("--only", nargs="+", choices=TABLES, default=TABLES, help="the tables to print")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add(
        "--implementations",
        nargs="+",
        choices=[name for name in IMPLEMENTATION_TITLES if name != "easyfsl"],
        help=f"default: {_DEFAULT_IMPLEMENTATIONS}",
    )
    add("--set", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE")
    add("--test-episodes", type=int, default=10_000)
    add("--rounds", type=int, default=3, help="measurements for each median")
    add("--seconds", type=float, default=3, help="minimum duration of a measurement")
    add("--timeout", type=float, default=900, help="seconds for each setup and measurement")
    return parser


def main() -> None:
    arguments = create_parser().parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        if not arguments.data:
            os.environ["FEWSHOT_CACHE"] = temp_directory
            shapes = SMALL_SHAPES | {"test": (arguments.classes, 600)}
            arguments.data = generate_images(
                Path(temp_directory, "generated"), shapes, arguments.size
            )
        dataset, device = data_prep.load(arguments.data), select_device()
        print(
            f"Data: {dataset.name}. Device: {device}, with {count_usable_cores()} CPU cores. Ours "
            f"runs in {'bf16' if uses_bf16('auto', device) else 'fp32'} by default. Parentheses "
            "give the speedup of our fastest column over a baseline."
        )
        printer = TablePrinter(arguments, Path(temp_directory))
        for table in arguments.only:
            getattr(printer, f"print_{table}_table")()
    sys.exit(1 if printer.benchmark.errors else 0)


if __name__ == "__main__":
    main()
