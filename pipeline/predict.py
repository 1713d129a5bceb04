"""Classify images with a saved model and a few examples of each class. Prints CSV."""

import argparse
import io
import os
import sys

from pipeline.cli import (
    add_device_argument,
    add_refinement_argument,
    add_support_argument,
    create_model_parser,
    make_integer_parser,
    run_command,
)


def create_argument_parser() -> argparse.ArgumentParser:
    """Return the parser, whose destinations are the parameters of `predict_images`."""
    parser = create_model_parser("predict", __doc__)
    add_support_argument(parser)
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="image files, or directories to search")
    add(
        "--top-k",
        type=make_integer_parser(1),
        default=1,
        metavar="K",
        help="the number of labels for each image (default: 1)",
    )
    add(
        "--reject-unknown",
        action="store_true",
        help="leave the label empty for an image of none of the classes, and about 5%% of others",
    )
    add("--json", dest="as_json", action="store_true", help="print one JSON array")
    add("--skip-unreadable", action="store_true", help="list unreadable images, but exit with 0")
    add("--unlabelled", metavar="DIR", help="refine the classes with these images of them")
    add_refinement_argument(parser)
    add_device_argument(parser)
    return parser


def main() -> None:
    options = vars(create_argument_parser().parse_intermixed_args())

    from pipeline.workflows.predict import predict_images

    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        predict_images(stream=sys.stdout, **options)
    except BrokenPipeError:  # As with `| head`. Python would flush again at exit, and fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    run_command(main)
