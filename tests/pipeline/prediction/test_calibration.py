import itertools
import math
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import data_prep
from pipeline.evaluation import calibration
from pipeline.evaluation.calibration import calibrate_on_episodes, calibrate_on_predictions
from pipeline.evaluation.temperature_scaling import (
    compute_calibration_error,
    compute_probabilities,
    describe_calibration,
    fit_temperature,
    interpolate_temperature,
)
from pipeline.models.factory import create_model
from tests.support import CPU, create_job, write_image_collection


def sample_predictions(count, way, temperature, seed=0):
    """Return scores, and labels that are sampled from their softmax at `temperature`."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (count, way))
    return logits * temperature, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.integration
@given(st.floats(0.01, 100), st.integers(2, 8))
def test_fit_recovers_a_known_temperature(temperature, way):
    scores, labels = sample_predictions(3000, way, temperature)
    assert fit_temperature(scores, labels, 3000) == pytest.approx(temperature, 0.12)


@pytest.mark.parametrize("image_count", [8, 98])
def test_confidence_is_bounded_by_the_image_count(image_count):
    scores = np.tile([0.0, -1.0, -math.inf], (image_count, 1))
    temperature = fit_temperature(scores, np.zeros(image_count, int), image_count)
    confidence = compute_probabilities(scores, temperature)[0, 0]
    assert confidence == pytest.approx(1 - 1 / (image_count + 2), 1e-3)


def test_calibration_error_matches_a_manual_computation():
    probabilities = np.array([[0.95, 0.05]] * 2 + [[0.35, 0.65]] * 2)
    error = compute_calibration_error(probabilities, np.array([0, 1, 1, 1]))
    assert error == pytest.approx((45 + 35) / 2)


def test_closed_set_is_calibrated_from_out_of_fold_scores():
    scores, labels = sample_predictions(1000, 6, 5)
    result = calibrate_on_predictions(torch.from_numpy(scores).log_softmax(1).numpy(), labels, 4)
    assert (result["way"], result["shot"], result["images"]) == (6, 4, 1000)
    assert result["temperature"] == pytest.approx(5, 0.15)
    assert result["error_after"] < 5 < 20 < result["error_before"]


def test_closed_set_temperature_that_raises_the_error_is_not_applied():
    results = [calibrate_on_predictions(*sample_predictions(60, 4, 1, s), 4) for s in range(10)]
    rejected = [result for result in results if result["error_after"] >= result["error_before"]]
    assert 0 < len(rejected) < len(results)
    for result in rejected:
        assert result["error_after"] == result["error_before"]
        assert interpolate_temperature(result, 4, 4) == 1
        assert "No temperature is applied" in describe_calibration(result, 4, 4)


@pytest.fixture
def measured_tasks():
    temperatures = {(2, 1): 1.0, (2, 9): 9.0, (8, 1): 4.0}
    errors = {"error_before": 20, "error_after": 2, "images": 200}
    tasks = [{"way": w, "shot": s, "temperature": t} | errors for (w, s), t in temperatures.items()]
    return {"tasks": tasks}


@pytest.mark.parametrize(
    ("way", "shot", "expected"),
    [(2, 9, 9), (2, 3, 3), (4, 1, 2), (4, 9, 9), (500, 1, 4), (2, 99, 9)],
)
def test_temperature_is_interpolated_and_not_extrapolated(measured_tasks, way, shot, expected):
    assert interpolate_temperature(measured_tasks, way, shot) == pytest.approx(expected)
    assert interpolate_temperature(None, way, shot) == 1


def test_error_is_reported_only_within_the_measured_range(measured_tasks):
    assert "20.0% before, 2.0% after" in describe_calibration(measured_tasks, 8, 1)
    for way, shot, task in [(9, 1, "9 classes"), (2, 30, "30-shot tasks")]:
        description = describe_calibration(measured_tasks, way, shot)
        assert f"not measured for {task}" in description
        assert "%" not in description


def create_calibration_arguments(dataset, directory, values, split_name="val"):
    config = create_job(dataset, directory, values).config
    return create_model(config, 3, CPU).eval(), dataset.split(split_name), config


@pytest.fixture
def overconfident_arguments(blobs, tmp_path):
    values = {"model.head": "protonet", "model.distance": "cosine", "model.scale": 3000}
    return create_calibration_arguments(blobs, tmp_path, values)


@pytest.mark.integration
def test_overconfident_model_is_calibrated_for_every_task(overconfident_arguments):
    result = calibrate_on_episodes(*overconfident_arguments)
    tasks = result["tasks"]
    assert (result["way"], result["shot"]) == (5, 5)
    assert {(t["way"], t["shot"]) for t in tasks} == set(itertools.product([2, 5, 7], [1, 5, 14]))
    assert sum(t["error_after"] for t in tasks) < sum(t["error_before"] for t in tasks) / 2


def test_episode_temperature_that_raises_the_error_is_not_applied(
    overconfident_arguments, monkeypatch
):
    monkeypatch.setattr(calibration, "fit_temperature", lambda *_: 1e-6)
    result = calibrate_on_episodes(*overconfident_arguments, cost_budget=0)
    assert (result["temperature"], result["error_after"]) == (1, result["error_before"])


@pytest.mark.integration
def test_budget_bounds_the_episodes_without_a_clock(blobs, tmp_path, monkeypatch):
    values = {"model.head": "maml", "model.layers": 1}
    model, *arguments = create_calibration_arguments(blobs, tmp_path, values)
    adapt, ways = model.adapt, []

    def record_adapt(support, labels, way):
        ways.append(way)
        return adapt(support, labels, way)

    monkeypatch.setattr(model, "adapt", record_adapt)
    (task,) = calibrate_on_episodes(model, *arguments, cost_budget=0)["tasks"]
    assert (task["way"], task["shot"], ways) == (5, 5, [5])

    expected = calibrate_on_episodes(model, *arguments, cost_budget=2e8)
    assert 2 < len(ways) < 40
    with monkeypatch.context() as patch:
        for clock in ("time", "monotonic", "perf_counter", "thread_time", "process_time"):
            patch.setattr(time, clock, itertools.count(step=1000).__next__)
        assert calibrate_on_episodes(model, *arguments, cost_budget=2e8) == expected


@pytest.mark.parametrize("images_per_class", [2, 3, 12])
def test_error_is_measured_on_images_outside_the_fit_and_the_support(
    images_per_class, blobs, tmp_path, monkeypatch
):
    model, _, config = create_calibration_arguments(blobs, tmp_path, {"model.head": "protonet"})
    source = write_image_collection(tmp_path / "images", [images_per_class] * 2 + [12] * 3)
    split = data_prep.prepare(source, tmp_path / "shards", size=16).split("train")
    with torch.no_grad():
        pool = calibration._EmbeddingPool(model, split, config.eval.episode_shape, 0)
    support_indices, held_out_indices, fit_counts = [], [], []
    select, select_temperature = pool._select_features, calibration._select_temperature

    def record_support(features, indices):
        if features is pool._support_features:
            support_indices.extend(indices.ravel())
        return select(features, indices)

    def record_held_out(shot, temperature, held_out, calibrated):
        held_out_indices.extend(held_out.image_indices)
        return select_temperature(shot, temperature, held_out, calibrated)

    monkeypatch.setattr(pool, "_select_features", record_support)
    monkeypatch.setattr(calibration, "_select_temperature", record_held_out)
    monkeypatch.setattr(
        calibration, "fit_temperature", lambda *args: fit_counts.append(args[2]) or 1
    )
    with torch.no_grad():
        pool.calibrate_task(5, 1, math.inf)

    assert held_out_indices
    assert set(held_out_indices).isdisjoint(support_indices)
    assert sum(fit_counts) + len(set(held_out_indices)) <= 5 * images_per_class
