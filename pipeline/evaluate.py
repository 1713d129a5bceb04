"""Score a saved model on few-shot episodes. The defaults repeat the test that it was saved with.

A model with a stored support set, such as a closed-set model, is scored on other labeled images.
"""

import argparse
import json

from pipeline.cli import (
    add_device_argument,
    add_refinement_argument,
    create_model_parser,
    make_integer_parser,
    run_command,
)


def create_argument_parser() -> argparse.ArgumentParser:
    """Return the parser. Except for `json`, its destinations are those of `evaluate_model`."""
    parser = create_model_parser("evaluate", __doc__)
    add = parser.add_argument
    add("--data", required=True, metavar="D", help="shards, raw images or a known name")
    add("--split", choices=["train", "val", "test"], help="default: test")
    add("--way", type=make_integer_parser(2), metavar="N", help="classes per episode")
    add("--shot", type=make_integer_parser(1), metavar="K", help="support images per class")
    add("--query", type=make_integer_parser(1), metavar="Q", help="query images per class")
    add("--episodes", type=make_integer_parser(2), metavar="E", help="the number of episodes")
    add("--seed", type=make_integer_parser(0, 10**9), metavar="S", help="the episode sampling seed")
    add("--errors", metavar="FILE", help="list the misclassified images in this CSV file")
    add(
        "--unlabelled",
        type=make_integer_parser(1),
        metavar="M",
        help="add M unlabelled images per class to each episode, and report the gain",
    )
    add(
        "--distractors",
        type=make_integer_parser(0),
        metavar="H",
        help="other classes that add M unlabelled images each (default: 0)",
    )
    add(
        "--labelled-fraction",
        type=float,
        metavar="F",
        help="the part of each class for the support and the queries (default: 0.4)",
    )
    add_refinement_argument(parser)
    add_device_argument(parser)
    add("--json", action="store_true", help="print one JSON object")
    return parser


def main() -> None:
    options = vars(create_argument_parser().parse_args())
    as_json = options.pop("json")

    from pipeline.workflows.evaluate import evaluate_model, format_evaluation

    evaluation = evaluate_model(**options)
    print(json.dumps(evaluation) if as_json else format_evaluation(evaluation))


if __name__ == "__main__":
    run_command(main)
