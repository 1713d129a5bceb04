from collections import Counter, defaultdict

import numpy as np
import pytest

from pipeline.data.episodes import Episodes
from pipeline.data.folds import expand_labels
from pipeline.evaluation.scores import EpisodeScore, compare_scores, score_split
from pipeline.schemas.options import EpisodeShape, EvalOptions
from tests.pipeline.evaluation.simulation import simulate_episodes
from tests.support import create_test_model


@pytest.mark.parametrize(
    ("candidate_offsets", "reference_offsets", "expected_verdict"),
    [
        ([0.1], [0], "within_noise"),
        ([5], [0], "unconfirmed"),
        ([5, 5.2, 4.8], [0, 0.1, -0.1], "better"),
        ([-5, -5.2, -4.8], [0, 0.1, -0.1], "worse"),
        ([15, -5, 5], [0, 0.1, -0.1], "within_noise"),
    ],
)
def test_a_difference_is_significant_only_beyond_class_and_seed_variance(
    candidate_offsets, reference_offsets, expected_verdict
):
    rng = np.random.default_rng(1)
    base_accuracies, classes = simulate_episodes(rng, class_std=10)
    episodes = Episodes(EpisodeShape(5, 1, 1), classes, rows=classes)
    class_names = tuple(map(str, range(classes.max() + 1)))

    def simulate_seed(offset):
        accuracies = base_accuracies + offset + rng.normal(0, 4, len(base_accuracies))
        return EpisodeScore("test", class_names, accuracies, episodes, predictions=classes)

    candidate = list(map(simulate_seed, candidate_offsets))
    reference = list(map(simulate_seed, reference_offsets))
    assert compare_scores(candidate, reference)["verdict"] == expected_verdict


def test_class_interval_keeps_its_coverage_with_rotated_classes():
    rng, character_count, covered = np.random.default_rng(0), 20, []
    names = tuple(
        f"c{index // 4}/rot{90 * (index % 4):03d}" for index in range(4 * character_count)
    )
    for _ in range(150):
        classes = rng.random((300, len(names))).argsort(1)[:, :5]
        accuracies = rng.normal(0, 10, character_count)[classes // 4].mean(1)
        episodes = Episodes(EpisodeShape(5, 1, 1), classes, rows=classes)
        score = EpisodeScore("test", names, accuracies, episodes, predictions=classes)
        covered.append(abs(score.mean) < score.summarize()["class_ci95"])
    assert np.mean(covered) > 0.92


def test_confusion_rates_match_a_direct_count_of_the_errors(blobs):
    split, options = blobs.split("val"), EvalOptions(way=4, shot=2, query=5)
    score = score_split(create_test_model(), split, options, episode_count=12)
    labels, support_count = expand_labels(split.counts), options.way * options.shot
    pair_counts, rows_by_pair = Counter(), defaultdict(list)
    for classes, rows, predictions in zip(
        score.episodes.classes, score.episodes.rows, score.predictions, strict=True
    ):
        for row, prediction in zip(rows[support_count:], predictions, strict=True):
            pair_counts.update((labels[row], candidate_class) for candidate_class in classes)
            rows_by_pair[labels[row], classes[prediction]].append(row)

    confusions = score.find_confusions()
    assert len(confusions) == 6
    for confusion in confusions:
        pair = split.classes.index(confusion["true"]), split.classes.index(confusion["predicted"])
        assert pair[0] != pair[1] and set(confusion["rows"]) <= set(rows_by_pair[pair])
        assert confusion["rate"] == pytest.approx(100 * len(rows_by_pair[pair]) / pair_counts[pair])
