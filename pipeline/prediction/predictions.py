"""The results that a `Classifier` returns."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray


class RankedLabel(TypedDict):
    """One element of `top` in JSON output."""

    label: str
    probability: float


class Prediction(NamedTuple):
    """The result for one image."""

    path: str | None
    """None for an in-memory image."""
    label: str
    """Empty if the image was rejected as unknown. The other fields are then unchanged."""
    probability: float
    top: dict[str, float]
    """The `top_k` most probable labels and their probabilities, in descending order."""

    def get_ranked_labels(self) -> list[RankedLabel]:
        """Return `top` in its JSON form."""
        return [{"label": label, "probability": value} for label, value in self.top.items()]


class Classification(NamedTuple):
    """The result for a batch of preprocessed images."""

    probabilities: NDArray[np.float64]
    """[n, classes]."""
    is_unknown: NDArray[np.bool_]
    """[n]: whether the rejection rule rejects the image. All false without a rule."""


def iter_predictions(
    classification: Classification,
    paths: Sequence[str | None],
    classes: Sequence[str],
    *,
    top_k: int,
    reject_unknown: bool,
) -> Iterator[Prediction]:
    """Yield one prediction for each of `paths`. `Classifier.stream` describes the options."""
    probabilities, is_unknown = classification
    top_labels = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
    top_values = np.take_along_axis(probabilities, top_labels, 1)
    rows = zip(paths, top_labels.tolist(), top_values.tolist(), is_unknown, strict=True)
    for path, labels, values, is_rejected in rows:
        top = {classes[label]: value for label, value in zip(labels, values, strict=True)}
        best_label = "" if reject_unknown and is_rejected else classes[labels[0]]
        yield Prediction(path, best_label, values[0], top)
