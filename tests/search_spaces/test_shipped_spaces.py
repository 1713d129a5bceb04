"""The YAML files in the `search_spaces` package."""

import json

import optuna
import pytest
import torch

from fsl_models import HEADS
from pipeline.planning.auto_config import resolve_auto_values
from pipeline.schemas.config import SCHEMA, Config
from pipeline.training.job import TrainingJob
from pipeline.training.protocols import create_trainer
from search_spaces import Space, list_shipped_spaces, load_space
from tests.support import CPU, QUICK_OVERRIDES, ROOT, format_overrides

SINGLE_STEP_OVERRIDES = QUICK_OVERRIDES | {
    "model.width": 4,
    "train.episodes": 1,
    "train.way": 3,
    "eval.episodes": 2,
    "eval.way": 3,
    "eval.shot": 2,
    "eval.query": 2,
}


@pytest.mark.parametrize("name", list_shipped_spaces())
def test_a_space_can_sample_its_reference_and_round_trips_through_json(name):
    space = load_space(name, SCHEMA)
    assert space.sample(optuna.trial.FixedTrial(space.get_reference_params())) == space.reference
    assert Space.from_json(json.loads(json.dumps(space.to_json())), SCHEMA) == space


@pytest.mark.parametrize("head", HEADS)
def test_each_head_has_a_space_of_the_same_name(head):
    assert load_space(head, SCHEMA).reference["model.head"] == head


def test_the_docs_list_every_space():
    page = (ROOT / "docs/spaces.md").read_text()
    assert [name for name in list_shipped_spaces() if f"`{name}`" not in page] == []


def list_representative_configs(space):
    """Return every point of a grid, or else the reference and one random sample for each head."""
    if space.is_grid:
        trials = map(optuna.trial.FixedTrial, space.enumerate_grid_points())
        return list(map(space.sample, trials))
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    samples = [
        space.with_overrides({"model.head": head}).sample(study.ask())
        for head in space.enumerate_values("model.head")
    ]
    return [space.reference, *samples]


# Two need a download. test_timm_backbones.py and test_concatenation.py cover them.
@pytest.mark.integration
@pytest.mark.parametrize("name", sorted(list_shipped_spaces().keys() - {"pretrained", "finetune"}))
def test_a_space_trains_for_one_step_and_validates(name, blobs, tmp_path):
    space = load_space(name, SCHEMA, format_overrides(SINGLE_STEP_OVERRIDES))
    splits = blobs.split("train"), blobs.split("val")
    for index, values in enumerate(list_representative_configs(resolve_auto_values(space, blobs))):
        job = TrainingJob(Config.from_values(values), *splits, tmp_path / f"{index}.pt", tmp_path)
        trainer = create_trainer(job, CPU)
        weight = next(trainer.model.backbone.parameters())
        initial_weight = weight.clone()
        (record,) = trainer.iter_validations()
        assert record.episode == trainer.total_steps and 0 < record.score <= 100
        assert torch.equal(weight, initial_weight) == job.config.model.frozen
