"""Measure what unlabelled images add to saved models, by the protocol of Ren et al. (2018).

Every refinement that a model's head supports is scored with and without distractors. The gains
are paired by episode, with 95% intervals over episodes and, in brackets, over classes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import data_prep
from benchmarks.markdown import print_table_header, print_table_row
from fsl_models import choose_refinement, get_head_entry
from pipeline.core.devices import configure_training_process, select_device
from pipeline.data.unlabelled_episodes import UnlabelledOptions, sample_unlabelled_episodes
from pipeline.evaluation.scores import compare_scores
from pipeline.evaluation.unlabelled_scores import score_with_unlabelled
from pipeline.models.serialization import load_network
from pipeline.prediction.channel_conversion import convert_split_channels
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.schemas.result import PairedDifference

_DISTRACTOR_COUNTS = (0, 5)


def _format_gain(gain: PairedDifference) -> str:
    class_interval = "" if gain["class_ci95"] is None else f" ({gain['class_ci95']:.1f})"
    return f"{gain['mean']:+.1f} ± {gain['ci95']:.1f}{class_interval}"


def print_model_rows(model_directory: Path, arguments: argparse.Namespace) -> None:
    """Print one row for each shot and refinement."""
    metadata = read_model_metadata(model_directory)
    config, model = metadata.config, load_network(model_directory, select_device())
    choose_refinement(config.model.head, None)  # Raises for a head that has none.
    methods = get_head_entry(config.model.head).refinements
    dataset = data_prep.load(arguments.data, large=config.model.uses_timm_backbone)
    split = dataset.resized(config.data.size).split(arguments.split)
    split = convert_split_channels(split, metadata.channels)
    for shot in arguments.shots:
        options = replace(config.eval, shot=shot, test_episodes=arguments.episodes)
        gains = []
        for distractor_count in _DISTRACTOR_COUNTS:
            unlabelled = UnlabelledOptions(arguments.unlabelled, distractor_count)
            sample = sample_unlabelled_episodes(split, options, unlabelled)
            baseline, *scores = score_with_unlabelled(model, split, sample, methods)
            gains.append([_format_gain(compare_scores([score], [baseline])) for score in scores])
        for method, *cells in zip(methods, *gains, strict=True):
            name = f"`{config.model.head}`"
            print_table_row(name, str(shot), f"{baseline.mean:.1f}", f"`{method}`", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unlabelled", description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL")
    add("--data", default="miniimagenet")
    add("--split", choices=["val", "test"], default="test", help="use val to select a refinement")
    add("--shots", nargs="+", type=int, default=[1, 5])
    add("--unlabelled", type=int, default=20, help="images per class")
    add("--episodes", type=int, default=600)
    arguments = parser.parse_args()
    configure_training_process()
    print_table_header("Head", "Shot", "Labelled only", "Refinement", "Gain", "With distractors")
    for model_directory in arguments.models:
        print_model_rows(model_directory, arguments)


if __name__ == "__main__":
    main()
