"""One small search on a real Ray, monitored from outside and read back from MLflow."""

import ipaddress
import json
import os
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
import torch

from pipeline.models.factory import copy_state_dict
from pipeline.schemas.config import Config
from pipeline.training.job import TrainingJob
from pipeline.training.protocols import create_trainer
from tests.pipeline.mlflow_store import fetch_url, find_free_port, read_runs, run_server
from tests.pipeline.tuning.search_process import (
    assert_processes_exit,
    list_descendants,
    read_result,
)
from tests.support import (
    CPU,
    LEARNING_OVERRIDES,
    MIN_TRAINING_GAIN,
    ROOT,
    compute_untrained_test_accuracy,
    format_set_options,
    run_module,
    start_module,
    use_single_thread,
)

pytestmark = pytest.mark.integration

TRIAL_COUNT = 12


@dataclass
class ProcessMonitor:
    """What polling has observed of the driver's descendants."""

    processes: set = field(default_factory=set)
    listening_addresses: set = field(default_factory=set)
    trial_actor_pids: set = field(default_factory=set)
    raylet_environment: dict = field(default_factory=dict)

    def poll(self, driver):
        with suppress(psutil.Error):
            for process in list_descendants(driver):
                self.processes.add(process)
                for connection in process.net_connections():
                    if connection.status == psutil.CONN_LISTEN:
                        self.listening_addresses.add(connection.laddr.ip)
                if process.name() == "raylet":
                    self.raylet_environment |= process.environ()
                if "TrialActor" in " ".join(process.cmdline()):
                    self.trial_actor_pids.add(process.pid)


@dataclass
class FinishedSearch:
    working_directory: Path
    home_directory: Path
    stdout: str
    result: dict
    monitor: ProcessMonitor


@pytest.fixture(scope="module")
def search(hues, tmp_path_factory):
    directory, home_directory = tmp_path_factory.mktemp("search"), tmp_path_factory.mktemp("home")
    env = {
        "HOME": str(home_directory),
        "PYTHONPATH": f"{ROOT}:{Path(__file__).parent / 'network_guard'}",
        "NETWORK_LOG": str(directory / "network.log"),
        # MLflow disables telemetry under pytest and CI, which would hide a missing setting.
        "PYTEST_CURRENT_TEST": None,
        "CI": None,
        # conftest.py has set these, but the command must set them itself.
        **{name: None for name in os.environ if name.startswith(("RAY_", "MLFLOW_", "TUNE_"))},
    }
    arguments = ["--space", "lmpnet", "--data", hues.path, "--out", "out", "--trials", TRIAL_COUNT]
    arguments += ["--cpus-per-trial", 1, *format_set_options(LEARNING_OVERRIDES)]
    monitor, stderr_path = ProcessMonitor(), directory / "stderr"
    with (
        stderr_path.open("w") as stderr,
        start_module(
            "pipeline.search", *arguments, cwd=directory, env=env, stderr=stderr
        ) as driver,
    ):
        while driver.poll() is None:
            monitor.poll(driver)
            time.sleep(0.5)
        stdout = driver.stdout.read()
    assert driver.returncode == 0, stderr_path.read_text()
    return FinishedSearch(directory, home_directory, stdout, read_result(directory), monitor)


def test_categorical_continuous_and_conditional_parameters_all_vary(search):
    configs = [trial["config"] for trial in search.result["trials"]]
    for key in ("model.backbone", "model.prototypes", "train.lr", "model.layer_weights"):
        assert len({str(config[key]) for config in configs}) > 1, key
    assert any(isinstance(config["model.layer_weights"], list) for config in configs)


def test_asha_stops_some_trials_early_but_not_the_reference(search):
    trials, episode_count = search.result["trials"], LEARNING_OVERRIDES["train.episodes"]
    assert [trial["number"] for trial in trials] == list(range(TRIAL_COUNT))
    assert {trial["state"] for trial in trials} == {"complete", "stopped"}
    assert all((t["episodes"] == episode_count) == (t["state"] == "complete") for t in trials)
    assert trials[0]["state"] == "complete"
    assert search.result["reference"]["config"] == trials[0]["config"]


def test_the_finalist_with_the_best_validation_score_is_tested_once_and_reported(search):
    result, run_directory = search.result, search.working_directory / "out"
    best_finalist = max(result["finalists"], key=lambda finalist: finalist["score"])
    assert result["best"]["number"] == best_finalist["number"]
    assert result["test_looks"] == 1
    assert len(list((run_directory / "checkpoints").iterdir())) == len(result["finalists"])
    report = (run_directory / "report.html").read_text()
    assert f"{result['best']['test']['accuracy']:.2f}%" in report


def test_the_winner_outperforms_its_untrained_model(search, hues):
    best = search.result["best"]
    untrained_accuracy = compute_untrained_test_accuracy(best["config"], hues)
    assert best["test"]["accuracy"] > untrained_accuracy + MIN_TRAINING_GAIN


def test_actors_are_reused_and_all_processes_exit(search):
    assert 0 < len(search.monitor.trial_actor_pids) < TRIAL_COUNT
    assert_processes_exit(search.monitor.processes)


