import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.episodes import EpisodeSampler, RngStream, make_episode_labels
from pipeline.schemas.options import EpisodeShape

SHAPES = st.builds(EpisodeShape, st.integers(2, 5), st.integers(1, 3), st.integers(1, 4))
CLASS_COUNTS = st.lists(st.integers(7, 15), min_size=5, max_size=12).map(np.array)


@given(CLASS_COUNTS, SHAPES, st.integers(0, 99), st.none() | st.integers(1, 100))
def test_an_episode_has_distinct_rows_with_correct_labels(class_counts, shape, seed, pool_size):
    sampler = EpisodeSampler(class_counts, shape, seed, pool_size)
    episodes = sampler.sample_episodes(RngStream.TRAINING, range(10))
    row_classes = np.arange(len(class_counts)).repeat(class_counts)
    labels = np.concatenate(make_episode_labels(shape))
    for classes, rows in zip(episodes.classes, episodes.rows, strict=True):
        assert len(set(rows)) == shape.image_count
        assert len(set(classes)) == shape.way
        assert (row_classes[rows] == classes[labels]).all()


def test_an_episode_depends_only_on_seed_stream_and_index():
    def sample_rows(seed, stream, indices):
        sampler = EpisodeSampler(np.full(20, 30), EpisodeShape(5, 1, 3), seed)
        return sampler.sample_episodes(stream, indices).rows

    (expected,) = sample_rows(0, RngStream.TRAINING, [7])
    assert (sample_rows(0, RngStream.TRAINING, range(9))[7] == expected).all()
    assert (sample_rows(1, RngStream.TRAINING, [7])[0] != expected).any()
    assert (sample_rows(0, RngStream.SCORING, [7])[0] != expected).any()


def test_pool_size_limits_the_number_of_distinct_images():
    sampler = EpisodeSampler(np.full(40, 50), EpisodeShape(5, 1, 4), seed=0, pool_size=100)
    episodes = sampler.sample_episodes(RngStream.TRIAL_VALIDATION, range(300))
    assert len(np.unique(episodes.rows)) == 100
