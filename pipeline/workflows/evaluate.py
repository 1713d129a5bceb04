"""The body of `pipeline.evaluate`. Input is validated before torch is imported."""

import logging
from pathlib import Path
from typing import NotRequired, cast

import data_prep
from data_prep.errors import format_truncated_list
from fsl_models import choose_refinement
from pipeline.core.errors import UserError
from pipeline.data.episodes import check_split_size
from pipeline.data.unlabelled_episodes import sample_unlabelled_episodes
from pipeline.evaluation.contamination import get_contamination_warning
from pipeline.prediction.channel_conversion import convert_split_channels
from pipeline.reporting.formatting import format_score, format_task
from pipeline.schemas.adapted_support import load_support_or_summary
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.schemas.result import ScoreSummary
from pipeline.workflows.evaluate_support_set import (
    SupportSetEvaluation,
    evaluate_with_stored_support,
    format_support_set_evaluation,
)
from pipeline.workflows.evaluate_unlabelled import (
    UnlabelledSummary,
    evaluate_with_unlabelled,
    format_unlabelled_summary,
    parse_unlabelled_options,
)
from pipeline.workflows.model_loading import load_for_command, resolve_model_directory

logger = logging.getLogger(__name__)


class EpisodeEvaluation(ScoreSummary):
    """The output of `--json` for a model without a stored support set."""

    dataset: str
    classes_seen_in_training: int
    contaminated: str | None
    unlabelled: NotRequired[UnlabelledSummary]


def evaluate_model(
    model: str | Path,
    data: str,
    *,
    split: str | None = None,
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    errors: str | Path | None = None,
    unlabelled: int | None = None,
    distractors: int | None = None,
    labelled_fraction: float | None = None,
    refinement: str | None = None,
    device: str | None = None,
) -> EpisodeEvaluation | SupportSetEvaluation:
    """Score a saved model on episodes of `data` or, if it has a support set, on all its images.

    The arguments are the command's options. An episode option that is None keeps the value with
    which the model was tested.

    Raises:
        UserError: If the options or the data do not fit the model.
    """
    model_directory = resolve_model_directory(model)
    metadata = read_model_metadata(model_directory)
    unlabelled_options = parse_unlabelled_options(
        unlabelled, distractors, labelled_fraction, refinement
    )
    options = {"way": way, "shot": shot, "query": query, "seed": seed}
    if (support := load_support_or_summary(model_directory)) is not None:
        episode_options = options | {"split": split, "episodes": episodes, "unlabelled": unlabelled}
        if provided := [f"--{key}" for key, value in episode_options.items() if value is not None]:
            raise UserError(
                f"{model} has a stored support set of {len(support.classes)} classes, so it is "
                f"scored on all images in --data, not on episodes. Remove {', '.join(provided)}."
            )
        return evaluate_with_stored_support(
            model_directory, metadata, support, data, device, errors
        )
    if errors is not None:
        raise UserError(
            f"--errors needs a model with a stored support set, and {model} is scored on episodes. "
            "Remove --errors, or store a support set with `python -m pipeline.export --support`."
        )
    options["test_episodes"] = episodes
    # Also for a model that was saved before this key existed.
    options["group_duplicates"] = metadata.config.eval.group_duplicates is not False
    config = metadata.config.with_values(
        {f"eval.{key}": value for key, value in options.items() if value is not None}
    )
    dataset = data_prep.load(data, large=config.model.uses_timm_backbone)
    if dataset.closed_set and split != "train":
        raise UserError(
            f"{dataset.name} has too few classes to be split, so all are in its train split. "
            "Add --split train."
        )
    images = dataset.resized(config.data.size).split(split or "test")
    check_split_size(
        images,
        config.eval.episode_shape,
        way_option="--way ",
        query_option="--query ",
        group_duplicates=config.eval.group_duplicates,
    )
    if images.channels != metadata.channels:
        logger.info(
            f"Converting {dataset.name} to {'grayscale' if metadata.channels == 1 else 'RGB'}, "
            "which the model was trained on."
        )
        images = convert_split_channels(images, metadata.channels)
    seen_classes = sorted(set(metadata.train_classes).intersection(images.classes))
    if seen_classes:
        logger.warning(
            "This is not a few-shot score: the model was trained on the classes "
            f"{format_truncated_list(seen_classes)}."
        )

    unlabelled_summary = None
    if unlabelled_options:
        refinement = choose_refinement(config.model.head, refinement)
        sample = sample_unlabelled_episodes(images, config.eval, unlabelled_options)
        network = load_for_command(model_directory, device=device).model
        score, unlabelled_summary = evaluate_with_unlabelled(
            network, images, sample, unlabelled_options, refinement
        )
    else:
        network = load_for_command(model_directory, device=device).model
        from pipeline.evaluation.scores import score_split

        score = score_split(network, images, config.eval, config.eval.test_episodes).summarize()
    evaluation = {
        **score,
        "dataset": dataset.name,
        "classes_seen_in_training": len(seen_classes),
        "contaminated": get_contamination_warning(config, dataset.name),
    }
    if unlabelled_summary:
        evaluation["unlabelled"] = unlabelled_summary
    return cast("EpisodeEvaluation", evaluation)


def format_evaluation(evaluation: EpisodeEvaluation | SupportSetEvaluation) -> str:
    """Format the result of `evaluate_model` for the terminal."""
    if "by_class" in evaluation:
        text = format_support_set_evaluation(cast("SupportSetEvaluation", evaluation))
    else:
        text = f"{format_task(evaluation)}: {format_score(evaluation)}"
        if "unlabelled" in evaluation:
            text += f"\n{format_unlabelled_summary(evaluation['unlabelled'])}"
    return f"{text}\n{evaluation['contaminated']}" if evaluation["contaminated"] else text
