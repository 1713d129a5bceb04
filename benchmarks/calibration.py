"""Measure the calibration error on test classes, of temperatures fitted on validation classes."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

import data_prep
from benchmarks.markdown import print_table_header, print_table_row
from fsl_models.interface import FewShotModel
from pipeline.core.devices import configure_training_process, select_device
from pipeline.data.episodes import EpisodeSampler, RngStream, make_episode_labels
from pipeline.evaluation.calibration import calibrate_on_episodes
from pipeline.evaluation.embedding_cache import Embedder
from pipeline.evaluation.temperature_scaling import (
    Labels,
    Scores,
    compute_calibration_error,
    compute_probabilities,
    interpolate_temperature,
)
from pipeline.models.serialization import load_network
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.schemas.options import EpisodeShape

_QUERIES_PER_CLASS = 5


@torch.no_grad()
def predict_episodes(
    model: FewShotModel, split: data_prep.Split, shape: EpisodeShape, episode_count: int
) -> tuple[Scores, Labels]:
    """Return the log-probabilities [queries, way] and labels [queries] of sampled episodes."""
    embedder, sampler = Embedder(model, split), EpisodeSampler(split.counts, shape, seed=0)
    support_labels, query_labels = make_episode_labels(shape)
    labels, scores = torch.from_numpy(support_labels).to(embedder.device), []
    for rows in sampler.sample_episodes(RngStream.SCORING, range(episode_count)).rows:
        support_rows, query_rows = np.split(rows, [len(support_labels)])
        state = model.adapt(embedder.embed(support_rows).as_support, labels, shape.way)
        scores.append(model.score(state, embedder.embed(query_rows).as_query).cpu())
    return torch.cat(scores).numpy(), np.tile(query_labels, episode_count)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("model", type=Path, help="a saved model's directory")
    parser.add_argument("--data", required=True)
    parser.add_argument("--ways", type=int, nargs="+", default=[2, 5, 20])
    parser.add_argument("--queries", type=int, default=2000, help="predictions for each table row")
    arguments = parser.parse_args()
    configure_training_process()
    config = read_model_metadata(arguments.model).config
    model = load_network(arguments.model, select_device())
    dataset = data_prep.load(arguments.data).resized(config.data.size)
    start_time = time.perf_counter()
    calibration = calibrate_on_episodes(model, dataset.split("val"), config)
    elapsed_seconds, tasks = time.perf_counter() - start_time, calibration["tasks"]
    max_way = max(task["way"] for task in tasks)
    print(f"Fitted {len(tasks)} tasks of up to {max_way} classes in {elapsed_seconds:.1f} s.")
    print_table_header(
        "Task",
        "Temperature",
        "Error, uncalibrated",
        "Error, search task's temperature",
        "Error, this task's temperature",
    )
    for way in arguments.ways:
        for shot in (1, 5):
            shape = EpisodeShape(way, shot, _QUERIES_PER_CLASS)
            episode_count = arguments.queries // (way * shape.query)
            scores, labels = predict_episodes(model, dataset.split("test"), shape, episode_count)
            task_temperature = interpolate_temperature(calibration, way, shot)
            errors = [
                format(
                    compute_calibration_error(compute_probabilities(scores, temperature), labels),
                    ".1f",
                )
                for temperature in (1, calibration["temperature"], task_temperature)
            ]
            print_table_row(f"{way}-way {shot}-shot", f"{task_temperature:.2f}", *errors)


if __name__ == "__main__":
    main()
