import pytest

import data_prep
from tests.support import create_job


@pytest.mark.integration
@pytest.mark.parametrize(
    ("values", "expected_shape"),
    [
        ({}, (24, 2, 2)),
        ({"eval.shot": 1}, (24, 1, 2)),
        ({"train.way": 6}, (6, 5, 5)),
        ({"eval.way": 30}, (30, 5, 5)),
    ],
)
def test_drawings_default_to_high_way_low_shot_training_episodes(values, expected_shape, tmp_path):
    config = create_job(data_prep.load("glyphs"), tmp_path, values).config
    assert config.train.episode_shape == expected_shape
