"""The CPUs and memory that this process may use, under cgroup v1, cgroup v2 and Slurm."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from data_prep.images.worker_pool import count_usable_cores

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


def get_cpu_limit() -> int:
    """Return the minimum of the CPU affinity, the cgroups' quotas and the Slurm allocation."""
    limits = [count_usable_cores(), float(os.environ.get("SLURM_CPUS_ON_NODE") or math.inf)]
    for directory in _iter_cgroup_directories("cpu"):
        v1_fields = _read_fields(directory, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match _read_fields(directory, "cpu.max") or v1_fields:
            # No quota is written as `max` in v2, and as -1 in v1.
            case [quota, period] if quota.isdecimal():
                limits.append(int(quota) / int(period))
    return max(1, int(min(limits)))


def get_memory_limit() -> int:
    """Return the minimum of the physical memory, the cgroups' limits and Slurm's, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for directory in _iter_cgroup_directories("memory"):
        fields = _read_fields(directory, "memory.max", "memory.limit_in_bytes")
        limits += [int(field) for field in fields if field.isdecimal()]
    # Many sites account for memory without enforcing it. `--mem=0` requests all of it.
    per_node, per_cpu, cpu_count = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if mebibytes := per_node or per_cpu * cpu_count:
        limits.append(mebibytes * 2**20)
    return min(limits)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, because a limit on any of them applies."""
    lines = _CGROUP_MEMBERSHIP_PATH.read_text() if _CGROUP_MEMBERSHIP_PATH.exists() else ""
    for line in lines.splitlines():
        _, controllers, group = line.split(":", 2)
        # The line of cgroup v2 lists no controller.
        if not controllers or controller in controllers.split(","):
            mount_point = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            relative_path = PurePosixPath(group.lstrip("/"))
            yield from (mount_point / path for path in (relative_path, *relative_path.parents))


def _read_fields(directory: Path, *file_names: str) -> list[str]:
    """Return the whitespace-separated fields of those files that exist and are readable."""
    paths = (directory / name for name in file_names)
    return [
        field for path in paths if os.access(path, os.R_OK) for field in path.read_text().split()
    ]
