"""The choice of a search's executor: a private Ray, or a cluster."""

import math
from dataclasses import replace
from functools import partial

from pipeline.core.cluster_info import ClusterInfo
from pipeline.core.source_files import find_plugin_sources, list_project_files, list_source_files
from pipeline.distributed.cluster_executor import ClusterExecutor
from pipeline.distributed.cluster_workers import WorkerRequirements
from pipeline.distributed.library_check import WORKER_LIBRARIES
from pipeline.distributed.ray_executor import LocalRayExecutor, RayExecutor
from pipeline.planning.inputs import ResolvedInputs
from pipeline.planning.planner import runs_trials_in_driver
from pipeline.planning.resources import (
    allocate_cluster_resources,
    allocate_local_resources,
    validate_cluster_request,
)
from pipeline.schemas.config import Config, list_component_names


def create_executor(inputs: ResolvedInputs, cluster: ClusterInfo | None) -> RayExecutor:
    """Return the executor for `cluster`, or for this machine if it is None. Close it afterwards."""
    if cluster is None:
        allocation = allocate_local_resources(inputs)
        if runs_trials_in_driver(inputs, allocation):
            cpu_count = allocation.cpus_per_node
            allocation = replace(allocation, cpus_per_trial=cpu_count, max_concurrent_trials=1)
        return LocalRayExecutor(allocation)
    request = inputs.request
    validate_cluster_request(request, cluster)
    uses_gpus = {"cpu": False, "cuda": True}.get(request.device or "")
    if request.gpus_per_trial:
        uses_gpus = True
    elif uses_gpus is None and cluster.declared_workers:
        uses_gpus = bool(cluster.declared_workers.gpus)
    uses_timm = Config.from_values(inputs.space.reference).model.uses_timm_backbone
    requirements = WorkerRequirements(
        libraries=[*WORKER_LIBRARIES, *(["timm"] if uses_timm else [])],
        min_cpus=request.cpus_per_trial or 1,
        uses_gpus=uses_gpus,
        deadline=request.start_time + (request.time_limit or math.inf),
    )
    plugin_files = list_source_files(find_plugin_sources(list_component_names(inputs.space)))
    return ClusterExecutor(
        cluster,
        requirements,
        partial(allocate_cluster_resources, inputs, cluster.name),
        list_project_files() | plugin_files,
        inputs.stored_dataset.fingerprint,
    )
