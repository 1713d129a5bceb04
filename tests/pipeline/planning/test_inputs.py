"""Selection and validation of the closed-set protocol."""

import pytest

import data_prep
from pipeline.core.errors import UserError
from pipeline.planning.inputs import resolve_inputs
from pipeline.schemas.request import RunRequest
from tests.support import write_image_collection


def resolve_training_inputs(source, *overrides, space="lmpnet"):
    request = RunRequest(
        command="train", start_time=0, space=space, data=str(source), overrides=list(overrides)
    )
    return resolve_inputs(request)


@pytest.mark.parametrize(
    ("class_sizes", "overrides", "message"),
    [
        ([5, 2], [], r"fewer: kind 1 \(2\)"),
        ([5, 5], ["pretrain.epochs=3"], "a shared pre-training would train on"),
        ([5, 5], ["eval.folds=0"], "too few classes"),
        ([5, 5], ["eval.folds=1"], "eval.folds must be at least 2"),
        ([5, 5, 5], ["eval.way=2"], "all 3 classes"),
        ([5, 5], ["model.frozen=true"], "would stay random"),
    ],
)
def test_an_invalid_closed_set_is_rejected(tmp_path, class_sizes, overrides, message):
    source = write_image_collection(tmp_path / "photos", class_sizes)
    with pytest.raises(UserError, match=message):
        resolve_training_inputs(source, *overrides)


@pytest.mark.integration
def test_many_small_classes_can_form_a_closed_set_unless_their_shards_are_split(tmp_path):
    source = write_image_collection(tmp_path / "photos", [4] * 22)
    assert resolve_training_inputs(source, space="pretrained").space.reference["eval.way"] == 22
    assert resolve_training_inputs(source, "eval.folds=3").dataset.closed_set
    with pytest.raises(UserError, match="--closed-set"):
        resolve_training_inputs(data_prep.load(source).path, "eval.folds=3")
