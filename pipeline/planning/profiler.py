"""Measurement of training and evaluation costs, from a few timed steps on the real hardware."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pipeline.core.cuda_graph import WARMUP_CALLS
from pipeline.data.episodes import EpisodeSampler, RngStream
from pipeline.data.feature_cache import open_feature_cache, uses_feature_cache
from pipeline.distributed.executor import Executor, Task, TaskContext
from pipeline.evaluation.embedding_cache import Embedder, get_cache_bytes
from pipeline.evaluation.evaluator import evaluate_episodes
from pipeline.models.factory import create_model
from pipeline.planning.feature_costs import list_cached_feature_configs, list_feature_splits
from pipeline.planning.timings import ModelTimings, SpaceTimings
from pipeline.schemas.config import Config, get_space_keys
from pipeline.training.job import TrainingJob
from pipeline.training.loop import TrainingLoop
from pipeline.training.pretrainer import Pretrainer, get_typical_crop_size
from pipeline.training.protocols import create_protocol
from pipeline.training.protocols.base import TrainingProtocol
from pipeline.training.trainer import Trainer
from search_spaces import Space

if TYPE_CHECKING:
    from data_prep import Dataset

_MIN_TIMED_SECONDS = 0.15
# On a GPU, enough that graph capture and batching have the effect that they have in the run.
_TIMED_EPISODES = {"cpu": 12, "cuda": 400}
_TIMED_STEPS = {"cpu": 1, "cuda": WARMUP_CALLS + 2}
# For a model without trainable parameters, which takes no steps.
_MIN_STEP_SECONDS = 1e-3


def profile_space(space: Space, dataset: Dataset, executor: Executor) -> SpaceTimings:
    """Time the space's reference, heads and backbones, with the threads of one trial."""
    reference = Config.from_values(space.reference)
    heads = {
        name: get_worst_case_config(space, name) for name in space.enumerate_values("model.head")
    }
    single_layer = reference.with_values({"model.layers": 1, "model.layer_weights": "learned"})
    backbones = {
        name: single_layer.with_values({"model.backbone": name})
        for name in space.enumerate_values("model.backbone")
    }
    measurements: dict[tuple[str, str], tuple[Callable[[_Profiler], Any], Config]] = {
        ("reference", ""): (_Profiler.time_model, reference),
        **{("head", n): (_Profiler.time_model, c) for n, c in heads.items() if c != reference},
        **{("backbone", n): (_Profiler.time_embedding, c) for n, c in backbones.items()},
    }
    if reference.pretrain.epochs != 0:
        measurements["epoch", ""] = (_Profiler.time_pretraining_epoch, heads[reference.model.head])
    with create_scratch_job(reference, dataset) as job:
        executor.run_all(_create_feature_tasks(space, dataset, job))
        thread_count = executor.allocation.cpus_per_trial
        tasks = [
            # Separate checkpoint paths, so that one failed capture does not affect the others.
            Task(
                partial(_run_measurement, method, thread_count),
                replace(
                    job,
                    config=config,
                    checkpoint_path=job.checkpoint_path.with_stem(f"job-{index}"),
                ),
            )
            for index, (method, config) in enumerate(measurements.values())
        ]
        results = dict(zip(measurements, executor.run_all(tasks), strict=True))
    reference_seconds = results["backbone", reference.model.backbone]
    return SpaceTimings(
        reference=results["reference", ""],
        heads={name: results.get(("head", name), results["reference", ""]) for name in heads},
        backbone_ratios={name: results["backbone", name] / reference_seconds for name in backbones},
        epoch_seconds=results.get(("epoch", ""), 0.0),
    )


@contextmanager
def create_scratch_job(config: Config, dataset: Dataset) -> Iterator[TrainingJob]:
    """Yield a job that has no checkpoint and no pre-trained backbone, for measurements."""
    with tempfile.TemporaryDirectory() as name:
        splits = dataset.split("train"), dataset.split("val")
        yield TrainingJob(config, *splits, Path(name, "unused.pt"), Path(name))


def get_worst_case_config(space: Space, head: str) -> Config:
    """Return `head` on the reference's backbone, with every costly key at its maximum."""
    backbone = space.reference["model.backbone"]
    space = space.with_overrides({"model.backbone": backbone, "model.head": head})
    costly_keys = [name for name, key in get_space_keys(space).items() if key.increases_cost]
    values = {name: max(space.enumerate_values(name)) for name in costly_keys}
    values["model.layer_weights"] = "learned"
    values["model.frozen"] = all(space.enumerate_values("model.frozen"))
    return Config.from_values(space.reference | values)


