"""The `auto` values that depend only on the dataset. budget.py sets those that depend on time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fsl_models import get_head_entry
from pipeline.schemas.config import CROP_SIZE_KEYS, Config
from search_spaces import ConfigValues, Space

if TYPE_CHECKING:
    from data_prep import Dataset

# Training with more classes and fewer queries than the test gives more signal per image.
_TRAIN_WAY = 10
_TRAIN_QUERY = 5
# Drawings saturate easy episodes early.
_DRAWING_WAY, _DRAWING_MAX_SHOT_AND_QUERY = 24, 2
# Fractions of a photo's side. Fully convolutional networks gain from small, cheap crops.
_TRAIN_CROP_FRACTION = 0.85
_FIRST_PRETRAIN_CROP_FRACTION, _LAST_PRETRAIN_CROP_FRACTION = 0.29, 0.62
_TIMM_IMAGE_SIZE = 224
_FOLD_COUNT = 4
# With more folds, each scored model has nearly all images. The nested cost is quadratic in them.
_NESTED_FOLD_COUNT, _MAX_IMAGES_FOR_NESTED_FOLD_COUNT = 8, 1000
MIN_NESTED_FOLDS = 3


def get_image_size(config: Config, dataset: Dataset) -> int:
    """Return `data.size`, resolving `auto` for the stored `dataset`."""
    if config.data.size:
        return config.data.size
    if not config.model.uses_timm_backbone:
        return dataset.default_size
    return min(dataset.size, max(_TIMM_IMAGE_SIZE, config.model.input_size))


def resolve_auto_values(space: Space, dataset: Dataset) -> Space:
    """Return `space` with the data-dependent `auto` values set. `dataset` has its final size."""
    way, shot, query = dataset.default_task
    if dataset.closed_set:
        space = _resolve_closed_set_values(space, dataset)
    space = space.with_auto_values(
        {
            "eval.way": way,
            "eval.shot": shot,
            "eval.query": query,
            "eval.folds": 0,
            "eval.group_duplicates": True,
            "eval.metric": "balanced_accuracy" if dataset.closed_set else "accuracy",
        }
    )
    if Config.from_values(space.reference).model.uses_timm_backbone:
        space = _resolve_timm_values(space, dataset)
    if any(get_head_entry(head).has_fixed_way for head in space.enumerate_values("model.head")):
        space = space.with_auto_values({"train.way": space.reference["eval.way"]})
    config = Config.from_values(space.reference)

    def get_crop_size(fraction: float, minimum: int = 28) -> int:
        size = 4 * round(fraction * dataset.size / 4) if dataset.kind == "photo" else dataset.size
        return min(dataset.size, max(size, minimum))

    is_augmented = config.train.augment != "none"
    first_size = get_crop_size(_FIRST_PRETRAIN_CROP_FRACTION, minimum=24)
    return space.with_auto_values(
        {
            **_choose_training_episode(config, dataset),
            "data.size": dataset.size,
            "model.mirror": False,
            "train.augment": dataset.kind,
            "train.optimizer": "muon",
            "train.size": get_crop_size(_TRAIN_CROP_FRACTION) if is_augmented else dataset.size,
            "pretrain.first_size": first_size if is_augmented else dataset.size,
            "pretrain.size": get_crop_size(_LAST_PRETRAIN_CROP_FRACTION),
            "pretrain.seed": config.seed,
        }
    )


def _resolve_closed_set_values(space: Space, dataset: Dataset) -> Space:
    split, fold_count = dataset.split("train"), space.reference["eval.folds"]
    can_nest = has_nothing_to_train(space) and (not fold_count or fold_count >= MIN_NESTED_FOLDS)
    space = space.with_auto_values({"eval.selection": "nested" if can_nest else "halves"})
    is_small = len(split) <= _MAX_IMAGES_FOR_NESTED_FOLD_COUNT
    is_nested = space.reference["eval.selection"] == "nested"
    fold_count = fold_count or (_NESTED_FOLD_COUNT if is_nested and is_small else _FOLD_COUNT)
    is_balanced = space.reference["eval.metric"] != "accuracy"
    space = space.with_auto_values({"eval.correct_shots": is_balanced})
    return space.with_auto_values({"eval.folds": fold_count, "pretrain.epochs": 0}).with_overrides(
        {
            "eval.way": len(split.classes),
            "eval.pool": len(split),
            "eval.episodes": fold_count,
            "eval.test_episodes": fold_count,
        }
    )


def _resolve_timm_values(space: Space, dataset: Dataset) -> Space:
    values: ConfigValues = dict.fromkeys(CROP_SIZE_KEYS, dataset.size)
    values |= {"pretrain.epochs": 0, "train.optimizer": "adamw", "model.pooling": "by_head"}
    if all(space.enumerate_values("model.frozen")):
        # The feature cache contains only unaugmented images.
        values["train.augment"] = "none"
    space = space.with_auto_values(values)
    return space.with_overrides({"train.episodes": 0}) if has_nothing_to_train(space) else space


def has_nothing_to_train(space: Space) -> bool:
    """Return whether every trial is a head without parameters on one frozen timm layer."""
    names = ("backbone", "frozen", "head", "layers", "projection", "standardise")
    all_values = space.enumerate_boundary_configs(f"model.{name}" for name in names)
    return all(
        config.uses_frozen_timm_weights
        and not get_head_entry(config.model.head).has_trainable_parameters
        and not (config.model.layers > 1 or config.model.projection or config.model.standardise)
        for config in map(Config.from_values, all_values)
    )


def _choose_training_episode(config: Config, dataset: Dataset) -> ConfigValues:
    class_count = len(dataset.split("train").classes)
    way, shot, query = config.eval.episode_shape
    is_all_auto = not any(config.train.episode_shape)
    is_drawing_task = dataset.kind == "drawing" and not dataset.closed_set
    if is_drawing_task and is_all_auto and min(class_count, _DRAWING_WAY) > way:
        way = _DRAWING_WAY
        shot, query = (min(count, _DRAWING_MAX_SHOT_AND_QUERY) for count in (shot, query))
    else:
        way = _TRAIN_WAY if dataset.closed_set else max(way, _TRAIN_WAY)
    return {
        "train.way": max(2, min(class_count, way)),
        "train.shot": shot,
        "train.query": min(query, _TRAIN_QUERY),
    }
