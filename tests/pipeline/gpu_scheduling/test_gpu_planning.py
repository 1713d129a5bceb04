import socket
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from pipeline.core.devices import LOGICAL_GPUS_VARIABLE, check_cuda_works
from pipeline.core.errors import GpuUnavailableError
from pipeline.distributed.executor import Task, TaskContext
from pipeline.distributed.ray_executor import LocalRayExecutor
from pipeline.planning.gpu_benchmark import run_gpu_benchmark
from pipeline.planning.gpu_settings import add_pretraining_variants, apply_gpu_benchmark
from pipeline.planning.inputs import resolve_inputs
from pipeline.planning.resources import allocate_local_resources
from pipeline.schemas.gpu_benchmark import GpuBenchmark
from pipeline.schemas.request import RunRequest
from pipeline.schemas.resources import ResourceAllocation
from pipeline.tuning.training_task import make_error_message
from tests.support import CPU, create_job

ALL_OPTIMIZATIONS = {"train.capture": True, "train.fused_kernels": True}
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def create_inputs(dataset, space="lmpnet", command="search", **options):
    return resolve_inputs(
        RunRequest(
            command=command, start_time=time.time(), space=space, data=str(dataset.path), **options
        )
    )


def create_allocation(gpu_count, cpu_count=16):
    return ResourceAllocation(
        cpus_per_node=cpu_count,
        gpus_per_node=gpu_count,
        cpus_per_trial=cpu_count // gpu_count,
        gpus_per_trial=1,
        max_concurrent_trials=gpu_count,
        max_trials_per_node=cpu_count,
    )


def create_benchmark(total_rates):
    return GpuBenchmark(
        device_name="A10G",
        eager_rate=50,
        captured_rate=total_rates[1],
        capture_error=None,
        uses_capture=True,
        total_rates=total_rates,
    )


@pytest.mark.parametrize(
    ("total_rates", "options", "expected_fraction", "expected_concurrency"),
    [
        ({1: 100, 2: 190, 4: 350}, {}, 0.25, 16),
        ({1: 100, 2: 190, 4: 195}, {}, 0.5, 8),
        ({1: 100, 2: 104, 4: 90}, {}, 1, 4),
        ({1: 100, 2: 190, 4: 350}, {"trials": 4}, 1, 4),
        ({1: 100, 2: 190, 4: 350}, {"cpus_per_trial": 2}, 0.5, 8),
        ({1: 100, 2: 190, 4: 350}, {"gpus_per_trial": 1.0}, 1, 4),
    ],
)
def test_trials_per_gpu_follow_the_benchmark(
    blobs, total_rates, options, expected_fraction, expected_concurrency
):
    benchmark = GpuBenchmark.from_json(create_benchmark(total_rates).to_json())
    allocation = apply_gpu_benchmark(
        create_inputs(blobs, **options), create_allocation(4), benchmark
    )
    assert allocation.gpus_per_trial == expected_fraction
    assert allocation.max_concurrent_trials == expected_concurrency


@pytest.mark.parametrize(
    ("options", "gpu_count", "expected_count"),
    [
        ({}, 4, 4),
        ({}, 1, 1),
        ({}, 32, 8),
        ({"overrides": ["pretrain.lr_count=2"]}, 0, 2),
        ({"overrides": ["pretrain.lr=0.01"]}, 4, 1),
        ({"space": "ablation_prototypes"}, 4, 1),
        ({"command": "train"}, 4, 1),
    ],
)
def test_pretraining_variants_fill_only_spare_gpus(blobs, options, gpu_count, expected_count):
    inputs = create_inputs(blobs, **options)
    space = add_pretraining_variants(inputs, inputs.space, gpu_count, pretraining_count=1)
    assert len(space.enumerate_values("pretrain.lr")) == expected_count
    assert space.reference["pretrain.lr"] == inputs.space.reference["pretrain.lr"]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("head", "expected_error"),
    [("CrashingHead", "terminated abruptly"), ("UnrepeatableHead", "differs")],
)
def test_failed_capture_selects_eager_execution(blobs, tmp_path, monkeypatch, head, expected_error):
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugins")
    job = create_job(blobs, tmp_path, {"model.head": f"gpu_faults:{head}"}, "protonet")
    benchmark = run_gpu_benchmark([job.config], 1, TaskContext(job, None, CPU, print))
    assert not benchmark.uses_capture and expected_error in benchmark.capture_error
    assert benchmark.total_rates == {1: benchmark.eager_rate} and benchmark.eager_rate > 0
    assert not benchmark.uses_fused_kernels and benchmark.fusion_error is None


@pytest.mark.integration
def test_wrong_gradient_disables_the_fused_kernels(blobs, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugins")
    values = {"model.head": "gpu_faults:NanGradientHead", "train.capture": False}
    job = create_job(blobs, tmp_path, values, "protonet")
    benchmark = run_gpu_benchmark([job.config], 1, TaskContext(job, None, CPU, print))
    assert not benchmark.uses_fused_kernels and "gradient differs" in benchmark.fusion_error
    assert benchmark.total_rates == {1: benchmark.eager_rate}


@pytest.mark.integration
def test_benchmark_measures_concurrent_trials(blobs, tmp_path):
    job = create_job(blobs, tmp_path, {"pretrain.epochs": 1} | ALL_OPTIMIZATIONS)
    benchmark = run_gpu_benchmark([job.config], 3, TaskContext(job, None, CPU, print))
    assert benchmark.uses_capture and benchmark.capture_error is None
    assert benchmark.uses_fused_kernels and benchmark.fusion_error is None
    assert list(benchmark.total_rates) == [1, 2] and min(benchmark.total_rates.values()) > 0


@needs_no_gpu
@pytest.mark.integration
def test_worker_without_working_cuda_stops_the_search(blobs, tmp_path):
    executor = LocalRayExecutor(create_allocation(gpu_count=1, cpu_count=1))
    with (
        closing(executor),
        pytest.raises(GpuUnavailableError, match=socket.gethostname()) as raised,
    ):
        executor.run(Task(repr, create_job(blobs, tmp_path)))
    assert "driver" in str(raised.value) or "no CUDA support" in str(raised.value)
    assert "abort" in make_error_message(raised.value)


def test_unsupported_architecture_is_named(monkeypatch):
    def launch_kernel(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", launch_kernel)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    with pytest.raises(GpuUnavailableError, match=r"V100 has the architecture sm_70.*sm_75, sm_90"):
        check_cuda_works()


@needs_no_gpu
def test_logical_gpus_apply_only_to_a_search(blobs, monkeypatch):
    monkeypatch.setenv(LOGICAL_GPUS_VARIABLE, "4")
    assert allocate_local_resources(create_inputs(blobs)).gpus_per_node == 4
    assert allocate_local_resources(create_inputs(blobs, device="cpu")).gpus_per_node == 0
    assert allocate_local_resources(create_inputs(blobs, command="train")).gpus_per_node == 0
