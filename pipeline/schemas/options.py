"""The `data.*`, `pretrain.*`, `train.*` and `eval.*` keys. To add one, add a field here.

The `model.*` keys are in fsl_models/options.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsl_models.options import declare_key

AUTO: Any = None
"""The default of a key that the planner derives. Only a run that predates the key keeps it."""

STANDARD_TEST_EPISODES = 600
"""The shortest test that papers report."""


class EpisodeShape(NamedTuple):
    """The size of an episode."""

    way: int
    """Classes."""
    shot: int
    """Support images per class."""
    query: int
    """Query images per class."""

    @property
    def images_per_class(self) -> int:
        return self.shot + self.query

    @property
    def image_count(self) -> int:
        return self.way * self.images_per_class


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The images that a model receives."""

    size: int = declare_key(
        AUTO,
        "image height and width; the dataset's default size, or less for a "
        "[short training on photos](protocol.md#time)",
        minimum=4,
        maximum=1024,
        searchable=False,
        affects_structure=True,
    )


@dataclass(frozen=True, kw_only=True)
class PretrainOptions:
    """Supervised classification of the training classes, before episodic training."""

    epochs: float = declare_key(
        AUTO,
        "epochs of supervised classification before episodic training; 0 for none",
        searchable=False,
        affects_pretraining=True,
    )
    segment_steps: str | Sequence[float] = declare_key(
        "even",
        "as `train.segment_steps`",
        value_type=list,
        choices=("even",),
        searchable=False,
        affects_pretraining=True,
    )
    classifier: str = declare_key(
        "linear",
        "the last layer during pre-training: `linear` or `cosine`",
        choices=("linear", "cosine"),
        affects_pretraining=True,
    )
    batch: int = declare_key(64, "batch size", minimum=2, maximum=65536, affects_pretraining=True)
    lr: float = declare_key(
        1e-2, "peak learning rate", minimum=1e-12, maximum=math.inf, affects_pretraining=True
    )
    lr_count: int = declare_key(
        AUTO,
        "how many values around `pretrain.lr` a search pre-trains and chooses from: "
        "[one per GPU](gpus.md#several-gpus), or 1 if `pretrain.lr` is searched or set "
        "with `--set`",
        minimum=1,
        maximum=8,
        searchable=False,
    )
    first_size: int = declare_key(
        AUTO,
        "initial crop size, at most `pretrain.size`: 29% of a photo and at least 24 px; all of a "
        "drawing",
        minimum=4,
        affects_structure=True,
        affects_pretraining=True,
        increases_cost=True,
    )
    size: int = declare_key(
        AUTO,
        "final crop size: 62% of a photo and at least 28 px; all of a drawing",
        minimum=4,
        affects_structure=True,
        affects_pretraining=True,
        increases_cost=True,
    )
    seed: int = declare_key(
        AUTO,
        "`seed`; it does not change when a finalist is retrained",
        searchable=False,
        affects_pretraining=True,
    )


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Episodic training."""

    episodes: int = declare_key(
        AUTO, "training episodes per trial; 0 scores the initial model", searchable=False
    )
    segment_steps: str | Sequence[float] = declare_key(
        "even",
        "`even`, or the relative number of steps in each ninth of the schedule, as a "
        "[timed training](protocol.md#time) records them",
        value_type=list,
        choices=("even",),
        searchable=False,
    )
    way: int = declare_key(
        AUTO,
        "the larger of 10 and `eval.way`, at most the number of training classes. On drawings, if "
        "way, shot and query are all `auto`: 24-way with up to 2 shots and 2 queries, provided "
        "that exceeds `eval.way`. `eval.way` for `meta_lstm` and `snail`",
        minimum=2,
        affects_structure=True,
        increases_cost=True,
    )
    shot: int = declare_key(AUTO, "`eval.shot`", minimum=1, increases_cost=True)
    query: int = declare_key(
        AUTO, "the smaller of 5 and `eval.query`", minimum=1, increases_cost=True
    )
    size: int = declare_key(
        AUTO,
        "crop size: 85% of a photo and at least 28 px; the whole image for a drawing or without "
        "augmentation",
        minimum=4,
        affects_structure=True,
        increases_cost=True,
    )
    augment: str = declare_key(
        AUTO,
        "the dataset's kind. `photo`: zoom, crop, flip, color jitter. `drawing`: rotate, shear, "
        "translate. `none`",
        choices=("none", "photo", "drawing"),
        affects_pretraining=True,
    )
    optimizer: str = declare_key(
        AUTO,
        "for the backbone's weight matrices, in both stages: [`muon`](models.md#training), or "
        "`adamw` for a timm backbone. All other parameters use AdamW",
        choices=("muon", "adamw"),
        affects_pretraining=True,
    )
    lr: float = declare_key(
        2e-3, "peak learning rate of the backbone", minimum=1e-12, maximum=math.inf
    )
    head_lr_factor: float = declare_key(5.0, "multiplies `train.lr` for all other parameters")
    weight_decay: float = declare_key(0.0, "on weight matrices only")
    schedule: str = declare_key(
        "cosine",
        "`cosine` (5% warmup), `step`, `linear` or `constant`",
        choices=("cosine", "step", "linear", "constant"),
    )
    decay: float = declare_key(
        0.05,
        "`step` multiplies the learning rate by this each period; `linear` reaches this fraction "
        "after one period",
        maximum=1,
    )
    decay_every: int = declare_key(100_000, "that period, in episodes", minimum=1)
    precision: str = declare_key(
        "auto",
        "`bf16` or `fp32`; `auto` uses bf16 where the hardware supports it natively",
        choices=("auto", "bf16", "fp32"),
        searchable=False,
    )
    capture: bool = declare_key(
        AUTO,
        "run training steps as [CUDA graphs](gpus.md#what-the-planner-measures); true if that "
        "gives the same weights and is at most 10% slower on your GPU",
        searchable=False,
    )
    fused_kernels: bool = declare_key(
        AUTO,
        "run augmentation, batch norm and pooling in training as [fused kernels]"
        "(gpus.md#fused-kernels); true if they are as accurate and at most 10% slower on your GPU",
        searchable=False,
    )

    @property
    def episode_shape(self) -> EpisodeShape:
        return EpisodeShape(self.way, self.shot, self.query)


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """Validation and testing. All trials share these, so that their scores are comparable."""

    way: int = declare_key(AUTO, "the dataset's default task: 5", minimum=2, searchable=False)
    shot: int = declare_key(AUTO, "the dataset's default task: 5", minimum=1, searchable=False)
    query: int = declare_key(AUTO, "the dataset's default task: 15", minimum=1, searchable=False)
    episodes: int = declare_key(
        AUTO,
        "episodes in each validation of a trial: 50 to 2,000",
        minimum=2,
        maximum=1e6,
        searchable=False,
    )
    validations: int = declare_key(
        AUTO,
        "validations of each trial: 5, or fewer if they would take over a quarter of a short trial",
        minimum=1,
        maximum=5,
        searchable=False,
    )
    pool: int = declare_key(
        AUTO,
        "validation images that those episodes are sampled from: at least 600",
        minimum=1,
        searchable=False,
    )
    test_episodes: int = declare_key(
        AUTO,
        "600 to 10,000; as few as 40 under a short `--time`",
        minimum=2,
        maximum=1e6,
        searchable=False,
    )
    folds: int = declare_key(
        AUTO,
        "cross-validation folds: 4 for a closed set, or 8 with `nested` selection among up to "
        "1,000 images; 0 if classes are held out",
        maximum=100,
        searchable=False,
    )
    selection: str = declare_key(
        AUTO,
        "how a [closed set](protocol.md#closed-set) selects and scores: `nested` cross-validation "
        "on all images if there is nothing to train, and otherwise two `halves`",
        choices=("nested", "halves"),
        searchable=False,
    )
    metric: str = declare_key(
        AUTO,
        "the score that selects and is reported: `balanced_accuracy`, the mean per-class accuracy, "
        "for a closed set; otherwise `accuracy`, which is equal to it on episodes",
        choices=("accuracy", "balanced_accuracy"),
        searchable=False,
    )
    correct_shots: bool = declare_key(
        AUTO,
        "whether a closed set's model and folds [correct](predict.md#predicting) the bias toward "
        "classes with more images: true if `eval.metric` is `balanced_accuracy`",
        searchable=False,
    )
    group_duplicates: bool = declare_key(
        AUTO,
        "true: [near-duplicates](protocol.md#near-duplicates) stay in one fold, and out of each "
        "other's support sets",
        searchable=False,
    )
    max_milliseconds: float = declare_key(
        0.0,
        "the search omits pretrained backbones and input sizes whose [prediction time]"
        "(pretrained.md#prediction-time) per image is longer; 0 for no limit",
        searchable=False,
    )
    seed: int = declare_key(0, "seed of all validation and test episodes", searchable=False)

    @property
    def episode_shape(self) -> EpisodeShape:
        return EpisodeShape(self.way, self.shot, self.query)

    @property
    def final_validation_episodes(self) -> int:
        """The number of new validation episodes that select the winner among the finalists."""
        return max(2, self.test_episodes // 4)

    @property
    def other_shot_episodes(self) -> int:
        """The number of test episodes at the other standard shot. A short test has none."""
        is_standard_length = self.test_episodes >= STANDARD_TEST_EPISODES
        return min(self.test_episodes, 2000) if is_standard_length else 0

    @property
    def is_closed_set(self) -> bool:
        """Whether the protocol holds out images of the training classes, instead of classes."""
        return bool(self.folds)

    @property
    def is_nested(self) -> bool:
        """Whether all images of a closed set select the winner, instead of half of them."""
        return self.selection == "nested"

    @property
    def corrects_unequal_shots(self) -> bool:
        """Whether prediction corrects for unequal shots. A closed set does as its folds did."""
        return not self.is_closed_set or bool(self.correct_shots)

    @property
    def is_balanced(self) -> bool:
        """Whether each class has equal weight. False for a run stored without `eval.metric`."""
        return self.metric == "balanced_accuracy"
