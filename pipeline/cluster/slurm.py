"""The batch step of search.sbatch: `python -m pipeline.cluster.slurm MODULE [ARGUMENT...]`.

It starts a Ray node on each node of the allocation, and runs `python -m MODULE` on that cluster. On
one node, MODULE starts its own private Ray. After SIGUSR1 (the time limit) or SIGTERM (preemption),
it has MODULE save its checkpoints and stop. After SIGUSR1, it then requeues the job.
"""

import logging
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pipeline.cli import run_command
from pipeline.core.child_processes import stop_process
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine_limits import get_cpu_limit, get_memory_limit
from pipeline.distributed.environment import configure_ray_environment
from pipeline.distributed.ray_node import run_ray_node
from pipeline.schemas.resources import NodeSize

logger = logging.getLogger(__name__)

_WORKER_OPTION = "--worker-of"
_WORKER_STARTUP_TIMEOUT_SECONDS = 300
_WORKER_SHUTDOWN_TIMEOUT_SECONDS = 15
# search.sbatch reserves 90 s before the time limit. By default, SIGKILL follows SIGTERM after 30 s.
_CHECKPOINT_TIMEOUT_SECONDS = {
    signal.SIGUSR1: 45,
    **dict.fromkeys((signal.SIGTERM, signal.SIGINT, signal.SIGHUP), 20),
}
_COMMAND_SHUTDOWN_TIMEOUT_SECONDS = 20
# Ends a loop of jobs that are each too short to make progress.
_MAX_RESTARTS = 50


class _JobEnding(KeyboardInterrupt):
    """Slurm has announced the end of the job with `first_signal`."""

    def __init__(self, first_signal: signal.Signals) -> None:
        self.first_signal = first_signal


def _install_signal_handlers() -> list[signal.Signals]:
    """Make Slurm's first signal raise `_JobEnding`, and return a list that collects all of them."""
    received_signals: list[signal.Signals] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal.Signals(signal_number))
        if len(received_signals) == 1:
            raise _JobEnding(received_signals[0])

    for signal_number in _CHECKPOINT_TIMEOUT_SECONDS:
        signal.signal(signal_number, handle_signal)
    return received_signals


def get_allocated_node_size() -> NodeSize:
    """Return the job's share of this node."""
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").removeprefix("NoDevFiles")
    gpu_count = len(list(filter(None, gpu_ids.split(","))))
    return NodeSize(get_cpu_limit(), gpu_count, get_memory_limit())


@contextmanager
def _block_sigterm() -> Iterator[None]:
    """Processes that start in this context, and their descendants, never receive SIGTERM.

    Slurm may send it to all of a job's processes at once, but a checkpoint needs a running Ray.
    """
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)


@contextmanager
def _run_node(head_address: str | None) -> Iterator[str]:
    """Run Ray on the job's share of this node, and yield the cluster's address."""
    with ExitStack() as stack:
        with _block_sigterm():
            node = run_ray_node(get_allocated_node_size(), head_address, signal.SIGKILL)
            address = stack.enter_context(node)
        yield address


@contextmanager
def _run_cluster() -> Iterator[str]:
    """Run Ray's head here and a worker on each other node, and yield the cluster's address."""
    # Other users can reach the ports. srun passes the environment, which they cannot read.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Ray then declares a silent node dead after 30 s instead of 65.
    os.environ.setdefault("RAY_health_check_timeout_ms", "3000")
    configure_ray_environment(joins_cluster=True)
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]
    node_names = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.split()
    node_names.remove(os.environ["SLURMD_NODENAME"])
    with _run_node(None) as address:
        # One step for each node, so that a failed node ends no other.
        steps = {name: _start_worker_step(name, address) for name in node_names}
        try:
            _wait_for_worker_steps(steps)
            yield address
        finally:
            _stop_worker_steps(list(steps.values()))


