"""Stores that are moved or copied, and stores whose artifacts are deliberately elsewhere."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient

from pipeline import load_model
from pipeline.tracking.store import open_existing_store, open_experiment
from tests.compatibility.workspace import ARCHIVE_DIRECTORY, Workspace, extract_archive
from tests.pipeline.mlflow_store import fetch_url, find_free_port, read_runs, run_server
from tests.pipeline.tracking.helpers import log_search, use_store

pytestmark = pytest.mark.integration

CHAMPION = "models:/i-my-blobs-5way-5shot@champion"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def log_text_artifact(client, run_id):
    client.log_text(run_id, "content", "file.txt")
    return Path(client.get_run(run_id).info.artifact_uri, "file.txt")


def test_copy_is_self_contained_and_never_writes_into_the_original(search, project):
    log_search(search)
    copy = shutil.copytree(project, project.with_name("Ann's copy é"))
    original_files = read_files(project)
    with use_store(copy):
        log_search(search._replace(run=replace(search.run, plan=replace(search.run.plan, id="b"))))
        assert read_files(project) == original_files
        shutil.rmtree(project / "mlruns")
        assert load_model(CHAMPION).metadata.dataset == search.result["dataset"]
    assert len(list(copy.glob("mlruns/*/*/artifacts/report.html"))) == 2


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_run_without_artifacts_resumes_in_the_new_location(project, tmp_path, transfer):
    client, experiment_id = open_experiment("data")
    log_text_artifact(client, client.create_run(open_experiment("other")[1]).info.run_id)
    run_id = client.create_run(experiment_id, tags={"folder": f"{project}/runs/a"}).info.run_id
    target = Path(transfer(project, tmp_path / "target"))
    with use_store(target):
        client = open_existing_store()
        assert log_text_artifact(client, run_id).is_relative_to(target)
        assert client.get_run(run_id).data.tags["folder"] == f"{target}/runs/a"
    assert project.exists() == (transfer is shutil.copytree)


def test_released_project_works_after_a_move(tmp_path):
    old = extract_archive(ARCHIVE_DIRECTORY / "0.1.0.tar.xz", tmp_path / "old").directory
    workspace, port = Workspace(old.rename(tmp_path / "new")), find_free_port()
    with run_server("pipeline.ui", port=port, cwd=workspace.directory):
        (run,) = [run for run in read_runs(workspace.directory)[1] if "best_trial" in run.data.tags]
        url = f"http://127.0.0.1:{port}/get-artifact?path=report.html&run_uuid={run.info.run_id}"
        assert fetch_url(url) == Path(run.data.tags["folder"], "report.html").read_bytes()
    runs = workspace.read_json("expected/values.json")["runs"]
    workspace.run_python(*runs["interrupted_closed_set"]["command"])
    with use_store(workspace.directory):
        assert len(load_model("models:/collection@champion").classes) == 3
        assert len(open_existing_store().search_model_versions("name = 'collection'")) == 2
    assert not old.exists()


def test_artifacts_outside_the_database_directory_follow_their_own_project(
    project, tmp_path, monkeypatch
):
    """Earlier releases wrote to the working directory, wherever the database was."""
    uri = f"sqlite:///{project}/mlflow.db"
    working_directory, client = tmp_path / "work", MlflowClient(uri)
    experiment_id = client.create_experiment("data", f"{working_directory}/mlruns/7")
    run_id = client.create_run(experiment_id).info.run_id
    path = log_text_artifact(client, run_id)
    remote_id = client.create_experiment("remote", "s3://bucket/mlruns/8")

    assert Path(open_existing_store().get_run(run_id).info.artifact_uri) == path.parent
    with use_store(moved := working_directory.rename(tmp_path / "moved")):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        assert Path(open_existing_store().get_run(run_id).info.artifact_uri).is_relative_to(moved)
        new_id = open_experiment("new")[1]
    assert Path(client.get_experiment(new_id).artifact_location).is_relative_to(project)
    assert client.get_experiment(remote_id).artifact_location == "s3://bucket/mlruns/8"
