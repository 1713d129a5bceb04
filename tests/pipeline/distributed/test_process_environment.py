"""A search's processes under a proxy, a long TMPDIR, `uv run`, SIGHUP and SIGKILL."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest
import ray

from tests.pipeline.mlflow_store import read_runs
from tests.pipeline.tuning.search_process import (
    TRIAL_FINISHED_PATTERN,
    assert_processes_exit,
    build_search_command,
    list_descendants,
    read_until,
)
from tests.support import ROOT, run_module, start_module

pytestmark = pytest.mark.integration


def test_search_ignores_the_proxy_accepts_a_long_tmpdir_and_stops_on_sighup(blobs, tmp_path):
    (temp_directory := tmp_path / ("t" * 60)).mkdir()
    command = [*build_search_command(blobs, episode_count=18), "--trials", 500]
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], url)
        environment |= {"no_proxy": None, "NO_PROXY": None, "TMPDIR": str(temp_directory)}
        # Under nohup, the driver would inherit an ignored SIGHUP.
        restore_sighup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
        with start_module(
            *command, cwd=tmp_path, env=environment, preexec_fn=restore_sighup
        ) as driver:
            read_until(driver.stderr, TRIAL_FINISHED_PATTERN)
            descendants = list_descendants(driver)
            driver.send_signal(signal.SIGHUP)
            driver.communicate(timeout=60)
        proxy.setblocking(False)
        with suppress(BlockingIOError):
            pytest.fail(f"the proxy received {proxy.accept()[0].recv(200)!r}")
    assert driver.returncode == 130
    assert_processes_exit(descendants)
    assert "RUNNING" not in {run.info.status for run in read_runs(tmp_path)[1]}


def test_ray_api_call_without_a_connection_starts_no_ray(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda: pytest.fail("ray.init() was called"))
    with pytest.raises(ray.exceptions.RaySystemError, match="not been started"):
        ray.put(0)


def test_uv_run_copies_no_files_and_a_killed_driver_leaves_no_process(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(b"private")
    (tmp_path / "driver.py").write_text(
        "import os, time\n"
        "from pipeline.distributed.environment import configure_ray_environment\n"
        "configure_ray_environment(joins_cluster=False)\n"
        "import ray\n"
        "from pipeline.distributed.ray_runtime import start_local_ray\n"
        "with start_local_ray(1, 0):\n"
        "    print(os.getpid(), dict(ray.get_runtime_context().runtime_env), flush=True)\n"
        "    time.sleep(600)\n"
    )
    # Ray recognizes `uv run` by the command line of an ancestor process.
    (tmp_path / "run").write_text(f"PYTHONPATH={ROOT} {sys.executable} driver.py; true")
    command = ["uv", "run", "python", "driver.py"]
    with subprocess.Popen(
        command, executable=shutil.which("bash"), cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as parent:
        driver_pid, runtime_env = parent.stdout.readline().split(maxsplit=1)
        descendants = list_descendants(parent)
        os.kill(int(driver_pid), signal.SIGKILL)
    assert "working_dir" not in runtime_env
    assert len(descendants) > 4
    assert_processes_exit(descendants)


def test_driver_survives_garbage_collection_in_another_thread_during_shutdown(tmp_path):
    (tmp_path / "driver.py").write_text(
        "import threading\n"
        "from pipeline.distributed.environment import configure_ray_environment\n"
        "configure_ray_environment(joins_cluster=False)\n"
        "import ray\n"
        "from pipeline.distributed.ray_runtime import start_local_ray\n"
        "def discard_in_cycles(references):\n"
        "    while ray.is_initialized():\n"
        "        pass\n"
        "    while references:\n"
        "        cycle = [references.pop(), [[] for _ in range(5000)]]\n"
        "        cycle.append(cycle)\n"
        "with start_local_ray(1, 0):\n"
        "    references = [ray.put(index) for index in range(300)]\n"
        "    threading.Thread(target=discard_in_cycles, args=[references]).start()\n"
        "print('survived')\n"
    )
    assert run_module("driver", cwd=tmp_path).stdout == "survived\n"
