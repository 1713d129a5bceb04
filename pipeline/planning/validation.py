"""Checks of a space against a dataset. Each raises UserError."""

from __future__ import annotations

from typing import TYPE_CHECKING

from data_prep.errors import format_truncated_list
from fsl_models import is_timm_name
from pipeline.core.errors import UserError
from pipeline.data.episodes import check_split_size, count_groups
from pipeline.data.folds import MIN_IMAGES_PER_CLASS
from pipeline.planning.auto_config import MIN_NESTED_FOLDS, has_nothing_to_train
from pipeline.schemas.config import Config
from pipeline.schemas.options import EpisodeShape
from search_spaces import Space

if TYPE_CHECKING:
    from data_prep import Dataset

# The saved model contains every image.
_MAX_CLOSED_SET_IMAGES = 5000


def validate_backbone_kinds(space: Space) -> None:
    """Check that the space does not mix timm backbones with built-in ones."""
    if len({is_timm_name(name) for name in space.enumerate_values("model.backbone")}) > 1:
        raise UserError(
            "the space has both timm backbones and backbones that train from scratch. They need "
            "different image sizes and learning rates: search each kind separately."
        )


def validate_closed_set(config: Config, dataset: Dataset) -> None:
    """Check that `dataset` and the requested `config` suit the closed-set protocol."""
    split = dataset.split("train")
    # `config` is as requested, so `auto` has not become true yet.
    is_grouped = config.eval.group_duplicates is not False
    distinct_counts = count_groups(split.counts, split.groups) if is_grouped else split.counts
    class_sizes = zip(split.classes, distinct_counts.tolist(), strict=True)
    prefix = f"{dataset.name} uses the closed-set protocol, which"
    if too_small := [
        f"{name} ({size})" for name, size in class_sizes if size < MIN_IMAGES_PER_CLASS
    ]:
        raise UserError(
            f"{prefix} needs {MIN_IMAGES_PER_CLASS} different images of each class, with near-"
            f"duplicates counted once. These have fewer: "
            f"{format_truncated_list(too_small)}. Add images, or remove those classes. If the "
            "similar images are independent samples, pass --set eval.group_duplicates=false."
        )
    if len(split) > _MAX_CLOSED_SET_IMAGES:
        raise UserError(
            f"{prefix} keeps every image in the model, up to {_MAX_CLOSED_SET_IMAGES:,}. It has "
            f"{len(split):,}. Use fewer images of each class."
        )
    if config.eval.folds == 1:
        raise UserError("eval.folds must be at least 2 for cross-validation, got 1.")
    if config.pretrain.epochs:
        raise UserError(
            f"{prefix} holds out images that a shared pre-training would train on. Use "
            "--set pretrain.epochs=0."
        )
    if config.model.frozen and not config.model.uses_timm_backbone:
        raise UserError(
            f"{prefix} has no pre-training, so a frozen {config.model.backbone} would stay "
            "random. Use --space pretrained."
        )
    if config.eval.way not in (None, len(split.classes)):
        raise UserError(
            f"{prefix} scores all {len(split.classes)} classes at once. Remove eval.way."
        )


def validate_selection(space: Space) -> None:
    """Check that the resolved `space` allows its `eval.selection`."""
    config = Config.from_values(space.reference)
    if not config.eval.is_nested:
        return
    if config.eval.folds < MIN_NESTED_FOLDS:
        raise UserError(
            f"eval.selection=nested needs a closed set with at least {MIN_NESTED_FOLDS} folds, and "
            f"eval.folds is {config.eval.folds}. Increase eval.folds, or remove eval.selection."
        )
    if config.train.episodes != 0 and not has_nothing_to_train(space):
        raise UserError(
            "eval.selection=nested fits every trial once for each pair of folds, so it needs "
            "models that are not trained. Remove eval.selection, or use --space pretrained."
        )


def validate_episode_shapes(space: Space, dataset: Dataset) -> None:
    """Check that each split can fill every episode shape that the space can reach."""
    for split_name, group in (("val", "eval"), ("test", "eval"), ("train", "train")):
        keys = [f"{group}.{field}" for field in EpisodeShape._fields]
        for values in space.enumerate_boundary_configs(keys):
            check_split_size(
                dataset.split(split_name),
                EpisodeShape(*(values[key] for key in keys)),
                way_option=f"--set {group}.way=",
                query_option=f"--set {group}.query=",
                group_duplicates=values["eval.group_duplicates"],
            )


def validate_crop_sizes(space: Space, dataset: Dataset) -> None:
    """Check that no crop is larger than the images."""
    for name in ("train.size", "pretrain.size"):
        if (max_size := max(space.enumerate_values(name))) > dataset.size:
            raise UserError(
                f"{name} is {max_size}, but the images are {dataset.size} px and are never "
                f"enlarged. Use --set {name}={dataset.size} or less."
            )
