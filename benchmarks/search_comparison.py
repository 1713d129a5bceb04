"""Measure how soon `pipeline.search` reaches the score of a standard 20-minute Tune search.

Each search runs in a new process and writes one file to --out, so repeating the command resumes
it. Every search's best model is scored on the same validation episodes, which no search used.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import data_prep
from benchmarks.image_directories import export_images
from benchmarks.subprocesses import get_child_environment
from fsl_models.interface import FewShotModel
from pipeline.core.atomic_io import read_versioned_json, write_versioned_json
from pipeline.core.devices import select_device
from pipeline.distributed.environment import configure_ray_environment
from pipeline.evaluation.scores import score_split
from pipeline.models.factory import create_model
from pipeline.models.serialization import load_network
from pipeline.planning.inputs import resolve_inputs
from pipeline.schemas.config import Config
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.schemas.request import RunRequest
from pipeline.schemas.run_directory import RunDirectory
from pipeline.tracking.environment import configure_mlflow_environment

SearchOutcome = dict[str, float]
"""The `score`, the wall time in `seconds` and the number of `trials`."""

FORMAT_VERSION = 1
BASELINES = ("stock", "recipe")
_TIME_LIMITS_IN_MINUTES = (1, 2, 3, 4, 6, 10, 20)
_COMPARISON_SEED = 2027
_COMPARISON_EPISODES = 1000
_INVALID_INPUT_STATUS = 2


def compute_comparison_score(model: FewShotModel, config: Config, data: str) -> float:
    """Return the accuracy on the validation episodes that are reserved for this comparison."""
    split = data_prep.load(data).resized(config.data.size).split("val")
    options = replace(config.eval, seed=_COMPARISON_SEED)
    return score_split(model, split, options, _COMPARISON_EPISODES).mean


def run_baseline(arguments: argparse.Namespace, baseline: str, seed: int) -> SearchOutcome:
    """Run one of `BASELINES`.

    `stock` trains the paper's model with AdamW, on full-size episodes of the test's shape.
    `recipe` uses this project's defaults: Muon, centering, pre-training and cheaper episodes.
    """
    configure_mlflow_environment()
    configure_ray_environment(joins_cluster=False)
    from benchmarks.baselines.search import run_baseline_search

    dataset, image_directory = data_prep.load(arguments.data), arguments.out.resolve() / "images"
    # BMP is the fastest format to decode, and keeps the pixels of the shards.
    export_images(dataset, image_directory, ("train", "val"), ".bmp")
    # One ResNet-12 trial would use the whole budget, so `pipeline.search` also excludes it.
    overrides = [f"seed={seed}", "model.backbone=conv4"]
    if baseline == "stock":
        way, _, query = dataset.default_task
        overrides += [
            *(f"train.way={way}", f"train.query={query}", f"train.size={dataset.default_size}"),
            *("train.optimizer=adamw", "model.standardise=false", "model.image_centring=0"),
        ]
    request = RunRequest(
        command="search", start_time=0, space="lmpnet", data=arguments.data, overrides=overrides
    )
    seconds = 60 * arguments.minutes
    config, state_dict, trial_count = run_baseline_search(
        resolve_inputs(request),
        image_directory,
        seconds,
        use_pretraining=baseline == "recipe" and dataset.kind == "photo",
    )
    model = create_model(config, dataset.channels, select_device(), state_dict)
    score = compute_comparison_score(model, config, arguments.data)
    return {"score": score, "seconds": seconds, "trials": trial_count}


def run_pipeline_search(data: str, minutes: int, seed: int) -> SearchOutcome:
    """Run the whole command with an empty cache. A rejected time limit scores 0."""
    data = str(Path(data).resolve()) if Path(data).exists() else data
    options = ["--space=lmpnet", "--out=out", f"--time={minutes}m", f"--set=seed={seed}"]
    with tempfile.TemporaryDirectory() as temp_directory:
        start_time = time.time()
        process = subprocess.run(
            [sys.executable, "-m", "pipeline.search", "--data", data, *options],
            cwd=temp_directory,
            env=get_child_environment() | {"FEWSHOT_CACHE": temp_directory},
            stdout=subprocess.DEVNULL,
        )
        seconds = time.time() - start_time
        if process.returncode == _INVALID_INPUT_STATUS:
            return {"score": 0, "seconds": seconds, "trials": 0}
        process.check_returncode()
        run_directory = RunDirectory(Path(temp_directory, "out"))
        model = load_network(run_directory.best_model_directory, select_device())
        config = read_model_metadata(run_directory.best_model_directory).config
        trial_count = len(json.loads(run_directory.result_file.read_text())["trials"])
    score = compute_comparison_score(model, config, data)
    return {"score": score, "seconds": seconds, "trials": trial_count}


def load_or_run_search(path: Path, run_search: Callable[[], SearchOutcome]) -> SearchOutcome:
    """Print and return the outcome in `path`. If it is missing, compute it in a new process."""
    if not path.exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            write_versioned_json(path, FORMAT_VERSION, pool.submit(run_search).result())
    outcome = read_versioned_json(path, FORMAT_VERSION)
    summary = "{score:.2f}% from {trials} trials in {seconds:.0f} s".format(**outcome)
    print(f"{path.stem}: {summary}", flush=True)
    return outcome


def measure_speedup(arguments: argparse.Namespace, baseline: str, seed: int) -> float:
    """Return the baseline's time over that of our shortest search that scores at least as high."""
    target = load_or_run_search(
        arguments.out / f"{baseline}-{arguments.minutes:g}m-seed{seed}.json",
        partial(run_baseline, arguments, baseline, seed),
    )
    seconds_to_target = math.inf
    for minutes in _TIME_LIMITS_IN_MINUTES:
        outcome = load_or_run_search(
            arguments.out / f"ours-{minutes}m-seed{seed}.json",
            partial(run_pipeline_search, arguments.data, minutes, seed),
        )
        if outcome["score"] >= target["score"]:
            seconds_to_target = outcome["seconds"]
            break
    return target["seconds"] / seconds_to_target


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.search_comparison", description=__doc__
    )
    parser.add_argument("--data", required=True, help="raw images")
    parser.add_argument("--out", required=True, type=Path, help="use one directory per dataset")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=20, help="duration of a baseline search")
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, default=BASELINES)
    arguments = parser.parse_args()
    for baseline in arguments.baselines:
        speedups = [measure_speedup(arguments, baseline, seed) for seed in arguments.seeds]
        print(f"Speedup over {baseline}: {median(speedups):.1f}x (median of {len(speedups)} seeds)")


if __name__ == "__main__":
    main()
