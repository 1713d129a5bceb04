"""Run one scenario: `python -m ...run_steps ROUTE HOSTS_DIRECTORY SHARD_DIRECTORY`."""

import os
import shutil
import sys
import time
from pathlib import Path

from scripts.cluster_integration_test.aws_scenario import AwsScenario
from scripts.cluster_integration_test.ray_scenario import RayScenario
from scripts.cluster_integration_test.scenario import Scenario
from scripts.cluster_integration_test.slurm_scenario import SlurmScenario
from scripts.cluster_integration_test.ssh_scenario import SshScenario

_SCENARIOS: dict[str, type[Scenario]] = {
    "ssh": SshScenario,
    "ray": RayScenario,
    "slurm": SlurmScenario,
    "aws": AwsScenario,
}


def main() -> None:
    assert os.getpid() == 1, "run `python -m scripts.cluster_integration_test` instead"
    route, hosts_directory, shard_directory = sys.argv[1:]
    start_time = time.monotonic()
    shutil.copytree(shard_directory, Path(hosts_directory, "shared/shards"))
    scenario = _SCENARIOS[route](Path(hosts_directory))
    for step in scenario.list_steps():
        description = step()
        print(f"{time.monotonic() - start_time:4.0f} s  {description}", flush=True)


if __name__ == "__main__":
    main()
