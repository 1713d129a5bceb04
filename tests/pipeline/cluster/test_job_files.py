"""search.sbatch, the Dockerfile and rayjob.yaml. The cluster integration test runs them."""

import re
import shlex

import pytest
import yaml

from pipeline.cluster.slurm import get_allocated_node_size
from pipeline.core.source_files import PROJECT_PACKAGES
from pipeline.search import _create_parser
from tests.support import ROOT


@pytest.mark.parametrize(("gpu_ids", "expected_count"), [("", 0), ("NoDevFiles", 0), ("2,5", 2)])
def test_a_slurm_node_declares_only_the_jobs_share(monkeypatch, gpu_ids, expected_count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu_ids)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")
    assert get_allocated_node_size() == (1, expected_count, 500 * 2**20)


def test_the_image_contains_every_package_and_only_files_in_the_build_context():
    sources = re.findall(r"(?m)^COPY (\S+)", (ROOT / "Dockerfile").read_text())
    assert set(sources) == {*PROJECT_PACKAGES, "scripts/node/requirements.txt"}
    assert set(re.findall(r"(?m)^!(\S+)", (ROOT / ".dockerignore").read_text())) == set(sources)
    python_version = (ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{python_version}-slim" in (ROOT / "Dockerfile").read_text()


def test_the_ray_job_writes_to_its_volume_claim_with_the_images_ray():
    claim, job = yaml.safe_load_all((ROOT / "rayjob.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    pod = cluster["headGroupSpec"]["template"]["spec"]
    (volume,), (mount,) = pod["volumes"], pod["containers"][0]["volumeMounts"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert mount["name"] == volume["name"]
    command = shlex.split(job["spec"]["entrypoint"])
    assert command[:6] == ["env", "--chdir", mount["mountPath"], "python", "-m", "pipeline.search"]
    _create_parser().parse_args(command[6:])
    requirements = (ROOT / "scripts/node/requirements.txt").read_text().splitlines()
    assert f"ray=={cluster['rayVersion']}" in requirements
