"""Measure how often a closed-set search's 95% interval covers its accuracy on new photos.

Each draw takes a few photos of each class from a large pool, selects among the variants as the
search does, and scores the winner on the rest of the pool. Features are computed once.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.markdown import print_table_header, print_table_row
from benchmarks.photo_pools import Draw, Pool, create_pool_parser, select_best_index
from pipeline.core.devices import configure_training_process
from pipeline.evaluation.embedded_split import EmbeddedSplit, fit_out_of_fold_threshold
from pipeline.evaluation.nested_cross_validation import (
    NestedCandidate,
    compute_inner_losses,
    score_selection,
)


class DrawResult(NamedTuple):
    """Percentages, for one draw."""

    actual: float
    """The winner's accuracy on the rest of the pool."""
    nested: float
    unnested: float
    """The winner's own cross-validation score."""
    coverage: float
    """100 if the interval contains `actual`, and otherwise 0."""
    width: float
    rejected: float
    """The photos in the rest of the pool that `--reject-unknown` rejects."""


def simulate_search(pool: Pool, variants: Sequence[EmbeddedSplit], draw: Draw) -> DrawResult:
    """Select and score on `draw.support`, and compare with the truth on `draw.queries`."""
    candidates = [
        NestedCandidate(
            pool.cross_validate(variant.classify_rows, draw),
            compute_inner_losses(
                variant.classify_rows, draw.folds, pool.labels, "balanced_accuracy"
            ),
        )
        for variant in variants
    ]
    index = select_best_index([candidate.outer_score for candidate in candidates])
    winner, (score, _) = variants[index], score_selection(candidates)
    actual = pool.score_queries(winner.classify_rows(draw.support, draw.queries).argmax(1), draw)
    low, high = score.summarize()["interval"]
    threshold = fit_out_of_fold_threshold([winner] * len(draw.folds), draw.folds)
    similarities = winner.compute_max_similarity(draw.support, draw.queries)
    assert threshold is not None and similarities is not None
    return DrawResult(
        actual,
        score.mean,
        candidates[index].outer_score.mean,
        coverage=100.0 * (low <= actual <= high + 1e-9),
        width=high - low,
        rejected=100 * (similarities < threshold).float().mean().item(),
    )


def main() -> None:
    parser = create_pool_parser(__spec__.name, __doc__, pool_size=100, draw_count=200)
    arguments = parser.parse_args()
    configure_training_process()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.draws)
    print_table_header(
        "Collection", "On new photos", "Nested", "Not nested", "Coverage", "Width", "Rejected"
    )
    for pattern in arguments.collections:
        with tempfile.TemporaryDirectory() as name:
            pool = Pool(pattern, arguments.pool, Path(name, "pool"))
        variants = [pool.embed_variant(overrides) for overrides in arguments.variant or [""]]
        results = [
            simulate_search(pool, variants, pool.draw_rows(arguments.photos, s)) for s in seeds
        ]
        print_table_row(pattern, *(f"{mean:.1f}" for mean in np.mean(results, 0)))


if __name__ == "__main__":
    main()
