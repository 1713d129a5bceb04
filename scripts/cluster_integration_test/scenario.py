"""The base class of the scenarios, and the search that they share."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from scripts.cluster_integration_test.client_project import SPACE_FILE

SHARED_DIRECTORY = "/home/shared"
"""Writable on every host. Outside them, it is `shared` in the hosts' directory."""
QUICK_OPTIONS = [
    *("--final-seeds=0", "--set=model.width=8", "--set=pretrain.epochs=0"),
    *("--set=train.episodes=18", "--set=eval.episodes=10", "--set=eval.test_episodes=60"),
]
TRIAL_COUNT = 6
SEARCH_OPTIONS = [
    f"--space={SPACE_FILE}",
    f"--data={SHARED_DIRECTORY}/shards",
    f"--trials={TRIAL_COUNT}",
    *QUICK_OPTIONS,
]
"""A search with `PausingHead`, to run in a directory from `copy_project`."""
FAST_HEALTH_CHECKS = {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "4000"}


class Scenario(ABC):
    """One route, on simulated hosts.

    Each `check_*` method is one step. It depends on the state that the previous steps left, and
    returns a description of what it verified.
    """

    @abstractmethod
    def __init__(self, hosts_directory: Path) -> None: ...

    def list_steps(self) -> list[Callable[[], str]]:
        """Return the `check_*` methods, in the order of their definition."""
        return [getattr(self, name) for name in vars(type(self)) if name.startswith("check_")]


def parse_finished_trials(log: str) -> list[int]:
    """Return the numbers of the trials whose end `log` reports, including any duplicates."""
    return [int(number) for number in re.findall(r"left\] Trial (\d+)", log)]


def verify_search(run_directory: Path, log: str, expected_hosts: set[str]) -> str:
    """Assert that each trial ended once without failing, and that exactly these hosts ran trials.

    Args:
        run_directory: The search's `--out`.
        log: The concatenated output of every command that worked on the search.
        expected_hosts: The host names.

    Returns:
        A summary of the result, and of the trials that resumed from a checkpoint.
    """
    result: dict[str, Any] = json.loads((run_directory / "result.json").read_bytes())
    trials = result["trials"]
    assert {trial["state"] for trial in trials} <= {"complete", "stopped"}, trials
    assert sorted(parse_finished_trials(log)) == list(range(len(trials))), log
    host_counts = Counter(attempt["host"] for trial in trials for attempt in trial["starts"])
    assert host_counts.keys() == expected_hosts, host_counts
    resumed_count = sum(
        attempt["episode"] > 0 for trial in trials for _, attempt in pairwise(trial["starts"])
    )
    return (
        f"{len(trials)} trials on {result['dataset']['name']} each ended once, with attempts "
        f"{dict(host_counts)}; {resumed_count} resumed from a checkpoint"
    )
