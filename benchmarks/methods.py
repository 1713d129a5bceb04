"""Compare every method's reference configuration on one dataset, at equal training images.

Repeating the command resumes it. Timings depend on the machine's load, and accuracy does not, so
timings are measured in a separate, short pass with --time.
"""

import argparse
import hashlib
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.timing import synchronize_device
from data_prep import Dataset, Split
from fsl_models import get_head_entry
from pipeline.core.atomic_io import read_versioned_json, write_versioned_json
from pipeline.core.devices import configure_training_process, select_device
from pipeline.data.episodes import EpisodeSampler, RngStream
from pipeline.evaluation.evaluator import evaluate_episodes
from pipeline.evaluation.scores import score_split
from pipeline.models.factory import create_model
from pipeline.planning.inputs import resolve_inputs
from pipeline.schemas.config import Config
from pipeline.schemas.request import RunRequest
from pipeline.training.job import TrainingJob
from pipeline.training.pretrainer import Pretrainer, pretrain_backbone
from pipeline.training.protocols import create_trainer

FORMAT_VERSION = 1
METHODS = (
    *("lmpnet", "lmpnet model.prototypes=1", "kmeans", "layerwise", "layerwise_lmpnet"),
    *("protonet", "matching", "relation", "covamnet", "dn4", "gnn", "imp", "baselinepp"),
    *("maml", "meta_sgd", "frn", "deepbdc", "mcl", "meta_lstm", "snail", "mtl", "shot_free"),
    "variational",
)
_DEFAULT_OVERRIDES = (
    *("eval.way=5", "eval.shot=1", "eval.query=15", "eval.episodes=40", "eval.pool=800"),
    "train.query=5",
)
_MIN_COUNTED_WAY = 10
_TIMED_TRAINING_STEPS = 12
_TIMED_EVALUATION_EPISODES = 60
_TIMED_EVALUATION_POOL_SIZE = 200


def create_job(method: str, arguments: argparse.Namespace) -> tuple[TrainingJob, Dataset]:
    """Return the job and the dataset for `method`: a space name, then optional overrides."""
    space_name, *method_overrides = method.split()
    overrides = [*_DEFAULT_OVERRIDES, f"eval.test_episodes={arguments.test_episodes}"]
    request = RunRequest(
        command="train",
        start_time=time.time(),
        space=space_name,
        data=arguments.data,
        overrides=[*overrides, *arguments.overrides, *method_overrides],
    )
    inputs = resolve_inputs(request)
    config, dataset = Config.from_values(inputs.space.reference), inputs.dataset
    train_split = dataset.split("train")
    # A method with a smaller, fixed way gets more episodes, and so the same number of images.
    episodes = arguments.episodes * max(_MIN_COUNTED_WAY, config.train.way) // config.train.way
    # Episodes do not train a frozen backbone, so its share of the images goes to pre-training.
    pretraining_fraction = float(config.model.frozen)
    if get_head_entry(config.model.head).modulates_backbone:
        pretraining_fraction /= 2
    epochs = episodes * config.train.episode_shape.image_count / len(train_split)
    config = config.with_values(
        {
            "train.episodes": round((1 - pretraining_fraction) * episodes),
            "pretrain.epochs": pretraining_fraction * epochs,
        }
    )
    directory = arguments.out / dataset.fingerprint[:12]
    digest = hashlib.sha256(json.dumps(config.to_values(), sort_keys=True).encode()).hexdigest()
    job = TrainingJob(
        config=config,
        train_split=train_split,
        val_split=dataset.split("val"),
        checkpoint_path=directory / f"{space_name}-{digest[:12]}" / "checkpoint.pt",
        pretrained_directory=directory / "backbones",
    )
    return job, dataset


def train_and_score(job: TrainingJob, split: Split, device: torch.device) -> dict[str, Any]:
    """Return the score and diagnostics of the last weights, not those of the best validation."""
    pretrain_backbone(job, device, set_status=lambda status: None)
    trainer, options = create_trainer(job, device), job.config.eval
    trainer.train_until(trainer.total_steps)
    trainer.save_checkpoint()
    score = score_split(trainer.model, split, options, options.test_episodes)
    first_episode = score.episodes._replace(rows=score.episodes.rows[:1])
    diagnostics = evaluate_episodes(trainer.model, split, first_episode).diagnostics
    return {**score.summarize(), **diagnostics}


