import os

import pytest

from pipeline.core import machine_limits
from pipeline.core.machine_limits import get_cpu_limit, get_memory_limit

V1_MEMBERSHIP = "4:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/slurm/job_7/step_0\n0::/\n"
V1_FILES = {
    "memory/slurm/job_7/memory.limit_in_bytes": "300000000",
    "memory/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712",
    "memory/slurm/job_8/memory.limit_in_bytes": "1",
    "cpu/slurm/job_7/cpu.cfs_quota_us": "350000",
    "cpu/slurm/job_7/cpu.cfs_period_us": "100000",
    "cpu/slurm/job_7/step_0/cpu.cfs_quota_us": "-1",
    "cpu/slurm/job_7/step_0/cpu.cfs_period_us": "100000",
}
V2_FILES = {
    "job_7/memory.max": "300000000",
    "job_7/task/memory.max": "max",
    "job_7/cpu.max": "350000 100000",
    "job_7/task/cpu.max": "max 100000",
}
CONTAINER_FILES = {"memory.max": "300000000", "cpu.max": "350000 100000"}


@pytest.fixture(autouse=True)
def unlimited_machine(tmp_path, monkeypatch):
    """64 cores, with the cgroup files under `tmp_path`."""
    monkeypatch.setattr(machine_limits, "count_usable_cores", lambda: 64)
    monkeypatch.setattr(machine_limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine_limits, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("membership", "files"),
    [(V1_MEMBERSHIP, V1_FILES), ("0::/job_7/task\n", V2_FILES), ("0::/\n", CONTAINER_FILES)],
)
def test_the_limits_of_the_cgroup_and_its_ancestors_apply(tmp_path, membership, files):
    assert get_cpu_limit() == 64
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (get_cpu_limit(), get_memory_limit()) == (3, 300_000_000)


@pytest.mark.parametrize("memory", [{"MEM_PER_NODE": "600"}, {"MEM_PER_CPU": "100"}])
def test_a_slurm_allocation_applies_without_cgroups(monkeypatch, memory):
    for name, value in (memory | {"CPUS_ON_NODE": "6"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (get_cpu_limit(), get_memory_limit()) == (6, 600 * 2**20)
