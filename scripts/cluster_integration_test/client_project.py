"""Create the user's copy of the project on the client host, with its cluster file and inputs."""

import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.core.devices import LOGICAL_GPUS_VARIABLE
from scripts.cluster_integration_test.hosts import IP_ADDRESSES, Host

PROJECT_ROOT = Path(__file__).parents[2]
CLUSTER_FILE = "cluster-local.yaml"
# These names contain shell metacharacters, to detect missing quoting.
SPACE_FILE = "Ann's $(space).yaml"
IMAGE_DIRECTORY = "my photos; 2024"
PRIVATE_CONTENT = "must-stay-on-the-client"
"""The content of the files that must be neither uploaded nor overwritten."""

_PRIVATE_FILES = (".venv/x", ".git/x", "runs/local/x", "mlflow.db", "notes.txt", "pipeline/.env")
_SOURCE_DIRECTORIES = ("data_prep", "fsl_models", "pipeline", "search_spaces", "scripts/node")
_CLUSTER_SETTINGS = {
    "head_ip": IP_ADDRESSES["head"],
    "worker_ips": f"[{IP_ADDRESSES['worker1']}, {IP_ADDRESSES['worker2']}]",
    "ssh_user": "root",
    "ssh_private_key": "~/.ssh/a key",
    "data": "glyphs",
    "worker_cpus": "2",
    "worker_gpus": "1",
}
_SPACE_YAML = """\
reference:
  model.head: pausing_head:PausingHead
  model.backbone: conv4_pooled
search:
  train.lr: {log: [0.0003, 0.01]}
"""
# The nodes cannot reach a package index, so they reuse this environment's site-packages.
_OFFLINE_INSTALL_SCRIPT = """\
{python} -m venv --without-pip venv
echo {site_packages} > "$(echo venv/lib/python3*/site-packages)/shared_packages.pth"
echo "#!$PWD/venv/bin/python" > venv/bin/ray
echo 'from ray.scripts.scripts import main; main()' >> venv/bin/ray
chmod +x venv/bin/ray
"""


def copy_project(project_directory: Path) -> None:
    """Copy the project's source there, with a space that uses the plug-in `PausingHead`."""
    for name in _SOURCE_DIRECTORIES:
        shutil.copytree(PROJECT_ROOT / name, project_directory / name)
    shutil.copy(Path(__file__).with_name("pausing_head.py"), project_directory)
    (project_directory / SPACE_FILE).write_text(_SPACE_YAML)


def create_client_project(client: Host, ssh_key_path: Path) -> Path:
    """Create ~/project on `client`, install the SSH key, and return the project's external path."""
    project_directory = client.home_directory / "project"
    copy_project(project_directory)
    for name in _PRIVATE_FILES:
        (project_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (project_directory / name).write_text(PRIVATE_CONTENT)
    (client.home_directory / ".ssh").mkdir()
    shutil.copy(ssh_key_path, client.home_directory / ".ssh" / "a key")
    _write_cluster_file(project_directory / CLUSTER_FILE)
    patch_install_script(project_directory / "scripts/node/install.sh")
    with (project_directory / "scripts/node/environment.sh").open("a") as script:
        script.write(f"export {LOGICAL_GPUS_VARIABLE}=1\n")
    _write_images(project_directory / IMAGE_DIRECTORY)
    return project_directory


def _write_cluster_file(path: Path) -> None:
    text = (PROJECT_ROOT / CLUSTER_FILE).read_text()
    for key, value in _CLUSTER_SETTINGS.items():
        text, match_count = re.subn(rf"(?m)^(    {key}: (&\w+ )?)\S+", rf"\g<1>{value}", text)
        assert match_count == 1, f"expected one {key} setting in {CLUSTER_FILE}, got {match_count}"
    path.write_text(text)


def patch_install_script(path: Path) -> None:
    """Make the copy of install.sh at `path` work without a package index."""
    replacement = _OFFLINE_INSTALL_SCRIPT.format(
        python=shlex.quote(sys.executable), site_packages=shlex.quote(sysconfig.get_path("purelib"))
    )
    text, match_count = re.subn(
        r"(?s)hash python3.*requirements.txt\n", replacement, path.read_text()
    )
    assert match_count == 1, f"cannot find the installation commands to replace in {path}"
    path.write_text(text)


def _write_images(image_directory: Path) -> None:
    """Write 20 MB of incompressible images, enough to dominate a worker's network traffic."""
    rng = np.random.default_rng(0)
    for split, class_count in (("train", 24), ("val", 8), ("test", 8)):
        for class_index in range(class_count):
            class_directory = image_directory / split / f"{split}_{class_index}"
            class_directory.mkdir(parents=True)
            pattern = rng.normal(128, 8, (2, 2, 3)).repeat(32, 0).repeat(32, 1)
            for image_index in range(40):
                image = Image.fromarray(rng.normal(pattern, 40).clip(0, 255).astype(np.uint8))
                image.save(class_directory / f"{image_index}.png", compress_level=0)