def test_mlflow_has_a_parent_run_with_one_child_per_trial(search, hues):
    client, runs = read_runs(search.working_directory)
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = {int(run.data.tags["trial"]): run for run in runs if run is not parent}
    assert len(runs) == TRIAL_COUNT + 1 == len(children) + 1
    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["test_accuracy"] == round(
        search.result["best"]["test"]["accuracy"], 2
    )
    assert parent.data.tags["data.fingerprint"] == hues.fingerprint
    assert parent.data.tags["code.version"]
    artifact = client.download_artifacts(parent.info.run_id, "best/model.safetensors")
    weights_file = search.working_directory / "out/best/model.safetensors"
    assert Path(artifact).read_bytes() == weights_file.read_bytes()

    for trial in search.result["trials"]:
        child = children[trial["number"]]
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert child.data.tags["state"] == trial["state"]
        assert child.info.status == "FINISHED"
        assert float(child.data.params["train.lr"]) == trial["config"]["train.lr"]
        history = client.get_metric_history(child.info.run_id, "val_accuracy")
        assert max(point.step for point in history) == trial["episodes"]
        assert max(point.value for point in history) == round(trial["score"], 2)


def test_a_resnet12_trial_updates_every_kernel_of_a_residual_backbone(search, hues, tmp_path):
    """Only finalists keep a checkpoint, so the trial is rerun here and matched by its metrics."""
    trial = next(t for t in search.result["trials"] if t["config"]["model.backbone"] == "resnet12")
    splits = hues.split("train"), hues.split("val")
    job = TrainingJob(Config.from_values(trial["config"]), *splits, tmp_path / "trial.pt", tmp_path)
    with use_single_thread():
        trainer = create_trainer(job, CPU)
        initial_state = copy_state_dict(trainer.model.backbone)
        record = next(trainer.iter_validations())

    client, runs = read_runs(search.working_directory)
    (run,) = [run for run in runs if run.data.tags.get("trial") == str(trial["number"])]
    for name in ("train_loss", "val_accuracy", "logit_scale/block4"):
        history = {p.step: p.value for p in client.get_metric_history(run.info.run_id, name)}
        # MLflow has two decimals of a percentage, and four significant digits of other values.
        assert history[record.episode] == pytest.approx(record.metrics[name], rel=5e-4), name
    assert record.metrics["logit_scale/block4"] != pytest.approx(job.config.model.scale, rel=1e-5)

    kernels = {n: t for n, t in trainer.model.backbone.state_dict().items() if t.ndim == 4}
    # A 3x3 stem, then four blocks with three 3x3 convolutions and a 1x1 shortcut each.
    assert sorted(kernel.shape[-1] for kernel in kernels.values()) == [1] * 4 + [3] * 13
    for name, kernel in kernels.items():
        # Compare directions, because weight decay alone changes the norm.
        initial_direction = initial_state[name] / initial_state[name].norm()
        assert torch.dist(kernel / kernel.norm(), initial_direction) > 1e-4, name


def test_ray_uses_loopback_and_a_token_and_nothing_contacts_another_host(search):
    addresses = [
        ipaddress.ip_address(address.removeprefix("::ffff:"))
        for address in search.monitor.listening_addresses
    ]
    assert addresses and all(address.is_loopback for address in addresses)
    assert set((search.working_directory / "network.log").read_text().splitlines()) == {"local"}
    assert search.monitor.raylet_environment["RAY_AUTH_MODE"] == "token"
    assert [path for path in search.home_directory.iterdir() if "ray" in path.name] == []


def find_suggested_command(search, module_name):
    """Return the module and the arguments of the one suggested command for `module_name`."""
    (line,) = [line for line in search.stdout.splitlines() if f"python -m {module_name}" in line]
    return shlex.split(line)[2:]


def test_the_suggested_train_command_reproduces_the_winner(search, tmp_path):
    # One thread, as in the trial, because the thread count changes the order of summation.
    command = find_suggested_command(search, "pipeline.train")
    run_module(*command, "--out", "out", cwd=tmp_path, env={"OMP_NUM_THREADS": "1"})
    model_directories = tmp_path / "out/best", search.working_directory / "out/best"

    weights, expected_weights = ((d / "model.safetensors").read_bytes() for d in model_directories)
    assert weights == expected_weights
    metadata, expected = (json.loads((d / "model.json").read_text()) for d in model_directories)
    # The search calibrates with all threads, which changes the last digits.
    tasks, expected_tasks = (m.pop("calibration")["tasks"] for m in (metadata, expected))
    assert tasks == [pytest.approx(task, rel=1e-4) for task in expected_tasks]
    assert metadata == expected


def test_the_suggested_evaluate_command_reproduces_the_test_score(search):
    command = find_suggested_command(search, "pipeline.evaluate")
    score = json.loads(run_module(*command, "--json", cwd=search.working_directory).stdout)
    assert search.result["best"]["test"].items() <= score.items()


@pytest.mark.parametrize("command", [["mlflow", "ui", "--workers", 1], ["pipeline.ui"]])
def test_a_ui_started_in_the_working_directory_serves_the_runs(search, command):
    assert "/#/experiments/1/runs?workflowType=machine_learning" in search.stdout
    _, runs = read_runs(search.working_directory)
    (parent,) = [run for run in runs if "best_trial" in run.data.tags]
    port = find_free_port()
    with run_server(*command, port=port, cwd=search.working_directory):
        url = f"http://127.0.0.1:{port}/get-artifact?run_uuid={parent.info.run_id}&path=result.json"
        assert json.loads(fetch_url(url))["best"] == search.result["best"]
