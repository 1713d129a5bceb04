"""Registrations from two machines, which share only the MLflow store."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

import data_prep
from pipeline.prediction.model_paths import MLFLOW_MODEL_SUBDIRECTORY
from pipeline.tracking import registry, registry_lock
from pipeline.tracking.registry_lock import RegistryLock
from pipeline.tracking.run_state import ModelRegistration
from pipeline.tracking.store import open_existing_store, open_experiment
from tests.support import write_image_collection

pytestmark = pytest.mark.integration


@pytest.fixture
def register(project, closed_set_search, monkeypatch):
    """A function that registers the search's model with a given accuracy and dataset."""
    client, experiment_id = open_experiment("photos")
    run = closed_set_search.run

    def copy_model(directory, package, **_):
        shutil.copytree(directory, package / MLFLOW_MODEL_SUBDIRECTORY)

    # Packaging for serving takes most of a registration's time, and has its own tests.
    monkeypatch.setattr(registry, "write_mlflow_model", copy_model)

    def register_with_accuracy(accuracy, dataset=run.inputs.dataset):
        result = deepcopy(closed_set_search.result)
        samples = result["best"]["validation_episodes"]
        samples["accuracies"] = [accuracy] * len(samples["accuracies"])
        run_id = client.create_run(experiment_id).info.run_id
        model = ModelRegistration(run.directory.best_model_directory, result, dataset)
        registry.register_model(client, run_id, model)
        return run_id

    return register_with_accuracy


def run_during_first_call(monkeypatch, owner, name, first, second):
    """Suspend `first` before it calls `owner.name`, until `second` returns or waits for a lock."""
    original, futures, can_resume = getattr(owner, name), [], threading.Event()

    def resume_and_sleep(_seconds):
        can_resume.set()
        time.sleep(0.02)

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=resume_and_sleep)
    monkeypatch.setattr(registry_lock, "time", clock)

    def call_after_second(*args, **kwargs):
        if threading.current_thread() is threading.main_thread() and not futures:
            futures.append(executor.submit(second))
            futures[0].add_done_callback(lambda _: can_resume.set())
            can_resume.wait()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, call_after_second)
    with ThreadPoolExecutor(1) as executor:
        return first(), futures[0].result()


def get_champion_run_id(name):
    return open_existing_store().get_model_version_by_alias(name, "champion").run_id


def test_worse_model_does_not_overwrite_a_concurrent_champion(register, monkeypatch):
    register(10)
    _, expected = run_during_first_call(
        monkeypatch,
        MlflowClient,
        "set_registered_model_alias",
        lambda: register(50),
        lambda: register(90),
    )
    assert get_champion_run_id("photos") == expected
    assert list(open_existing_store().get_registered_model("photos").tags) == ["dataset.name"]


@pytest.mark.parametrize("method", ["create_registered_model", "create_model_version"])
def test_concurrent_collections_get_separate_names(register, project, monkeypatch, method):
    photos = write_image_collection(project / "photos", [16, 8, 8], contrast=40)
    other_dataset = data_prep.prepare(photos, project / "shards")
    expected = run_during_first_call(
        monkeypatch, MlflowClient, method, lambda: register(50), lambda: register(90, other_dataset)
    )
    assert {get_champion_run_id("photos"), get_champion_run_id("photos-2")} == set(expected)


def test_owner_of_a_stale_lock_compares_again(register, monkeypatch):
    monkeypatch.setattr(registry_lock, "STALE_LOCK_TIMEOUT_SECONDS", 0)
    register(10)
    compare, expected = registry.compare_with_champion, []

    def register_and_compare(*scores):
        monkeypatch.setattr(registry, "compare_with_champion", compare)
        expected.append(register(90))
        return compare(*scores)

    monkeypatch.setattr(registry, "compare_with_champion", register_and_compare)
    register(50)
    assert [get_champion_run_id("photos")] == expected


def test_contenders_that_both_find_the_lock_free_exclude_each_other(project, monkeypatch):
    client, _ = open_experiment("photos")
    client.create_registered_model("photos")
    first, second = RegistryLock(client, "photos"), RegistryLock(client, "photos")
    outcomes = run_during_first_call(
        monkeypatch, client, "set_registered_model_tag", first._try_acquire, second._try_acquire
    )
    assert outcomes == (False, True)
    assert (first.is_held(), second.is_held()) == (False, True)
