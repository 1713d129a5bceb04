"""The structure of result.json. docs/result-format.md describes each field for users.

These are TypedDicts because `run_search` returns the parsed file. Their keys are the stored
format. Accuracies and intervals are percentages; a `ci95` is the half-width of a 95% interval.
"""

from pathlib import Path
from typing import Literal, NotRequired, TypedDict, TypeGuard, cast

from pipeline.core.atomic_io import read_versioned_json, write_versioned_json
from search_spaces import ConfigValues

FORMAT_VERSION = 1

ProtocolName = Literal["held-out classes", "closed set"]
Metric = Literal["accuracy", "balanced_accuracy"]
Verdict = Literal["better", "worse", "within_noise", "unconfirmed", "too_few_classes"]


class DatasetIdentity(TypedDict):
    name: str
    fingerprint: str


class ImageAccuracy(TypedDict):
    """The accuracy of individually scored images."""

    metric: Metric
    """The field that is reported, and that selects among models."""
    accuracy: float
    ci95: float
    balanced_accuracy: float
    """The mean of the per-class accuracies."""
    balanced_ci95: float
    interval: list[float]
    """The lower and upper 95% bounds of `metric`."""
    images: int
    groups: int
    """The number of images if each set of near-duplicates counts once."""


class ScoreSummary(TypedDict):
    """A score under either protocol. The optional fields are a closed set's: see `ImageAccuracy`.

    A result from release 0.1 has only `images` and `folds` among them.
    """

    accuracy: float
    ci95: float
    """Over episodes or, in a closed set, over images."""
    class_ci95: float | None
    """Also over the choice of classes. None in a closed set, or with too few classes."""
    split: str
    episodes: int
    way: int
    shot: int
    query: int
    folds: NotRequired[int]
    metric: NotRequired[Metric]
    balanced_accuracy: NotRequired[float]
    balanced_ci95: NotRequired[float]
    interval: NotRequired[list[float]]
    images: NotRequired[int]
    groups: NotRequired[int]


class PairedDifference(TypedDict):
    """A configuration's score minus the reference's, on the same episodes or images."""

    mean: float
    ci95: float
    class_ci95: float | None
    seed_ci95: float | None
    verdict: Verdict


class Confusion(TypedDict):
    split: str
    true: str
    predicted: str
    rate: float
    """Among queries of class `true` in episodes that contain class `predicted`."""
    rows: list[int]
    """The most often misclassified images, as row indices of the split."""


class TaskCalibration(TypedDict):
    way: int
    shot: float
    temperature: float
    error_before: float
    error_after: float
    images: int


class Calibration(TaskCalibration):
    """The calibration of the model's own task, and of every task that was measured."""

    tasks: list[TaskCalibration]


class ValidationEpisodes(TypedDict):
    """The data with which the registry compares a model with its champion."""

    data: str
    """A digest of the validation images."""
    accuracies: list[float]
    weights: NotRequired[list[float]]
    """Closed set only. With sum 1; the weighted mean of `accuracies` is the validation score."""
    groups: NotRequired[list[int]]
    """Closed set only. Equal for near-duplicate images."""
    rows: NotRequired[list[int]]
    """Closed set only. Each image's row index in the train split."""


class ModelEntry(TypedDict):
    config: ConfigValues
    validation: ScoreSummary
    test: ScoreSummary
    contaminated: str | None
    number: NotRequired[int]
    """The trial number. Searches only."""
    test_by_seed: NotRequired[list[float]]
    """Searches only."""
    trials_by_fold: NotRequired[list[int]]
    """The trial that each outer fold of a nested cross-validation selected."""


class SuspectLabel(TypedDict):
    """An image whose out-of-fold prediction is not its label."""

    row: int
    label: str
    predicted: str
    score: float
    """The probability of `predicted` minus that of `label`."""


class ShotScore(TypedDict):
    """The out-of-fold score with a mean of `shot` support images per class."""

    shot: float
    score: float


class ImageReview(TypedDict, total=False):
    """The fields of a closed set's best model that help to improve its images."""

    confusion_counts: list[list[int]]
    """The nonzero cells of the test's confusion matrix: [true label, predicted label, count]."""
    suspect_labels: list[SuspectLabel]
    shot_curve: list[ShotScore]
    """Empty for a model that is trained."""


class BestModelEntry(ModelEntry, ImageReview):
    other_shot: ScoreSummary | None
    """The 1-shot test score or, if the main task is 1-shot, the 5-shot score."""
    confusions: list[Confusion]
    calibration: Calibration
    validation_episodes: ValidationEpisodes


class GridPointEntry(TypedDict):
    test: ScoreSummary
    """The score of the saved model: the point's best seed on validation."""
    test_by_seed: list[float]
    difference: PairedDifference | None
    """On the test data, averaged over seeds."""
    model: str
    """The model's directory, relative to the run's."""


class FinalistEntry(TypedDict):
    number: int
    score: float
    """On the final validation episodes, averaged over seeds."""
    log_loss: NotRequired[float | None]
    """Ranks the finalists of a closed set with nested selection."""
    difference: PairedDifference | None
    point: NotRequired[GridPointEntry]
    """Grids only, and not from release 0.1."""


class AttemptEntry(TypedDict):
    """The stored form of a `TrialAttempt`."""

    host: str
    node: str
    episode: int
    fell_back: bool
    device: NotRequired[str]


class ValidationEntry(TypedDict):
    """The stored form of a `ValidationRecord`."""

    episode: int
    ninths: int
    score: float
    metrics: dict[str, float]
    seconds: float
    time: float


class TrialEntry(TypedDict):
    number: int
    state: str
    reason: str
    score: float | None
    episodes: int
    seconds: float
    starts: list[AttemptEntry]
    config: ConfigValues
    milliseconds_per_image: NotRequired[float]
    """The forward pass of a complete trial's pretrained backbone, on the search's hardware."""


class RunResult(TypedDict):
    """The fields that `pipeline.train` and `pipeline.search` both write."""

    space: str
    searched: list[str]
    dataset: DatasetIdentity
    protocol: ProtocolName
    hardware: str
    devices: NotRequired[dict[str, list[str]]]
    """The devices that each stage of the last command really ran on."""
    seconds: float
    finished: float
    """A Unix time."""
    test_looks: int
    """How many times this run directory has been evaluated on the test data."""
    best: BestModelEntry


class TrainingResult(RunResult):
    reports: list[ValidationEntry]


class SearchResultData(RunResult):
    winning_trial: NotRequired[ModelEntry | None]
    """The winner at the length of a trial, if `best` is its longer, final training."""
    reference: ModelEntry | None
    difference: PairedDifference | None
    finalists: list[FinalistEntry]
    final_seeds: int
    trials: list[TrialEntry]


def get_metric_value(score: ScoreSummary) -> float:
    """Return the value that is reported for `score`: its balanced accuracy, or its accuracy."""
    return score[score.get("metric", "accuracy")]


def is_search_result(result: RunResult) -> TypeGuard[SearchResultData]:
    """Return whether `pipeline.search` wrote `result`, as opposed to `pipeline.train`."""
    return "trials" in result


def write_result(path: Path, result: RunResult) -> None:
    """Write result.json atomically."""
    write_versioned_json(path, FORMAT_VERSION, dict(result))


def read_result(path: Path) -> RunResult:
    """Read result.json, or raise UserError if it is corrupt or from a later release."""
    return cast("RunResult", read_versioned_json(path, FORMAT_VERSION))
