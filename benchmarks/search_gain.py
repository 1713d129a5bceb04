"""Measure what `pipeline.search` gains over `pipeline.train`, for the same time.

Each command starts from an empty cache and writes one file to --out, so repeating this command
resumes it. Every decision is made on validation classes, and each model is tested once.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.subprocesses import get_child_environment
from pipeline.cli import parse_duration
from pipeline.core.atomic_io import read_versioned_json, write_versioned_json
from search_spaces import list_shipped_spaces

FORMAT_VERSION = 1
VARIANTS = ("train", "search", "poor-reference", "baseline")
_POOR_LR_FACTOR = 1 / 20
_TEST_EPISODES = 1000


def write_poor_space(path: Path) -> None:
    """Write `lmpnet` with a reference whose learning rate is 20 times too low."""
    space = yaml.safe_load(list_shipped_spaces()["lmpnet"].read_text())
    poor_lr = space["reference"]["train.lr"] = _POOR_LR_FACTOR * space["reference"]["train.lr"]
    space["search"]["train.lr"]["log"][0] = poor_lr
    path.write_text(yaml.safe_dump(space, sort_keys=False))


def run_variant(arguments: argparse.Namespace, variant: str, seed: int) -> dict[str, Any]:
    """Run one whole command, and return its test accuracy, duration and winning configuration."""
    with tempfile.TemporaryDirectory() as directory:
        space, environment = "lmpnet", get_child_environment() | {"FEWSHOT_CACHE": directory}
        if variant == "poor-reference":
            write_poor_space(Path(directory, space := "poor.yaml"))
        elif variant == "baseline":
            environment["PYTHONPATH"] = str(arguments.baseline_checkout.resolve())
        overrides = [f"seed={seed}", f"eval.test_episodes={_TEST_EPISODES}", *arguments.overrides]
        command = [sys.executable, "-m", f"pipeline.{'train' if variant == 'train' else 'search'}"]
        command += [f"--space={space}", f"--data={arguments.data.resolve()}", "--out=out"]
        command += [f"--time={arguments.time:g}s", *(f"--set={value}" for value in overrides)]
        start_time = time.time()
        subprocess.run(command, cwd=directory, env=environment, stdout=sys.stderr, check=True)
        seconds = time.time() - start_time
        result = json.loads(Path(directory, "out/result.json").read_text())
    return {
        "accuracy": result["best"]["test"]["accuracy"],
        "ci95": result["best"]["test"]["ci95"],
        "seconds": seconds,
        "trials": len(result.get("trials", [])),
        "config": result["best"]["config"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search_gain", description=__doc__)
    add = parser.add_argument
    add("--data", required=True, type=Path, help="raw images")
    add("--out", required=True, type=Path, help="use one directory for each dataset and task")
    add("--time", type=parse_duration, default=600, help="of each command (default: 10m)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--variants", nargs="+", choices=VARIANTS, default=VARIANTS[:3])
    add("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    add("--baseline-checkout", type=Path, help="the release whose search `baseline` runs")
    arguments = parser.parse_args()
    if "baseline" in arguments.variants and not arguments.baseline_checkout:
        parser.error("the variant baseline needs --baseline-checkout")

    print_table_header("Variant", "Seed", "Test accuracy", "Minus the first", "Time used", "Trials")
    for seed in arguments.seeds:
        accuracies = []
        for variant in arguments.variants:
            path = arguments.out / f"{variant}-{arguments.time:g}s-seed{seed}.json"
            if not path.exists():
                write_versioned_json(path, FORMAT_VERSION, run_variant(arguments, variant, seed))
            outcome = read_versioned_json(path, FORMAT_VERSION)
            accuracies.append(outcome["accuracy"])
            print_table_row(
                variant,
                seed,
                f"{outcome['accuracy']:.2f} ±{outcome['ci95']:.2f}",
                f"{outcome['accuracy'] - accuracies[0]:+.2f}",
                f"{outcome['seconds'] / arguments.time:.0%}",
                outcome["trials"],
            )


if __name__ == "__main__":
    main()
