"""What Ray's autoscaler is doing: whether workers are starting, and why a launch failed."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.experimental.internal_kv import _internal_kv_get

_V1_STATUS_KEY = "__autoscaling_status"
_SSH_WAIT_STATUS = "waiting-for-ssh"
_LOG_TAIL_BYTES = 2**18
_LAUNCH_ERROR_PATTERN = re.compile(r"Failed to launch \d+ nodes of type \S+: (.+)")
# By EC2's error code. Both quotas count vCPUs, and are 0 for GPU instances in a new account.
_QUOTA_NAMES = {
    "MaxSpotInstanceCountExceeded": "All {family} Spot Instance Requests",
    "VcpuLimitExceeded": "Running On-Demand {family} instances",
}
_QUOTA_FAMILIES = {"g": "G and VT", "p": "P"}
_STANDARD_FAMILY = "Standard (A, C, D, H, I, M, R, T, Z)"


@dataclass(frozen=True)
class AutoscalerStatus:
    """A snapshot. Both fields are false on a cluster without an autoscaler."""

    has_starting_workers: bool
    launch_error: str
    """The latest reason why a worker did not start, with the remedy if it is a quota."""


def read_autoscaler_status(start_time: float) -> AutoscalerStatus:
    """Return the status of autoscaler v1 or v2, without v2's failures before that Unix time."""
    if report := json.loads(_internal_kv_get(_V1_STATUS_KEY) or "{}").get("autoscaler_report"):
        return parse_v1_report(report)
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    failures = [item for item in status.failed_launches if (item.failed_ts_s or 0) > start_time]
    if not failures:
        return AutoscalerStatus(bool(status.pending_nodes or status.pending_launches), "")
    failure = max(failures, key=lambda launch: launch.failed_ts_s or 0)
    # The autoscaler retries at once, so a pending launch is no longer a sign of progress.
    return AutoscalerStatus(
        bool(status.pending_nodes),
        format_launch_error(
            _read_logged_error() or str(failure.details), failure.instance_type_name
        ),
    )


def parse_v1_report(report: dict[str, Any]) -> AutoscalerStatus:
    """Return the status in a report of autoscaler v1, which manages the user's own machines."""
    addresses = ", ".join(address for address, _ in report["failed_nodes"])
    # Such a machine does not boot on demand. If it is off, Ray retries SSH without end.
    has_reachable_node = any(status != _SSH_WAIT_STATUS for *_, status in report["pending_nodes"])
    return AutoscalerStatus(
        has_reachable_node or bool(report["pending_launches"]),
        addresses and f"the setup of {addresses} failed.",
    )


def format_launch_error(cause: str, instance_type: str) -> str:
    """Return the provider's message `cause` as a sentence, and name the quota if it is one."""
    text = f"{instance_type or 'a worker'} did not launch: {cause.strip().rstrip('.')}."
    for code, quota_name in _QUOTA_NAMES.items():
        if code in cause:
            family = _QUOTA_FAMILIES.get(instance_type[:1], _STANDARD_FAMILY)
            text += (
                f' Increase the EC2 quota "{quota_name.format(family=family)}" in the Service '
                "Quotas console of this region, to the vCPUs of all workers."
            )
    return text


def _read_logged_error() -> str:
    """Return the provider's latest message, which autoscaler v2 writes only to the head's log."""
    context = ray.get_runtime_context()
    path = Path(context.get_temp_dir(), context.get_session_name(), "logs", "monitor.log")
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        causes = _LAUNCH_ERROR_PATTERN.findall(file.read().decode(errors="replace"))
    return causes[-1] if causes else ""
