"""`pipeline.evaluate --unlabelled`: the gain from unlabelled images, on paired episodes."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from pipeline.core.errors import UserError
from pipeline.data.unlabelled_episodes import (
    DEFAULT_LABELLED_FRACTION,
    UnlabelledEpisodes,
    UnlabelledOptions,
)
from pipeline.schemas.result import ScoreSummary

if TYPE_CHECKING:
    from data_prep import Split
    from fsl_models.interface import FewShotModel


class UnlabelledSummary(TypedDict):
    """The field `unlabelled` of the output of `--json`."""

    images_per_class: int
    distractors: int
    labelled_fraction: float
    refinement: str
    labelled_only_accuracy: float
    gain: float
    gain_ci95: float
    gain_class_ci95: float | None


def parse_unlabelled_options(
    images_per_class: int | None,
    distractor_count: int | None,
    labelled_fraction: float | None,
    refinement: str | None,
) -> UnlabelledOptions | None:
    """Return the protocol's options, or None without `--unlabelled`.

    Raises:
        UserError: If an option is invalid, or has no effect.
    """
    if images_per_class is None:
        if (distractor_count, labelled_fraction, refinement) != (None, None, None):
            raise UserError(
                "--distractors, --labelled-fraction and --refinement apply to unlabelled images. "
                "Add --unlabelled 20, or remove them."
            )
        return None
    fraction = DEFAULT_LABELLED_FRACTION if labelled_fraction is None else labelled_fraction
    if not 0 < fraction < 1:
        raise UserError(f"--labelled-fraction must be between 0 and 1, got {fraction}.")
    return UnlabelledOptions(images_per_class, distractor_count or 0, fraction)


def evaluate_with_unlabelled(
    model: FewShotModel,
    split: Split,
    sample: UnlabelledEpisodes,
    options: UnlabelledOptions,
    refinement: str,
) -> tuple[ScoreSummary, UnlabelledSummary]:
    """Return the refined score on `sample`, and its paired gain over the labelled images alone."""
    from pipeline.evaluation.scores import compare_scores
    from pipeline.evaluation.unlabelled_scores import score_with_unlabelled

    labelled_only, refined = score_with_unlabelled(model, split, sample, [refinement])
    gain = compare_scores([refined], [labelled_only])
    return refined.summarize(), {
        "images_per_class": options.images_per_class,
        "distractors": options.distractor_count,
        "labelled_fraction": options.labelled_fraction,
        "refinement": refinement,
        "labelled_only_accuracy": labelled_only.mean,
        "gain": gain["mean"],
        "gain_ci95": gain["ci95"],
        "gain_class_ci95": gain["class_ci95"],
    }


def format_unlabelled_summary(summary: UnlabelledSummary) -> str:
    """Format the paired gain for the terminal."""
    class_ci95 = summary["gain_class_ci95"]
    class_interval = "" if class_ci95 is None else f" (±{class_ci95:.2f} over classes)"
    return (
        f"With {summary['images_per_class']} unlabelled images per class and "
        f"{summary['distractors']} distractor classes, refining the {summary['refinement']}: "
        f"{summary['gain']:+.2f} ±{summary['gain_ci95']:.2f}{class_interval} against "
        f"{summary['labelled_only_accuracy']:.2f}% without them"
    )
