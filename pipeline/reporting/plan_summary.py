"""The summary of the plan that is printed before any training."""

import shlex

from data_prep.summary import format_class_names
from pipeline.core.devices import select_device, uses_bf16
from pipeline.core.progress import format_duration
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.planning.run_context import RunContext
from pipeline.planning.stage_budgets import is_timed
from pipeline.reporting.suggested_commands import get_cluster_file

_LABEL_WIDTH = 10


def format_plan_summary(run: RunContext, work: str, expected_seconds: float) -> str:
    """Format the data, task, space, hardware and time. `work` describes the episodic training."""
    dataset, plan, config = run.inputs.dataset, run.plan, run.plan.reference_config
    file = get_cluster_file()
    stop = f"`python -m pipeline.cluster stop {shlex.quote(file)}`" if file else "Ctrl-C"
    rows = [
        ("Data", _describe_data(run)),
        ("Classes", format_class_names(dataset.manifest)),
        *(("", note) for note in dataset.manifest.notes),
        ("Task", _describe_task(run)),
        ("Note", get_contamination_warning(config, dataset.name)),
        ("Space", f"{plan.space.name}: {', '.join(plan.space.parameters) or 'the reference only'}"),
        ("Dropped", _describe_dropped_choices(plan.dropped_choices)),
        ("Runs on", _describe_hardware(run)),
        *_describe_gpu_benchmark(run),
        ("Work", _describe_pretraining(run) + work),
        (
            "Time",
            f"about {format_duration(expected_seconds)}. {stop} stops, and the same "
            "command resumes",
        ),
        ("Directory", str(run.directory.path)),
    ]
    return "".join(f"{label:<{_LABEL_WIDTH}}{text}\n" for label, text in rows if text)


def _describe_pretraining(run: RunContext) -> str:
    if not (epochs := run.plan.reference_config.pretrain.epochs):
        return ""
    approximation = "about " if is_timed(run, "pretrain.epochs") else ""
    return f"{approximation}{epochs:g} epoch{'s' * (epochs != 1)} of pre-training, then "


def _describe_data(run: RunContext) -> str:
    dataset = run.inputs.dataset
    if dataset.closed_set:
        split = dataset.split("train")
        content = f"{len(split):,} photos in {len(split.classes)} classes"
    else:
        counts = (len(dataset.split(name).classes) for name in ("train", "val", "test"))
        content = f"{'/'.join(map(str, counts))} train/val/test classes"
    demo = "" if run.inputs.request.data else " (the built-in demo set; use --data for your own)"
    return f"{dataset.name}{demo}: {content}, {dataset.size} px"


def _describe_task(run: RunContext) -> str:
    options = run.plan.reference_config.eval
    if options.is_nested:
        return (
            "closed set: all classes at once. All photos select the model, and nested "
            f"cross-validation in {options.folds} folds scores it"
        )
    if options.is_closed_set:
        return (
            "closed set: all classes at once. Half of the photos select the model and the other "
            f"half test it, each in {options.folds} folds"
        )
    return (
        f"{options.way}-way {options.shot}-shot on unseen classes; "
        f"{options.test_episodes:,} test episodes"
    )


def _describe_dropped_choices(cost_ratios: dict[str, float]) -> str | None:
    if not cost_ratios:
        return None
    choices = (
        f"{name} ({ratio:.2g} times the reference's cost)" for name, ratio in cost_ratios.items()
    )
    return (
        f"{', '.join(choices)}: not enough time for these. Start a new run with a longer --time, "
        "or select one with --set"
    )


def _describe_hardware(run: RunContext) -> str:
    allocation = run.allocation
    if allocation.cluster_name:
        return allocation.describe()
    device = select_device(None if allocation.gpus_per_node else "cpu")
    precision = "bf16" if uses_bf16(run.plan.reference_config.train.precision, device) else "fp32"
    return f"this machine: {allocation.describe()}, {precision}"


def _describe_gpu_benchmark(run: RunContext) -> list[tuple[str, str]]:
    if (benchmark := run.plan.gpu_benchmark) is None:
        return []
    measured = f"{benchmark.eager_rate:,.0f} episodes/s eagerly"
    if benchmark.captured_rate:
        measured += f", {benchmark.captured_rate:,.0f} as a CUDA graph"
    elif benchmark.capture_error:
        measured += f"; no CUDA graph: {benchmark.capture_error}"
    if benchmark.fused_rate:
        measured += f", {benchmark.fused_rate:,.0f} with fused kernels"
    elif benchmark.fusion_error:
        measured += f"; no fused kernels: {benchmark.fusion_error}"
    for count, rate in benchmark.total_rates.items():
        measured += f"; {rate:,.0f} with {count} trials" if count > 1 else ""
    mode = "CUDA graphs" if benchmark.uses_capture else "eager execution"
    mode += " and fused kernels" if benchmark.uses_fused_kernels else ""
    return [
        ("Measured", f"{benchmark.device_name}: {measured}"),
        ("", f"Using {mode}, with {run.allocation.trials_per_gpu} trial(s) per GPU"),
    ]
