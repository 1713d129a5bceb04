"""Train a space's reference configuration once, without Ray, and score it on the test classes."""

from pipeline.cli import (
    RESUME_HINT,
    create_request,
    create_run_parser,
    run_command,
)
from pipeline.core.lazy_imports import suspend_gc_for_imports
from pipeline.planning.inputs import resolve_inputs
from pipeline.tracking.environment import configure_mlflow_environment


def main() -> None:
    configure_mlflow_environment()
    inputs = resolve_inputs(
        create_request("train", create_run_parser("train", __doc__).parse_args())
    )

    with suspend_gc_for_imports():
        from pipeline.reporting.console import format_summary
        from pipeline.workflows.train import run_training_workflow

    print(format_summary(run_training_workflow(inputs)))


if __name__ == "__main__":
    run_command(main, interrupted=RESUME_HINT)
