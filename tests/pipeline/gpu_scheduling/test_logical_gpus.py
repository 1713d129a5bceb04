"""Whole searches on logical GPUs: Ray schedules them as real ones, and the work runs on the CPU."""

import json
import os
import re
from pathlib import Path

import pytest

from pipeline.core.devices import LOGICAL_GPUS_VARIABLE
from tests.support import QUICK_OVERRIDES, ROOT, format_set_options, run_module

pytestmark = pytest.mark.integration
PLUGINS = Path(__file__).parent / "plugins"
PLUGIN_ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(PLUGINS)])}


def run_logical_search(directory, gpu_count, *arguments):
    environment = {
        LOGICAL_GPUS_VARIABLE: str(gpu_count),
        "CUDA_VISIBLE_DEVICES": None,
        **PLUGIN_ENVIRONMENT,
        "CHECKPOINT_DIRECTORY": str(directory / "run/checkpoints"),
    }
    process = run_module(
        "pipeline.search", "--out", "run", *arguments, cwd=directory, env=environment
    )
    plan, result = (
        json.loads((directory / f"run/{n}.json").read_text()) for n in ("plan", "result")
    )
    return process.stderr, plan, result


@pytest.fixture(scope="module")
def four_gpu_search(blobs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("four-gpus")
    overrides = QUICK_OVERRIDES | {"pretrain.epochs": 1, "model.backbone": "conv4"}
    overrides["model.head"] = "trial_barrier:BarrierHead"
    options = ["--space=lmpnet", f"--data={blobs.path}", "--trials=4", "--final-seeds=1"]
    return directory, *run_logical_search(directory, 4, *options, *format_set_options(overrides))


def test_every_stage_is_scheduled_on_all_four_gpus(four_gpu_search):
    _, stderr, _, result = four_gpu_search
    gpu_ids = {
        stage: [re.fullmatch(r"CPU \(logical GPU (\d) of .*\)", name)[1] for name in names]
        for stage, names in result["devices"].items()
    }
    finalist_count = len(result["finalists"])
    assert len(gpu_ids.pop("retraining")) == finalist_count
    assert "4 at a time" in stderr
    stages = ["profiling", "pre-training", "trials", "final validation", "test"]
    assert gpu_ids == {stage: ["0", "1", "2", "3"] for stage in stages}
    assert "logical GPU on the CPU" in result["hardware"]


def test_other_gpus_pretrain_other_learning_rates(four_gpu_search):
    directory, _, plan, result = four_gpu_search
    assert plan["space"]["parameters"]["pretrain.lr"]["values"] == [0.01, 0.005, 0.02, 0.0025]
    assert result["reference"]["config"]["pretrain.lr"] == 0.01
    assert len({path.read_bytes() for path in (directory / "run/pretrained").iterdir()}) == 4


def test_benchmark_is_printed_and_recorded(four_gpu_search):
    _, stderr, plan, _ = four_gpu_search
    benchmark = plan["gpu_benchmark"]
    assert f"{benchmark['eager_rate']:,.0f} episodes/s eagerly" in stderr
    assert benchmark["capture_error"] is None
    assert plan["space"]["reference"]["train.capture"] == benchmark["uses_capture"]


def test_sharded_test_score_equals_a_single_evaluation(four_gpu_search, blobs):
    directory, *_, result = four_gpu_search
    process = run_module(
        "pipeline.evaluate",
        "run/best",
        "--data",
        blobs.path,
        "--json",
        cwd=directory,
        env=PLUGIN_ENVIRONMENT,
    )
    expected, actual = json.loads(process.stdout), result["best"]["test"]
    assert actual == pytest.approx({key: expected[key] for key in actual}, abs=0.05)


@pytest.fixture(scope="module")
def faulty_search(blobs, tmp_path_factory):
    """Trials by `model.scale`. Those after the first fault would inherit a reused process."""
    directory = tmp_path_factory.mktemp("faults")
    (directory / "faults.yaml").write_text(
        "reference: {model.head: 'gpu_faults:FaultyHead', model.scale: 30, train.capture: false}\n"
        "grid: {model.scale: [30, 2, 31, 32, 3, 4]}\n"
    )
    options = ["--space=faults.yaml", f"--data={blobs.path}", "--final-seeds=0"]
    options += ["--gpus-per-trial=0.5", *format_set_options(QUICK_OVERRIDES)]
    stderr, _, result = run_logical_search(directory, 1, *options)
    return stderr, {trial["config"]["model.scale"]: trial for trial in result["trials"]}


@pytest.mark.slow
def test_fatal_cuda_error_fails_only_its_own_trial(faulty_search):
    _, trials = faulty_search
    assert [scale for scale, trial in trials.items() if trial["state"] != "complete"] == [2]
    assert "illegal memory access" in trials[2]["reason"]
    assert len(trials[2]["starts"]) == 1


@pytest.mark.slow
def test_out_of_memory_is_retried_with_the_whole_gpu(faulty_search):
    stderr, trials = faulty_search
    assert (trials[3]["state"], len(trials[3]["starts"])) == ("complete", 2)
    assert "ran out of GPU memory with 2 trials per GPU" in stderr


@pytest.mark.slow
def test_failed_capture_is_retried_eagerly(faulty_search):
    _, trials = faulty_search
    assert (trials[4]["state"], len(trials[4]["starts"])) == ("complete", 2)