def _start_worker_step(node_name: str, address: str) -> subprocess.Popen[bytes]:
    command = [
        # Slurm may send SIGTERM to each descendant of the batch step, and srun would then kill its
        # step, before the checkpoints are saved.
        *("setsid", "--fork"),
        *("srun", "--nodes=1", "--ntasks=1", f"--nodelist={node_name}", "--whole", "--export=ALL"),
        *(sys.executable, "-m", "pipeline.cluster.slurm", _WORKER_OPTION, address),
    ]
    # The GPU ids of this node mean nothing on another. Slurm sets that node's.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _wait_for_worker_steps(steps: dict[str, subprocess.Popen[bytes]]) -> None:
    """Wait for the line that each step prints once its Ray node is running."""
    deadline = time.monotonic() + _WORKER_STARTUP_TIMEOUT_SECONDS
    for node_name, step in steps.items():
        assert step.stdout
        readable, _, _ = select.select([step.stdout], [], [], max(0, deadline - time.monotonic()))
        if not (readable and step.stdout.readline()):
            logger.warning(f"Ray did not start on {node_name}. Continuing without that node.")


def _stop_worker_steps(steps: list[subprocess.Popen[bytes]]) -> None:
    for step in steps:
        assert step.stdin
        step.stdin.close()
    deadline = time.monotonic() + _WORKER_SHUTDOWN_TIMEOUT_SECONDS
    for step in steps:
        assert step.stdout
        # The output closes when srun exits. Slurm kills a step that outlives the job.
        select.select([step.stdout], [], [], max(0, deadline - time.monotonic()))


def _run_worker(address: str) -> None:
    """Run a Ray node until the batch step closes this process's standard input."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with _run_node(address):
        print(socket.gethostname(), flush=True)
        sys.stdin.read()


def _run_module(module_arguments: list[str]) -> int:
    """Run the module on the whole allocation, and return its exit code."""
    with ExitStack() as stack:
        command = [sys.executable, "-m", *module_arguments]
        if int(os.environ["SLURM_JOB_NUM_NODES"]) > 1:
            command.append(f"--ray-address={stack.enter_context(_run_cluster())}")
        with _block_sigterm():
            process = subprocess.Popen(command)
        try:
            return process.wait()
        except _JobEnding as ending:
            # SIGHUP interrupts the stages that do not poll the stop request, such as scoring.
            timeouts = {
                signal.SIGUSR2: _CHECKPOINT_TIMEOUT_SECONDS[ending.first_signal],
                signal.SIGHUP: _COMMAND_SHUTDOWN_TIMEOUT_SECONDS,
            }
            stop_process(process, timeouts)
            raise


def _requeue_job() -> None:
    job_id, remedy = os.environ["SLURM_JOB_ID"], "Submit the same command again to resume."
    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= _MAX_RESTARTS:
        raise RunError(f"job {job_id} was already requeued {_MAX_RESTARTS} times. {remedy}")
    logger.warning(f"Job {job_id} is near its time limit. Requeueing it, to resume the search.")
    # Slurm ends this job, including scontrol, as soon as it accepts the request.
    if subprocess.run(["scontrol", "requeue", job_id]).returncode > 0:
        raise RunError(f"Slurm did not requeue job {job_id}. {remedy}")


def main() -> None:
    if "SLURM_JOB_ID" not in os.environ or not sys.argv[1:]:
        raise UserError(
            "this module runs inside a Slurm job. Submit it with `sbatch search.sbatch`."
        )
    # Without the device cgroup, a job that requested no GPU could see those of other jobs.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    if sys.argv[1] == _WORKER_OPTION:
        _run_worker(sys.argv[2])
        return
    received_signals = _install_signal_handlers()
    try:
        sys.exit(_run_module(sys.argv[1:]))
    except _JobEnding:
        # Slurm itself requeues a preempted job, and a cancelled one must not run again.
        if set(received_signals) != {signal.SIGUSR1}:
            raise
        _requeue_job()


if __name__ == "__main__":
    run_command(main)
