"""Adapt a model to a support set, and write it as an ONNX file or an MLflow model."""

import argparse
from pathlib import Path

from pipeline.cli import add_support_argument, create_model_parser, run_command


def create_argument_parser() -> argparse.ArgumentParser:
    """Return the parser, which requires exactly one output format."""
    parser = create_model_parser("export", __doc__)
    add_support_argument(parser)
    parser.add_argument(
        "--reject-unknown",
        action="store_true",
        help="with --onnx, add the output is_unknown; an MLflow model has this as a parameter",
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--onnx", type=Path, metavar="FILE", help="a new file, for onnxruntime")
    add("--mlflow", type=Path, metavar="DIR", help="a new directory, for `mlflow models serve`")
    return parser


def main() -> None:
    arguments = create_argument_parser().parse_args()
    output_path = (arguments.onnx or arguments.mlflow).expanduser()

    from pipeline.workflows.export import export_model

    export_model(
        arguments.model,
        output_path,
        "onnx" if arguments.onnx else "mlflow",
        support=arguments.support,
        reject_unknown=arguments.reject_unknown,
    )
    print(output_path)


if __name__ == "__main__":
    run_command(main)