def _measure_milliseconds(
    function: Callable[[], object], repeat_count: int, device: torch.device
) -> float:
    """Return the median time of `repeat_count` calls, after one warm-up call."""
    durations = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        function()
        synchronize_device(device)
        durations.append(time.perf_counter() - start_time)
    return 1000 * median(durations[1:])


def measure_episode_times(job: TrainingJob, device: torch.device) -> dict[str, float]:
    """Return the milliseconds per training episode and per evaluation episode.

    Evaluation includes embedding. Its episodes reuse a small pool of images, as in a long test.
    """
    config = job.config
    with tempfile.TemporaryDirectory() as temp_directory:
        checkpoint_path = Path(temp_directory, "checkpoint.pt")
        if not config.train.episodes:
            train_step = Pretrainer(config, job.train_split, device, checkpoint_path).train_step
            steps_per_episode = config.train.episode_shape.image_count / config.pretrain.batch
        else:
            config = config.with_values({"pretrain.epochs": 0})
            scratch_job = replace(job, config=config, checkpoint_path=checkpoint_path)
            trainer = create_trainer(scratch_job, device)
            train_step, steps_per_episode = trainer.train_step, 1
        step_milliseconds = _measure_milliseconds(train_step, _TIMED_TRAINING_STEPS, device)
    model = create_model(config, job.train_split.channels, device)
    sampler = EpisodeSampler(
        job.val_split.counts, config.eval.episode_shape, 0, _TIMED_EVALUATION_POOL_SIZE
    )
    episodes = sampler.sample_episodes(RngStream.SCORING, range(_TIMED_EVALUATION_EPISODES))
    evaluation_milliseconds = _measure_milliseconds(
        lambda: evaluate_episodes(model, job.val_split, episodes), 1, device
    )
    return {
        "training": step_milliseconds * steps_per_episode,
        "evaluation": evaluation_milliseconds / _TIMED_EVALUATION_EPISODES,
    }


def print_method_row(method: str, arguments: argparse.Namespace) -> None:
    """Measure the score or, with --time, the timings. Print them with any stored results."""
    (job, dataset), device = create_job(method, arguments), select_device()
    score_path = job.checkpoint_path.with_name(f"{arguments.split}.json")
    times_path = job.checkpoint_path.with_name("times.json")
    if arguments.time:
        write_versioned_json(times_path, FORMAT_VERSION, measure_episode_times(job, device))
    elif not score_path.exists():
        score = train_and_score(job, dataset.split(arguments.split), device)
        write_versioned_json(score_path, FORMAT_VERSION, score)
    columns = [
        (score_path, "{accuracy:.1f} ± {ci95:.1f}"),
        (times_path, "{training:.1f}"),
        (times_path, "{evaluation:.1f}"),
    ]
    cells = [
        template.format(**read_versioned_json(path, FORMAT_VERSION)) if path.exists() else ""
        for path, template in columns
    ]
    print_table_row(f"`{method}`", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.methods", description=__doc__)
    add = parser.add_argument
    add("methods", nargs="*", default=METHODS, metavar="'SPACE [KEY=VALUE]...'")
    add("--data", help="default: glyphs")
    add("--out", type=Path, default=Path("runs/methods"), help="delete it after changing the code")
    add("--episodes", type=int, default=500, help="10-way training episodes")
    add("--test-episodes", type=int, default=600)
    add("--split", choices=["val", "test"], default="test", help="use val to select configurations")
    add("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    add("--time", action="store_true", help="measure only the time per episode")
    arguments = parser.parse_args()
    configure_training_process()
    print_table_header(
        "Method", f"Accuracy ({arguments.split})", "Training episode, ms", "Evaluation episode, ms"
    )
    for method in arguments.methods:
        print_method_row(method, arguments)


if __name__ == "__main__":
    main()
