"""Recognizing a collection, naming its models, and the promotion rule."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.tracking.champion import compare_with_champion
from pipeline.tracking.collection_signature import CollectionSignature
from pipeline.tracking.model_names import ModelName, choose_name, get_default_name
from pipeline.tracking.validation_scores import ValidationScores

DIGESTS = np.random.default_rng(0).integers(0, 2**64, 40_000, np.uint64).tolist()
EPISODE_TASK = {"eval.way": 5, "eval.shot": 5, "eval.query": 15, "eval.seed": 0, "eval.folds": 0}
CHANGED = {"pixel_digest": "changed", "source_digest": "changed"}


def create_signature(classes, start, stop):
    return CollectionSignature(frozenset(classes), frozenset(DIGESTS[start:stop]) or None)


def create_scores(accuracies, **fields):
    defaults = {"task": EPISODE_TASK, "pixel_digest": "pixels", "source_digest": "source"}
    defaults["collection"] = create_signature("abc", 0, 100)
    return ValidationScores(accuracies=accuracies, **defaults | fields)


def create_image_scores(correct, first_image=0, **fields):
    """Return a closed set's scores on consecutive images. `correct` has a 0 or 1 for each."""
    fields = {"image_digests": DIGESTS[first_image:][: len(correct)]} | fields
    task = EPISODE_TASK | {"eval.folds": 4}
    return create_scores([100.0 * value for value in correct], task=task, **fields)


def is_promoted(candidate, champion):
    stored_champion = ValidationScores.from_json(champion.to_json(), train_classes=[])
    return compare_with_champion(candidate, stored_champion).is_promoted


@pytest.mark.parametrize("scale", [10, 2000], ids=["exact", "sampled"])
@pytest.mark.parametrize(
    ("classes", "start", "stop", "expected"),
    [
        pytest.param("abc", 0, 20, True, id="images added"),
        pytest.param("abc", 0, 1, True, id="images removed"),
        pytest.param("abcdefgh", 0, 8, True, id="classes added"),
        pytest.param("ABx", 0, 3, True, id="classes renamed"),
        pytest.param("abc", 3, 6, False, id="other images"),
        pytest.param("abc", 2, 8, False, id="few shared images"),
        pytest.param("xyz", 0, 3, False, id="other labels"),
        pytest.param("abcd", 0, 0, True, id="no digests, class added"),
        pytest.param("abx", 0, 0, False, id="no digests, other class"),
    ],
)
def test_collection_is_recognized_by_content(scale, classes, start, stop, expected):
    stored = CollectionSignature.from_json(create_signature("abc", 0, 3 * scale).to_json())
    assert create_signature(classes, start * scale, stop * scale).matches(stored) is expected


def test_tasks_and_contaminated_models_have_their_own_names():
    def get_name(dataset, protocol, contaminated=None):
        best = {"validation": {"way": 5, "shot": 1}, "contaminated": contaminated}
        return str(
            get_default_name({"dataset": {"name": dataset}, "protocol": protocol, "best": best})
        )

    assert get_name("cub", "held-out classes") == "cub-5way-1shot"
    assert get_name("cub", "held-out classes", "A warning.") == "cub-5way-1shot-contaminated"
    assert get_name("Zoë's birds @ home: 1/2", "closed set") == "Zoë-s-birds-home-1-2"


@pytest.mark.parametrize(
    ("is_same_collection", "expected"),
    [
        ({}, "images"),
        ({"images": True}, "images"),
        ({"images": False}, "images-2"),
        ({"images-5way-1shot": False}, "images-2"),
        ({"images": False, "images-2": False, "images-3-5way-1shot": True}, "images-3"),
        ({"images-2": True}, "images-2"),
        ({"images": False, "images-5way-1shot": True}, "images-2"),
    ],
)
def test_collection_keeps_its_number_for_every_task(is_same_collection, expected):
    assert str(choose_name(ModelName("images", ""), is_same_collection)) == expected


@pytest.mark.parametrize(
    ("accuracies", "fields", "expected"),
    [
        pytest.param([61, 60, 90, 90], {}, True, id="better"),
        pytest.param([60, 60, 90, 90], {}, False, id="tie"),
        pytest.param([59, 60, 90, 90, 100, 100], {}, False, id="better only on unshared episodes"),
        pytest.param([61, 60, 90, 90, 0, 0], {}, True, id="worse only on unshared episodes"),
        pytest.param([70, 70.5], {}, True, id="fewer episodes, significant"),
        pytest.param([90, 50], {}, False, id="fewer episodes, within noise"),
        pytest.param([61, 60, 90, 90], {"pixel_digest": "224"}, True, id="other size, better"),
        pytest.param([59, 60, 90, 90], {"pixel_digest": "224"}, False, id="other size, worse"),
        pytest.param([80] * 4, {"task": EPISODE_TASK | {"eval.seed": 1}}, False, id="other seed"),
        pytest.param(
            [99] * 4, {"task": EPISODE_TASK | {"eval.seed": 1}}, True, id="and far better"
        ),
        pytest.param([70] * 4, CHANGED, True, id="changed images, similar"),
        pytest.param([30] * 4, CHANGED, False, id="changed images, far worse"),
        pytest.param([99] * 4, CHANGED | {"start_time": -1}, False, id="earlier state"),
    ],
)
def test_promotion_on_episodes(accuracies, fields, expected):
    champion = create_scores([60, 60, 90, 90])
    assert is_promoted(create_scores(accuracies, **fields), champion) is expected


def test_closed_set_is_compared_by_the_weighted_metric():
    weights = [0.5 / 18] * 18 + [0.5 / 2] * 2
    majority_only = create_image_scores([1] * 18 + [0] * 2, weights=weights)
    balanced = create_image_scores([0] * 4 + [1] * 16, weights=weights)
    assert is_promoted(balanced, majority_only) and not is_promoted(majority_only, balanced)


def test_champion_follows_added_images_unless_worse_on_the_shared_ones():
    champion = create_image_scores([1] * 40)
    harder_images = create_image_scores([0] + [1] * 19 + [0] * 60, first_image=20, **CHANGED)
    worse_model = create_image_scores([0] * 12 + [1] * 68, first_image=20, **CHANGED)
    assert is_promoted(harder_images, champion) and not is_promoted(worse_model, champion)
    assert is_promoted(replace(worse_model, collection=create_signature("abcd", 0, 200)), champion)


def test_score_inflated_by_duplicates_cannot_hold_the_alias():
    inflated = create_image_scores([1] * 20)
    grouped = create_image_scores([0, 1] * 10, has_grouped_duplicates=True)
    assert is_promoted(grouped, inflated) and not is_promoted(inflated, grouped)


@pytest.mark.parametrize(
    ("correct", "expected"),
    [([1] * 7 + [0] * 5, True), ([1] * 5 + [0] * 7, False), ([1] * 5 + [0] * 9, True)],
    ids=["better", "worse", "images added"],
)
def test_champion_from_release_0_1_competes_with_another_size(correct, expected):
    task = EPISODE_TASK | {"eval.folds": 4, "data": "84 px"}
    champion = ValidationScores.from_json({"task": task, "accuracies": [100, 0] * 6}, list("abc"))
    assert compare_with_champion(create_image_scores(correct), champion).is_promoted is expected
