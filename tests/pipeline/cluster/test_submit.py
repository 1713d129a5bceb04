"""What the client validates and prepares before it connects to the head."""

import shutil
import socket

import pytest

from data_prep import DataError
from pipeline.cluster.config_file import read_cluster_file
from pipeline.cluster.fetch import fetch_results
from pipeline.cluster.submit import prepare_job, submit_search
from pipeline.cluster.tunnel import tunnel_mlflow_ui
from pipeline.core.errors import UserError
from search_spaces import SpaceError
from tests.support import ROOT


@pytest.fixture(autouse=True)
def hide_ssh(monkeypatch):
    monkeypatch.setenv("PATH", "")


def prepare_test_job(cluster_file_path, *arguments):
    argv = ["--cluster", str(cluster_file_path), *arguments]
    return prepare_job(read_cluster_file(cluster_file_path), argv)


def create_spec(cluster_file_path, *arguments):
    return prepare_test_job(cluster_file_path, *arguments)[0]


@pytest.mark.parametrize(
    ("argv", "expected_error", "expected_message"),
    [
        (["--space", "lmpnt"], SpaceError, "lmpnet"),
        (["--space", "lmpnet", "--set", "train.lr=fast"], SpaceError, "train.lr"),
        (["--space", "lmpnet", "--data", "omniglott"], DataError, "omniglott"),
        (["--space", "lmpnet", "--out", "/tmp/search"], UserError, "--out runs/NAME"),
        (["--space", "lmpnet", "--out", "runs/../.ssh"], UserError, "--out runs/NAME"),
        (["--space", "lmpnet"], UserError, "ssh is not installed"),
    ],
)
def test_invalid_input_is_rejected_before_connecting(
    cluster_file_path, argv, expected_error, expected_message
):
    with pytest.raises(expected_error, match=expected_message):
        submit_search(cluster_file_path, argv)


@pytest.mark.parametrize("uri", ["sqlite:///local.db", "http://localhost:5000", "./mlruns"])
def test_store_on_the_client_is_rejected(cluster_file_path, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI points to a store on this machine"):
        create_spec(cluster_file_path, "--space=lmpnet")


def test_credentials_are_forwarded_only_with_their_uri(cluster_file_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "secret")
    assert create_spec(cluster_file_path, "--space=lmpnet").environment == {}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://mlflow.invalid")
    assert create_spec(cluster_file_path, "--space=lmpnet").environment == {
        "MLFLOW_TRACKING_URI": "https://mlflow.invalid",
        "MLFLOW_TRACKING_TOKEN": "secret",
    }


def test_job_id_depends_on_option_values_but_not_on_their_order_or_syntax(cluster_file_path):
    spec, uploads = prepare_test_job(
        cluster_file_path, "--space", "lmpnet", "--trials", "9", "--time=1h"
    )
    assert not uploads
    assert spec.arguments == ["--space=lmpnet", "--data=omniglot", "--time=1h", "--trials=9"]
    reordered_spec = create_spec(cluster_file_path, "--time", "1h", "--trials=9", "--space=lmpnet")
    assert reordered_spec.job_id == spec.job_id
    longer_spec = create_spec(cluster_file_path, "--space=lmpnet", "--trials=10", "--time=1h")
    assert longer_spec.job_id != spec.job_id


@pytest.mark.parametrize("flags", [["--quiet"], ["--verbose"], ["--verbose", "--quiet"]])
def test_last_verbosity_flag_is_forwarded_without_changing_the_job_id(cluster_file_path, flags):
    default_spec = create_spec(cluster_file_path, "--space=lmpnet", "--trials", "9", "--time", "1h")
    spec = create_spec(cluster_file_path, "--space=lmpnet", "--trials", "9", *flags, "--time", "1h")
    assert spec.arguments == [*default_spec.arguments, flags[-1]]
    assert (spec.job_id, spec.title) == (default_spec.job_id, default_spec.title)


@pytest.mark.integration
def test_only_required_local_files_are_uploaded(
    home_directory, cluster_file_path, blobs, monkeypatch
):
    shard_directory = shutil.copytree(blobs.path, home_directory / "shards")
    (shard_directory / "notes.txt").write_text("private")
    (home_directory / "uploaded_base.py").write_text(
        "from fsl_models.heads.protonet import ProtoNetHead\n"
    )
    (home_directory / "uploaded_head.py").write_text(
        "from uploaded_base import ProtoNetHead\nclass CustomHead(ProtoNetHead): ...\n"
    )
    (home_directory / "unrelated.py").write_text("")
    monkeypatch.syspath_prepend(home_directory)
    space_path = home_directory / "my space.yaml"
    shutil.copy(ROOT / "search_spaces/protonet.yaml", space_path)
    argv = ["--space", space_path.name, "--data", "shards"]
    argv += ["--set", "model.head=uploaded_head:CustomHead"]

    spec, uploads = prepare_test_job(cluster_file_path, *argv)
    destinations = {
        path: upload.remote_directory for upload in uploads for path in upload.relative_paths
    }
    shard_files = {path.name for path in shard_directory.glob("*.arrow")}
    plugin_files = {"uploaded_base.py", "uploaded_head.py"}
    assert destinations.keys() == {space_path.name, "manifest.json"} | plugin_files | shard_files
    assert spec.arguments[0] == f"--space={destinations[space_path.name] / space_path.name}"
    assert spec.arguments[1] == f"--data={destinations['manifest.json']}"
    assert set(spec.plugin_directories) == {str(destinations[name]) for name in plugin_files}
    space_path.write_text(f"{space_path.read_text()}# edited\n")
    assert create_spec(cluster_file_path, *argv).arguments[0] != spec.arguments[0]


def test_fetch_rejects_an_existing_directory(home_directory, cluster_file_path):
    with pytest.raises(UserError, match="already exists"):
        fetch_results(read_cluster_file(cluster_file_path), home_directory)


def test_tunnel_rejects_a_port_in_use(cluster_file_path):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(UserError, match="--port"):
        tunnel_mlflow_ui(read_cluster_file(cluster_file_path), server.getsockname()[1])
