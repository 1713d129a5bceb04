"""The commands, sizes and timeouts of the report's parts."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_report.runner import Part
from data_prep.images.worker_pool import count_usable_cores

PART_NAMES = ("tests", "training", "profile", "search", "concurrency", "test", "pretraining")
"""In order of execution, which is also their priority if the overall time limit is reached."""

_COMPILED_STAGES = ("training", "pretraining", "test")
# Without a GPU, these need the interpreter that conftest.py enables, and `make test` runs them.
_KERNEL_TEST_PATHS = (
    "tests/fsl_models/test_fused_kernels.py",
    "tests/pipeline/data/test_augmentation_kernel.py",
)
_MAX_TEST_PROCESSES = 8
# A CPU run only checks that each part works, so its timeouts need only catch a hang.
CPU_TIMEOUT_FACTOR = 4
_TINY_OVERRIDES = (
    *("train.way=2", "train.shot=1", "train.query=1", "pretrain.batch=4"),
    *("eval.shot=1", "eval.query=2"),
)
_GPU_SEARCH_ARGUMENTS = ("--time=160s", "--final-seeds=1", "--set=pretrain.epochs=3")
_CPU_SEARCH_ARGUMENTS = (
    *("--trials=2", "--set=model.backbone=conv4", "--set=model.width=8"),
    *("--set=pretrain.epochs=0.1", "--set=train.episodes=18", "--set=eval.episodes=4"),
    *("--set=eval.test_episodes=8", *(f"--set={override}" for override in _TINY_OVERRIDES)),
)


def create_stages(
    names: Sequence[str],
    *,
    has_gpu: bool,
    data: str | None,
    work_directory: Path,
    search_arguments: Sequence[str] | None,
) -> list[list[Part]]:
    """Return the parts in `names`, grouped into stages whose parts run concurrently.

    Args:
        names: A subset of `PART_NAMES`.
        has_gpu: If False, every part runs at a tiny size.
        data: The value of `--data`. If None, the `setup` part generates images.
        work_directory: A temporary directory.
        search_arguments: Replaces the default arguments of `pipeline.search`.
    """
    image_directory = work_directory / "images"
    workload_options = [f"--data={image_directory}", f"--test-episodes={10_000 if has_gpu else 4}"]
    if not has_gpu:
        workload_options += ["--set", *_TINY_OVERRIDES]
    timeout_factor = 1 if has_gpu else CPU_TIMEOUT_FACTOR

    def create_part(name: str, title: str, timeout_seconds: float, *arguments: str) -> Part:
        timeout_seconds *= timeout_factor
        return Part(name, title, ["-m", *arguments], timeout_seconds, name != "tests")

    def create_table_part(name: str, title: str, timeout_seconds: float) -> Part:
        return create_part(
            name,
            title,
            timeout_seconds,
            *("benchmarks", f"--only={name}", *workload_options),
            *("--models", "lmpnet", "resnet12"),
            *("--implementations", "eager", "captured", "fused", "plain", "expert"),
            *("--rounds=1", f"--seconds={1.5 if has_gpu else 0.1}"),
            # Less than the part's timeout, so that a slow compilation loses only its own column.
            f"--timeout={0.5 * timeout_seconds * timeout_factor:g}",
        )

    test_options = ["--noconftest", "-q", "--tb=short", "--durations=3", "-pno:cacheprovider"]
    if has_gpu:
        test_options += _KERNEL_TEST_PATHS
    if has_gpu and find_spec("xdist"):
        test_options.append(f"--numprocesses={min(_MAX_TEST_PROCESSES, count_usable_cores())}")
    if search_arguments is None:
        search_arguments = _GPU_SEARCH_ARGUMENTS if has_gpu else _CPU_SEARCH_ARGUMENTS
    parts = [
        create_part("tests", "GPU tests", 120, "pytest", "tests/gpu", *test_options),
        create_table_part("training", "Episodic training", 130),
        create_part(
            "profile", "Kernel profile", 50, "benchmarks.kernel_profile", *workload_options
        ),
        create_part(
            *("search", "A complete search", 200, "benchmarks.search_utilization"),
            *("--space=lmpnet", f"--data={data or image_directory}", *search_arguments),
        ),
        create_table_part("concurrency", "Concurrent training processes", 70),
        create_table_part("test", "Test episodes", 90),
        create_table_part("pretraining", "Pre-training", 110),
    ]
    stages = [[part] for part in parts if part.name in names]
    if compiled_stages := [stage for stage in _COMPILED_STAGES if stage in names]:
        compilation = create_part(
            *("compile", "Compilation of the expert baselines", 120),
            *("benchmarks.gpu_report.precompile", *compiled_stages, *workload_options),
        )
        # The tests measure no time, so they can share the machine with the compiler.
        if "tests" in names:
            stages[0].append(compilation)
        else:
            stages.insert(0, [compilation])
    setup = create_part(
        *("setup", "Machine and data", 60, "benchmarks.gpu_report.setup", str(image_directory)),
        *([f"--data={data}"] if data else []),
        *([] if has_gpu else ["--tiny"]),
    )
    return [[setup], *stages]
