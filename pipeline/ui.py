"""Serve the MLflow UI for the runs in the working directory, on loopback and without telemetry."""

from pipeline.cli import create_parser, make_integer_parser, run_command
from pipeline.tracking.environment import configure_mlflow_environment


def main() -> None:
    configure_mlflow_environment()
    parser = create_parser("ui", __doc__)
    parser.add_argument(
        "--port", type=make_integer_parser(1, 65535), default=5000, help="default: %(default)s"
    )
    port = parser.parse_args().port

    from pipeline.tracking.server import serve_ui

    serve_ui(port)


if __name__ == "__main__":
    run_command(main)
