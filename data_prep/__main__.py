"""Command-line entry point: `python -m data_prep SOURCE --out DIR`."""

import argparse
import io
import sys

from data_prep.catalog.benchmarks import BENCHMARKS, CUSTOM, GLYPHS
from data_prep.errors import DataError
from data_prep.logging_setup import add_verbosity_arguments, configure_logging


def _build_parser() -> argparse.ArgumentParser:
    """Build the parser. Its destinations are the parameter names of `api.prepare`."""
    parser = argparse.ArgumentParser(
        prog="python -m data_prep",
        description="Convert labeled images to Arrow shards, split by class.",
    )
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a directory, a zip or tar archive, a label table, a Parquet, pickle or npz file, "
        f"or a dataset name: {', '.join([GLYPHS, *BENCHMARKS])}",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="output directory or URI")
    parser.add_argument(
        "--dataset",
        metavar="NAME",
        help=f"the benchmark that SOURCE is a copy of, or {CUSTOM} for none "
        "(default: detected from the class names)",
    )
    parser.add_argument(
        "--size",
        type=int,
        metavar="N",
        help="stored image size in pixels (default: a benchmark's standard size, "
        "otherwise up to 224)",
    )
    parser.add_argument(
        "--splits",
        metavar="DIR",
        help="a directory with train.txt, val.txt and test.txt, which list each split's classes",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="seed of the random class split (default: 0)"
    )
    parser.add_argument(
        "--skip-unreadable",
        action="store_true",
        help="skip unreadable images, and list them in the manifest",
    )
    parser.add_argument(
        "--large",
        action="store_true",
        help="store a benchmark's photos at up to 224 px, for pretrained backbones",
    )
    parser.add_argument(
        "--closed-set",
        action="store_true",
        help="put every class in the train split, to build a model for exactly these classes",
    )
    for option, content in (("--path-column", "image paths"), ("--label-column", "class names")):
        parser.add_argument(
            option,
            metavar="NAME",
            help=f"the table column of the {content}, by name or number (default: detected)",
        )
    parser.add_argument(
        "--directory-labels",
        action="store_true",
        help="use the directories as the classes where that is ambiguous, and ignore tables",
    )
    add_verbosity_arguments(parser)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Prepare a dataset, print its summary and return the exit status."""
    configure_logging()
    arguments = vars(_build_parser().parse_args(argv))
    # Imported after parsing, so that --help does not load NumPy and PyArrow.
    from data_prep.api import prepare
    from data_prep.shards.manifest import CONTACT_SHEET_FILENAME
    from data_prep.shards.remote import redact_uri
    from data_prep.summary import format_summary

    try:
        dataset = prepare(**arguments)
    except DataError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The console's encoding may not cover every class name.
        sys.stdout.reconfigure(errors="backslashreplace")
    print(format_summary(dataset.manifest))
    output_location = redact_uri(arguments["out"]).rstrip("/")
    print(f"Check images and labels in {output_location}/{CONTACT_SHEET_FILENAME}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
