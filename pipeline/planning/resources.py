"""Detection of the available CPUs and GPUs, and their allocation to trials."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.devices import describe_device, get_logical_gpu_count, select_device
from pipeline.core.errors import UserError
from pipeline.core.machine_limits import get_cpu_limit, get_memory_limit
from pipeline.planning.inputs import ResolvedInputs
from pipeline.schemas.request import RunRequest
from pipeline.schemas.resources import MAX_CPU_TRIALS_PER_NODE, NodeSize, ResourceAllocation
from search_spaces import Space

# PyTorch, an episode's activations at 84 px, and the cached embeddings of a validation.
_MEMORY_BYTES_PER_TRIAL = 4_000_000_000
_LOGICAL_GPU_NAME = "logical GPU on the CPU"


def allocate_local_resources(inputs: ResolvedInputs) -> ResourceAllocation:
    """Allocate this machine, within the limits of its container or its Slurm job."""
    request, cpu_count = inputs.request, get_cpu_limit()
    _validate_request(request, cpu_count, "this machine")
    gpu_count, gpu_name = _detect_gpus(request)
    max_trials = max(1, get_memory_limit() // _MEMORY_BYTES_PER_TRIAL)
    if gpu_name == _LOGICAL_GPU_NAME:
        cpu_count, max_trials = max(cpu_count, gpu_count), max(max_trials, gpu_count)
    allocation = _allocate_node(request, inputs.space, NodeSize(cpu_count, gpu_count), max_trials)
    return replace(allocation, gpu_name=gpu_name)


def _detect_gpus(request: RunRequest) -> tuple[int, str]:
    """Return the number and the model name of the GPUs that `request` may use."""
    if request.is_search and request.device != "cpu" and (count := get_logical_gpu_count()):
        return count, _LOGICAL_GPU_NAME
    device = select_device("cuda" if request.gpus_per_trial else request.device)
    return torch.cuda.device_count() if device.type == "cuda" else 0, describe_device(device)


def validate_cluster_request(request: RunRequest, cluster: ClusterInfo) -> None:
    """Raise UserError if `request` contradicts itself, or the workers that `cluster` declares."""
    declared = cluster.declared_workers
    _validate_request(
        request, declared.cpus if declared else math.inf, f"a worker of {cluster.name}"
    )
    if declared is None:
        return
    if (request.gpus_per_trial or request.device == "cuda") and not declared.gpus:
        raise UserError(
            f"a GPU was requested, but the workers of {cluster.name} have none. Remove --device "
            "cuda and --gpus-per-trial, or set worker_gpus in the cluster file."
        )
    if not declared.count:
        raise UserError(f"{cluster.name} allows no workers. Increase max_workers in its file.")


def allocate_cluster_resources(
    inputs: ResolvedInputs, cluster_name: str, nodes: Sequence[NodeSize]
) -> ResourceAllocation:
    """Allocate `nodes`, which either all have GPUs or all have none. A trial fits on each."""
    allocation = _allocate_nodes(inputs.request, inputs.space, nodes)
    gpu_name = _LOGICAL_GPU_NAME if get_logical_gpu_count() else "GPU"
    return replace(allocation, cluster_name=cluster_name, gpu_name=gpu_name)


def get_max_trials_per_gpu(inputs: ResolvedInputs, allocation: ResourceAllocation) -> int:
    """Return the most trials per GPU with which every GPU still has trials, and each a core."""
    cpus_per_trial = inputs.request.cpus_per_trial or 1
    per_gpu = min(
        min(max_trials, node.cpus // cpus_per_trial) // node.gpus
        for node, max_trials in _get_trial_limits(allocation).items()
    )
    gpu_count = allocation.gpu_count
    trial_count = _get_max_trial_count(inputs.request, inputs.space, gpu_count * per_gpu)
    return max(1, min(per_gpu, trial_count // gpu_count))


def _get_trial_limits(allocation: ResourceAllocation) -> dict[NodeSize, int]:
    """Map each size of node to the most trials that its memory allows."""
    machine = NodeSize(allocation.cpus_per_node, allocation.gpus_per_node)
    limits = {node: _get_node_trial_limit(node) for node in allocation.nodes}
    return limits or {machine: allocation.max_trials_per_node}


def _get_node_trial_limit(node: NodeSize) -> int:
    return max(1, node.memory_bytes // _MEMORY_BYTES_PER_TRIAL) if node.memory_bytes else node.cpus


def share_gpus(
    inputs: ResolvedInputs, allocation: ResourceAllocation, trials_per_gpu: int
) -> ResourceAllocation:
    """Return `allocation` with `trials_per_gpu` trials on each GPU."""
    request = replace(inputs.request, gpus_per_trial=1 / trials_per_gpu)
    if allocation.nodes:
        shared = _allocate_nodes(request, inputs.space, allocation.nodes)
    else:
        ((machine, max_trials),) = _get_trial_limits(allocation).items()
        shared = _allocate_node(request, inputs.space, machine, max_trials)
    return replace(shared, cluster_name=allocation.cluster_name, gpu_name=allocation.gpu_name)


def _get_max_trial_count(request: RunRequest, space: Space, default: int) -> int:
    if space.is_grid:
        return len(space.enumerate_grid_points())
    return (request.trials or default) if space.parameters else 1


def _validate_request(request: RunRequest, cpu_count: float, node_description: str) -> None:
    if request.gpus_per_trial and request.device == "cpu":
        raise UserError("--gpus-per-trial contradicts --device cpu. Remove one of them.")
    if (request.cpus_per_trial or 1) > cpu_count:
        raise UserError(
            f"--cpus-per-trial is {request.cpus_per_trial}, but {node_description} has "
            f"{cpu_count} cores. Use at most {cpu_count}."
        )


def _allocate_nodes(
    request: RunRequest, space: Space, nodes: Sequence[NodeSize]
) -> ResourceAllocation:
    """Allocate each node for its share of the trials, and give every trial the smallest size."""
    weights = [node.gpus or node.cpus for node in nodes]
    node_allocations = [
        _allocate_node(request, space, node, _get_node_trial_limit(node), weight, sum(weights))
        for node, weight in zip(nodes, weights, strict=True)
    ]
    allocation = replace(
        min(node_allocations, key=lambda allocation: allocation.cpus_per_trial),
        cpus_per_node=min(node.cpus for node in nodes),
        gpus_per_node=min(node.gpus for node in nodes),
        nodes=tuple(nodes),
        memory_bytes_per_trial=min(_MEMORY_BYTES_PER_TRIAL, *(node.memory_bytes for node in nodes)),
    )
    slot_count = allocation.count_trial_slots(nodes)
    trial_count = _get_max_trial_count(request, space, slot_count)
    return replace(allocation, max_concurrent_trials=min(trial_count, slot_count))


def _allocate_node(
    request: RunRequest,
    space: Space,
    node: NodeSize,
    max_trials: int,
    weight: int = 1,
    total_weight: int = 1,
) -> ResourceAllocation:
    """Allocate a node that runs `weight / total_weight` of the trials, and `max_trials` at once."""
    gpu_fraction = (request.gpus_per_trial or 1.0) if node.gpus else 0.0
    trial_count = _get_max_trial_count(request, space, total_weight * node.cpus)
    # Small networks have more throughput as many one-thread trials than as few multithreaded ones.
    concurrency = min(
        node.gpus * int(1 / gpu_fraction) if node.gpus else MAX_CPU_TRIALS_PER_NODE,
        math.ceil(trial_count * weight / total_weight),
        node.cpus,
        max_trials,
    )
    cpus_per_trial = request.cpus_per_trial or node.cpus // concurrency
    return ResourceAllocation(
        cpus_per_node=node.cpus,
        gpus_per_node=node.gpus,
        cpus_per_trial=cpus_per_trial,
        gpus_per_trial=gpu_fraction,
        max_concurrent_trials=min(concurrency, node.cpus // cpus_per_trial),
        max_trials_per_node=max_trials,
    )
