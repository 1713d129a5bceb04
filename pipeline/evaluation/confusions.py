"""The pairs of classes that a model confuses most."""

from collections.abc import Sequence

import numpy as np

from pipeline.data.episodes import Indices
from pipeline.schemas.result import Confusion

_MAX_PAIRS = 6
_MAX_EXAMPLES = 4


def find_top_confusions(
    split_name: str,
    class_names: Sequence[str],
    rows: Indices,
    true_classes: Indices,
    predicted_classes: Indices,
    pair_counts: Indices,
) -> list[Confusion]:
    """Return the pairs with the most errors, by descending error rate.

    Pairs are selected by count, because a pair that occurred once can have a high rate.

    Args:
        split_name: The split that `rows` index.
        class_names: The split's classes.
        rows: [queries].
        true_classes: [queries].
        predicted_classes: [queries].
        pair_counts: [classes, classes]. Entry [a, b] counts the queries of class a for which b
            was a candidate.
    """
    errors = np.stack([true_classes, predicted_classes], 1)[true_classes != predicted_classes]
    pairs, error_counts = np.unique(errors, axis=0, return_counts=True)
    confusions: list[Confusion] = []
    for index in np.argsort(-error_counts, kind="stable")[:_MAX_PAIRS]:
        true, predicted = pairs[index]
        in_pair = (true_classes == true) & (predicted_classes == predicted)
        error_rows, row_counts = np.unique(rows[in_pair], return_counts=True)
        confusions.append(
            {
                "split": split_name,
                "true": class_names[true],
                "predicted": class_names[predicted],
                "rate": 100 * float(error_counts[index] / pair_counts[true, predicted]),
                "rows": error_rows[np.argsort(-row_counts, kind="stable")[:_MAX_EXAMPLES]].tolist(),
            }
        )
    return sorted(confusions, key=lambda confusion: -confusion["rate"])
