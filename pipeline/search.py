"""Search a space for its best model, and score the winner beside the reference on test classes."""

import argparse
import logging
import sys

from pipeline.cli import (
    RESUME_HINT,
    add_resource_arguments,
    create_request,
    create_run_parser,
    make_integer_parser,
    run_command,
)
from pipeline.cluster.arguments import add_ray_arguments, configure_cluster
from pipeline.cluster.off_cluster_warning import get_off_cluster_warning
from pipeline.core.lazy_imports import suspend_gc_for_imports
from pipeline.distributed.result_mirror import mirror_results
from pipeline.planning.inputs import resolve_inputs
from pipeline.tracking.environment import configure_mlflow_environment

logger = logging.getLogger(__name__)


def _create_parser() -> argparse.ArgumentParser:
    parser = create_run_parser("search", __doc__)
    add = parser.add_argument
    add(
        "--trials",
        type=make_integer_parser(1),
        metavar="N",
        help="the total number of trials (default: until time is up)",
    )
    add(
        "--final-seeds",
        type=make_integer_parser(0, 100),
        metavar="N",
        help="retrain each finalist with N new seeds (default: 3 on GPUs, 0 on CPUs)",
    )
    add_resource_arguments(parser)
    add_ray_arguments(parser)
    return parser


def main() -> None:
    configure_mlflow_environment()
    arguments = _create_parser().parse_args()
    cluster = configure_cluster(arguments)
    if cluster_file := vars(arguments).pop("cluster"):
        from pipeline.cluster.submit import submit_search

        submit_search(cluster_file, sys.argv[1:])
    if warning := None if cluster else get_off_cluster_warning():
        logger.warning(warning)
    inputs = resolve_inputs(create_request("search", arguments))

    with suspend_gc_for_imports():
        from pipeline.reporting.console import format_summary
        from pipeline.workflows.search import run_search_workflow

    with mirror_results(cluster, inputs.request.output_directory):
        outcome = run_search_workflow(inputs, cluster)
    print(format_summary(outcome), flush=True)
    if warning:
        logger.warning(warning)


if __name__ == "__main__":
    run_command(main, interrupted=RESUME_HINT)
