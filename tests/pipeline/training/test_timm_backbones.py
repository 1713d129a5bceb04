"""timm backbones. These tests download timm/resnet18.a1_in1k (45 MB) from Hugging Face, once."""

import numpy as np
import pytest
import torch

import data_prep
from pipeline.data.batch_loader import BatchLoader
from pipeline.data.images import load_images
from pipeline.models.factory import copy_state_dict, create_model
from pipeline.training.checkpoint import read_checkpoint
from pipeline.training.protocols import create_protocol, create_trainer
from tests.support import CPU, LEARNING_OVERRIDES, MIN_TRAINING_GAIN, create_job

pytestmark = pytest.mark.integration

MODEL_NAME = "resnet18.a1_in1k"


@pytest.fixture(scope="module")
def dataset(hues_source, tmp_path_factory):
    """`hues` at the minimum `model.input_size`."""
    return data_prep.prepare(hues_source, tmp_path_factory.mktemp("shards") / "hues", size=32)


def create_timm_job(dataset, directory, values=None):
    """Return a job for LMPNet on two layers of a frozen ResNet-18, with `values` overridden."""
    defaults = {"model.backbone": f"timm/{MODEL_NAME}", "model.layers": 2, "model.head": "lmpnet"}
    defaults |= {"model.input_size": 32, "model.grid": 1}
    return create_job(dataset, directory, defaults | (values or {}), space="pretrained")


@torch.no_grad()
def test_features_match_timm_with_its_input_normalization(dataset, tmp_path):
    import timm  # Not at module level, where it would slow down the collection of the unit tests.

    job = create_timm_job(dataset, tmp_path, {"train.precision": "fp32", "model.input_size": 64})
    pixels = torch.rand(2, 3, 64, 64)
    timm_model = timm.create_model(MODEL_NAME, pretrained=True).eval()
    mean, std = (torch.tensor(timm_model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    expected = timm_model.forward_features((pixels - mean) / std).mean((2, 3), keepdim=True)
    (feature_maps,) = create_model(job.config, 3, CPU).backbone(2 * pixels - 1)
    torch.testing.assert_close(feature_maps, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_model_mirror_bypasses_the_feature_cache(dataset, tmp_path):
    job = create_timm_job(dataset, tmp_path, {"model.mirror": True})
    model, rows = create_model(job.config, 3, CPU).eval(), np.arange(3)
    embedding = model.embed(BatchLoader(model, job.val_split).load_batch(rows))
    torch.testing.assert_close(embedding, model.embed(load_images(job.val_split, rows, CPU)))


def test_a_frozen_backbone_is_neither_updated_nor_checkpointed(dataset, tmp_path):
    job = create_timm_job(dataset, tmp_path)
    trainer = create_trainer(job, CPU)
    initial_state = copy_state_dict(trainer.model)
    list(trainer.iter_validations())
    (trained_model,) = create_protocol(job).load_trained_models(CPU)
    changed_names = {
        name
        for name, tensor in trained_model.state_dict().items()
        if not torch.equal(tensor, initial_state[name])
    }
    stored_names = read_checkpoint(job.checkpoint_path).history.best_state_dict.keys()
    assert "heads.0.gates.weight" in changed_names
    assert not any(name.startswith("backbone") for name in changed_names | stored_names)


def test_a_projection_on_frozen_features_outperforms_the_untrained_one(dataset, tmp_path):
    def compute_validation_score(episode_count):
        values = {"model.head": "protonet", "model.projection": 64, "train.episodes": episode_count}
        job = create_timm_job(dataset, tmp_path / str(episode_count), values)
        return list(create_trainer(job, CPU).iter_validations())[-1].score

    trained_score = compute_validation_score(LEARNING_OVERRIDES["train.episodes"])
    assert trained_score > compute_validation_score(0) + MIN_TRAINING_GAIN


def test_fine_tuning_does_not_modify_the_shared_frozen_backbone(dataset, tmp_path):
    frozen_config = create_timm_job(dataset, tmp_path).config
    timm_state = copy_state_dict(create_model(frozen_config, 3, CPU).backbone)
    trainer = create_trainer(create_timm_job(dataset, tmp_path, {"model.frozen": False}), CPU)
    name = "blocks.0.conv1.weight"
    assert torch.equal(trainer.model.backbone.state_dict()[name], timm_state[name])
    trainer.train_until(1)
    assert not torch.equal(trainer.model.backbone.state_dict()[name], timm_state[name])
    shared_backbone = create_model(frozen_config, 3, CPU).backbone
    torch.testing.assert_close(copy_state_dict(shared_backbone), timm_state)
