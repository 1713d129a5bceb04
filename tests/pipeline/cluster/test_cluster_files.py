"""The cluster file templates, their validation, and the detection of a configured cluster."""

import json
import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.autoscaler._private.util import prepare_config, validate_config

from pipeline.cluster.config_file import read_cluster_file
from pipeline.cluster.off_cluster_warning import get_off_cluster_warning
from pipeline.core.cluster_info import BucketLocation, ClusterInfo, DeclaredWorkers, detect_cluster
from pipeline.core.errors import UserError
from tests.support import ROOT


def load_with_ray_defaults(path):
    return prepare_config(yaml.safe_load(path.read_text()))


@pytest.mark.parametrize("template", ["cluster.yaml", "cluster-local.yaml"])
def test_template_is_valid_and_overrides_insecure_ray_defaults(template):
    config = load_with_ray_defaults(ROOT / template)
    validate_config(config)
    assert config["auth_mode"] == "token"
    commands = [line for key, lines in config.items() if "commands" in key for line in lines]
    assert not re.search(r"0\.0\.0\.0|https?:|pip install", " ".join(commands))
    head_command, worker_command = [command for command in commands if "ray start" in command]
    assert "--dashboard-host=127.0.0.1" in head_command
    assert "--disable-usage-stats" in head_command and "--disable-usage-stats" in worker_command
    packages = {"data_prep", "fsl_models", "pipeline", "search_spaces"}
    assert set(config["file_mounts"].values()) == packages | {"scripts/node"}


@pytest.mark.parametrize(
    ("template", "expected_keys"),
    [
        ("cluster.yaml", "security_group, head_profile, results_bucket"),
        ("cluster-local.yaml", "head_ip, worker_ips, ssh_user, ssh_private_key"),
    ],
)
def test_placeholders_are_in_the_settings_section_and_are_reported(template, expected_keys):
    _, fixed_section = (ROOT / template).read_text().split("Nothing below needs changing")
    assert "FILL_IN" not in fixed_section
    with pytest.raises(UserError, match=rf"FILL_IN for {expected_keys}\."):
        read_cluster_file(ROOT / template)


def test_node_requirements_pin_every_dependency():
    lines = (ROOT / "scripts/node/requirements.txt").read_text().splitlines()[1:]
    pinned_versions = dict(line.split("==") for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dependencies = project["dependencies"]
    for extra in ("cluster", "onnx", "postgres", "pretrained"):
        dependencies += project["optional-dependencies"][extra]
    for requirement in map(Requirement, dependencies):
        assert pinned_versions[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_message"),
    [
        ("format_version: 1", "format_version: 2", "format version 2"),
        ("worker_gpus: 1", "worker_gpus: one", "worker_gpus must be an integer.*got 'one'"),
        ("worker_cpus: 4", "worker_cpus: 0", "worker_cpus must be .* at least 1, got 0"),
        ("data: omniglot", "data:", "data must be a dataset name.*got None"),
        ("worker_cpus: 4", "worker_cpus: 4\n    results_bucket: s3://a", "bucket's name, got 's3:"),
        ("fewshot_search:", "other:", "must define .* metadata.fewshot_search"),
        ("auth_mode: token", "auth_mode: [", "not valid YAML"),
    ],
)
def test_invalid_cluster_file_is_rejected(
    cluster_file_path, valid_text, invalid_text, expected_message
):
    cluster_file_path.write_text(cluster_file_path.read_text().replace(valid_text, invalid_text))
    with pytest.raises(UserError, match=expected_message):
        read_cluster_file(cluster_file_path)


def test_cluster_is_detected_only_on_a_head_while_ray_runs(
    home_directory, cluster_file_path, simulate_head
):
    common_fields = {"address": "127.0.0.2:6379", "dataset": "omniglot"}
    simulate_head(ROOT / "cluster.yaml")
    assert detect_cluster() == ClusterInfo(
        name="fewshot",
        results_bucket=BucketLocation("FILL_IN", "fewshot", "us-west-2"),
        declared_workers=DeclaredWorkers(4, 4, 1),
        **common_fields,
    )
    address_path = simulate_head(cluster_file_path)
    assert detect_cluster() == ClusterInfo(
        name="fewshot-local", declared_workers=DeclaredWorkers(2, 4, 1), **common_fields
    )
    assert detect_cluster("auto") == detect_cluster("127.0.0.2:6379") == detect_cluster()
    address_path.unlink()
    assert detect_cluster() is None
    # A worker has the address file but no bootstrap configuration.
    simulate_head(cluster_file_path)
    (home_directory / "ray_bootstrap_config.yaml").unlink()
    assert detect_cluster() is None


def test_off_cluster_warning_is_omitted_on_a_head(cluster_file_path, simulate_head):
    assert get_off_cluster_warning().endswith("add --cluster cluster-local.yaml")
    simulate_head(cluster_file_path)
    assert get_off_cluster_warning() is None


def test_off_cluster_warning_needs_a_config_without_placeholders(home_directory, cluster_file_path):
    def format_ray_cache():
        return json.dumps({"config": load_with_ray_defaults(cluster_file_path)})

    configured_cache = format_ray_cache()
    cluster_file_path.write_text((ROOT / cluster_file_path.name).read_text())
    (home_directory / "ray-config-4567").write_text(format_ray_cache())
    assert get_off_cluster_warning() is None
    (home_directory / "ray-config-0123").write_text(configured_cache)
    assert get_off_cluster_warning().endswith("add --cluster FILE")
