"""Tune several spaces with one budget, and tabulate their test accuracy by shot, over seeds."""

import argparse
import logging
from pathlib import Path

from pipeline.cli import (
    RESUME_HINT,
    add_resource_arguments,
    create_run_parser,
    make_integer_parser,
    run_command,
)
from pipeline.cluster.arguments import add_ray_arguments, configure_cluster
from pipeline.cluster.off_cluster_warning import get_off_cluster_warning
from pipeline.core.lazy_imports import suspend_gc_for_imports
from pipeline.distributed.result_mirror import mirror_results
from pipeline.planning.comparison_inputs import resolve_comparison_inputs
from pipeline.schemas.comparison import ComparisonRequest
from pipeline.tracking.environment import configure_mlflow_environment

logger = logging.getLogger(__name__)


def create_argument_parser() -> argparse.ArgumentParser:
    """Return the parser. Except for `cluster`, its destinations are a `ComparisonRequest`."""
    parser = create_run_parser("compare", __doc__)
    add = parser.add_argument
    add(
        "--shots",
        nargs="+",
        type=make_integer_parser(1),
        metavar="K",
        help="tune, train and test at each of these shots (default: the dataset's)",
    )
    add(
        "--seeds",
        dest="seed_count",
        type=make_integer_parser(1, 100),
        default=3,
        metavar="N",
        help="retrain each winner with N new seeds (default: %(default)s)",
    )
    add(
        "--test-data",
        nargs="+",
        default=[],
        metavar="D",
        help="other datasets on which every model is also tested",
    )
    add(
        "--trials",
        type=make_integer_parser(1),
        metavar="N",
        help="the number of trials in each search (default: until its time is up)",
    )
    add_resource_arguments(parser)
    add_ray_arguments(parser)
    return parser


def main() -> None:
    configure_mlflow_environment()
    arguments = create_argument_parser().parse_args()
    worker_timeout_seconds = arguments.worker_timeout
    cluster, options = configure_cluster(arguments), vars(arguments)
    cluster_file: Path | None = options.pop("cluster")
    if cluster and not options["data"]:
        options["data"] = cluster.dataset
    request = ComparisonRequest(**options)
    if cluster_file:
        from pipeline.cluster.submit_comparison import submit_comparison

        submit_comparison(cluster_file, request, worker_timeout_seconds)
    if warning := None if cluster else get_off_cluster_warning():
        logger.warning(warning)
    inputs = resolve_comparison_inputs(request)

    with suspend_gc_for_imports():
        from pipeline.reporting.comparison_report import format_comparison_summary
        from pipeline.workflows.compare import run_comparison_workflow

    with mirror_results(cluster, inputs.directory.path):
        result, mlflow_url = run_comparison_workflow(inputs, cluster)
    print(format_comparison_summary(inputs.directory, result, mlflow_url), flush=True)


if __name__ == "__main__":
    run_command(main, interrupted=RESUME_HINT)