def _create_feature_tasks(space: Space, dataset: Dataset, job: TrainingJob) -> list[Task[None]]:
    """Fill the feature cache now with all cores, instead of in one trial while others wait."""
    return [
        Task(_fill_feature_cache, replace(job, config=config, train_split=split))
        for config in list_cached_feature_configs(space).values()
        for split in list_feature_splits(dataset)
    ]


def _fill_feature_cache(context: TaskContext) -> None:
    split = context.job.train_split
    model = create_model(context.job.config, split.channels, context.device)
    if uses_feature_cache(model):
        open_feature_cache(model, split)


def _run_measurement[Result](
    method: Callable[[_Profiler], Result], thread_count: int, context: TaskContext
) -> Result:
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        return method(_Profiler(context.job, context.device))
    finally:
        torch.set_num_threads(original_thread_count)


class _Profiler:
    """Times the configuration of `job`."""

    def __init__(self, job: TrainingJob, device: torch.device) -> None:
        self._job, self._config, self._device = job, job.config, device
        self._split = job.train_split

    def time_model(self) -> ModelTimings:
        protocol, trainer = self._create_trainer()
        step_seconds = self._time_step(trainer) if trainer.total_steps else _MIN_STEP_SECONDS
        if self._config.eval.is_closed_set:
            validate = partial(protocol.validate, trainer.models)
            episode_seconds = self._time_function(validate) / self._config.eval.folds
        else:
            episode_seconds = self._time_episode()
        embedder = self._create_embedder()
        image_bytes = embedder.support_bytes_per_image + embedder.query_bytes_per_image
        capacity = get_cache_bytes(self._device) / image_bytes
        return ModelTimings(step_seconds, self.time_embedding(), episode_seconds, capacity)

    def _create_trainer(self) -> tuple[TrainingProtocol, Trainer]:
        values = {"pretrain.epochs": 0, "train.episodes": 1000, "train.lr": 1e-6}
        job = replace(self._job, config=self._config.with_values(values))
        protocol = create_protocol(job)
        return protocol, Trainer(job, self._device, protocol)

    def time_pretraining_epoch(self) -> float:
        size = get_typical_crop_size(self._config.pretrain)
        values = {"pretrain.epochs": 100, "pretrain.lr": 1e-6}
        config = self._config.with_values(
            values | {"pretrain.first_size": size, "pretrain.size": size}
        )
        pretrainer = Pretrainer(config, self._split, self._device, self._job.checkpoint_path)
        return self._time_step(pretrainer) * pretrainer.steps_per_epoch

    @torch.no_grad()
    def time_embedding(self) -> float:
        embedder = self._create_embedder()
        rows = np.arange(min(len(self._split), embedder.batch_size))
        return self._time_function(partial(embedder.embed, rows)) / len(rows)

    @torch.no_grad()
    def _create_embedder(self) -> Embedder:
        model = create_model(self._config, self._split.channels, self._device)
        return Embedder(model.eval(), self._split)

    def _time_step(self, loop: TrainingLoop[Any]) -> float:
        step_count = _TIMED_STEPS[self._device.type]

        def run_steps() -> None:
            for _ in range(step_count):
                loop.train_step()

        return self._time_function(run_steps) / step_count

    def _time_episode(self) -> float:
        """Time scoring alone: all episodes use three images, so embedding is negligible."""
        model = create_model(self._config, self._split.channels, self._device)
        sampler = EpisodeSampler(
            self._job.val_split.counts, self._config.eval.episode_shape, seed=0
        )
        device_type = self._device.type if model.supports_vmap else "cpu"
        episode_count = _TIMED_EPISODES[device_type] if model.has_cacheable_embeddings else 1

        def score_episodes() -> None:
            episodes = sampler.sample_episodes(RngStream.TRAINING, range(episode_count))
            rows = np.zeros_like(episodes.rows) + np.arange(episodes.rows.shape[1]) % 3
            evaluate_episodes(model, self._split, episodes._replace(rows=rows))

        return self._time_function(score_episodes) / episode_count

    def _time_function(self, function: Callable[[], object]) -> float:
        """Return the low median of at least two calls after a warmup. One call is too noisy."""
        durations: list[float] = []
        while len(durations) < 3 or sum(durations[1:]) < _MIN_TIMED_SECONDS:
            start_time = time.perf_counter()
            function()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            durations.append(time.perf_counter() - start_time)
        return median_low(durations[1:])
