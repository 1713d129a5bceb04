"""Compare the libraries on a cluster's nodes with the driver's."""

from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.core.errors import UserError

WORKER_LIBRARIES = (
    *("filelock", "numpy", "pillow", "pyarrow", "pyyaml", "rich", "safetensors", "scipy"),
    *("torch", "torchvision"),
)
"""The distributions that any trial imports."""

_Versions = Mapping[str, str | None]


class LibraryChecker:
    """Checks each node once, in the background, for the distributions named in `libraries`."""

    def __init__(self, libraries: Sequence[str]) -> None:
        # A closure is pickled by value, so it also runs on a node that cannot import this module.
        def read_versions() -> _Versions:
            from importlib.metadata import distributions

            found = {name: next(iter(distributions(name=name)), None) for name in libraries}
            return {name: item.version if item else None for name, item in found.items()}

        self._expected_versions = read_versions()
        self._remote_function: Any = ray.remote(num_cpus=0)(read_versions)
        self._known_node_ids: set[str] = set()
        self._pending_checks: dict[Any, str] = {}

    def check_nodes(self, node_names: Mapping[str, str], timeout_seconds: float) -> None:
        """Start the check of each new node, and evaluate those that end within the timeout.

        Args:
            node_names: The name to show for each node, by node id.
            timeout_seconds: A later call evaluates the checks that take longer.

        Raises:
            UserError: A node lacks a library, or has another minor version than the driver.
        """
        for node_id in node_names.keys() - self._known_node_ids:
            strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
            object_ref = self._remote_function.options(scheduling_strategy=strategy).remote()
            self._pending_checks[object_ref] = node_names[node_id]
            self._known_node_ids.add(node_id)
        if not (pending := list(self._pending_checks)):
            return
        ready, _ = ray.wait(pending, num_returns=len(pending), timeout=timeout_seconds)
        problems = {self._pending_checks.pop(ref): self._get_problems(ref) for ref in ready}
        if lines := [f"  {name}: {text}" for name, text in sorted(problems.items()) if text]:
            header = "these nodes cannot run trials. Install the driver's versions on them:"
            raise UserError("\n".join([header, *lines]))

    def _get_problems(self, object_ref: Any) -> str:
        try:
            return "; ".join(find_mismatches(self._expected_versions, ray.get(object_ref)))
        except RuntimeEnvSetupError as error:
            return f"its runtime environment failed: {str(error).strip().splitlines()[-1]}"
        except RayError:
            return ""  # The node has left the cluster.


def find_mismatches(expected_versions: _Versions, versions: _Versions) -> list[str]:
    """Describe each library that is missing, or that differs in its major or minor version."""
    return [
        f"{name} is {versions[name] or 'missing'}, but {expected} on the driver"
        for name, expected in expected_versions.items()
        if expected and (versions[name] or "").split(".")[:2] != expected.split(".")[:2]
    ]
