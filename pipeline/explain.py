"""Visualize a model's predictions: Grad-CAM, layer contributions and prototype attention."""

import argparse
from pathlib import Path

from pipeline.cli import add_device_argument, add_support_argument, create_model_parser, run_command


def create_argument_parser() -> argparse.ArgumentParser:
    """Return the parser, whose destinations are the parameters of `explain_images`."""
    parser = create_model_parser("explain", __doc__)
    add_support_argument(parser)
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="image files, or directories to search")
    add(
        "--out",
        dest="output_directory",
        required=True,
        type=Path,
        metavar="DIR",
        help="the directory to add the figures to",
    )
    add("--label", metavar="CLASS", help="the class to explain (default: the predicted one)")
    add_device_argument(parser)
    return parser


def main() -> None:
    options = vars(create_argument_parser().parse_intermixed_args())

    from pipeline.workflows.explain import explain_images

    explain_images(**options)


if __name__ == "__main__":
    run_command(main)
