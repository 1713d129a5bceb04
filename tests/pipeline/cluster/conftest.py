import json
from pathlib import Path

import pytest
import yaml

TEMPLATE_PATH = Path(__file__).parents[3] / "cluster-local.yaml"


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    """An empty directory that is the home, temporary and working directory."""
    for variable in ("HOME", "TMPDIR", "RAY_TMPDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cluster_file_path(home_directory):
    """A copy of cluster-local.yaml with its placeholders replaced."""
    text = TEMPLATE_PATH.read_text()
    for key, value in {
        "head_ip": "127.0.0.2",
        "worker_ips": "127.0.0.3, 127.0.0.4",
        "ssh_user": "user",
        "ssh_private_key": "key.pem",
    }.items():
        text = text.replace(f"FILL_IN_{key}", value)
    path = home_directory / "cluster-local.yaml"
    path.write_text(text)
    return path


@pytest.fixture
def simulate_head(home_directory):
    """A function that writes the files of a head that `ray up` started from a cluster file.

    It returns the path of the file that `ray stop` would remove. Ray is not started.
    """
    from ray.autoscaler._private.util import prepare_config

    def write_head_files(path):
        config = prepare_config(yaml.safe_load(path.read_text()))
        (home_directory / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
        address_path = home_directory / "ray/ray_current_cluster"
        address_path.parent.mkdir(exist_ok=True)
        address_path.write_text("127.0.0.2:6379")
        return address_path

    return write_head_files
