"""Concatenated timm backbones, and fine-tuning of norm layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import data_prep
from fsl_models.backbones.timm_model import TimmBackbone
from pipeline.data.feature_cache import open_feature_cache
from pipeline.data.images import load_images
from pipeline.explanation.grad_cam import ForwardTrace
from pipeline.models.factory import copy_state_dict, create_model
from pipeline.training.protocols import create_trainer
from search_spaces import SpaceError
from tests.support import CPU, create_job, write_image_collection
from tests.timm_networks import save_network

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    directory = tmp_path_factory.mktemp("networks")
    return [save_network(directory / name, name)[0] for name in ("test_vit", "test_resnet")]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return data_prep.load(write_image_collection(tmp_path_factory.mktemp("photos"), [8, 8], 5))


@pytest.fixture
def create_timm_job(dataset, tmp_path):
    def create_concatenation_job(backbone, values=None, space="pretrained"):
        defaults = {"model.backbone": backbone, "model.input_size": 64, "train.precision": "fp32"}
        return create_job(dataset, tmp_path, defaults | (values or {}), space)

    return create_concatenation_job


@torch.no_grad()
def test_concatenation_reuses_its_members_cached_features(names, create_timm_job, monkeypatch):
    job, rows = create_timm_job("+".join(names)), np.arange(4)
    members = [create_model(create_timm_job(name).config, 3, CPU) for name in names]
    parts = [open_feature_cache(m, job.train_split).load_feature_maps(rows, CPU) for m in members]
    expected = F.normalize(torch.cat([F.normalize(maps) for (maps,) in parts], 1))
    model = create_model(job.config, 3, CPU)
    (computed,) = model.backbone(load_images(job.train_split, rows, CPU))
    torch.testing.assert_close(F.normalize(computed), expected)

    monkeypatch.delattr(TimmBackbone, "_run_network")
    (cached,) = open_feature_cache(model, job.train_split).load_feature_maps(rows, CPU)
    torch.testing.assert_close(cached, computed, atol=1e-4, rtol=0)


@pytest.mark.parametrize("values", [{}, {"model.head": "lmpnet", "model.layers": 2}], ids=str)
def test_concatenation_is_restored_from_its_state_and_explained(values, names, create_timm_job):
    job = create_timm_job("+".join(names), values)
    model = create_model(job.config, 3, CPU).eval()
    restored = create_model(job.config, 3, CPU, copy_state_dict(model)).eval()
    images = load_images(job.train_split, np.array([0, 1, 8, 9]), CPU)
    with torch.no_grad():
        torch.testing.assert_close(restored.embed(images), model.embed(images))
        state = model.adapt(model.embed(images).as_support, torch.tensor([0, 0, 1, 1]), 2)
    cams = [ForwardTrace(model, state, images[:1]).compute_grad_cam(label) for label in (0, 1)]
    assert min(cams[0].shape) > 1
    assert max(cam.max() for cam in cams) > 0


def test_fine_tuning_changes_only_the_norm_layers(names, create_timm_job):
    job = create_timm_job(names[0], {"model.frozen": False, "eval.folds": 2}, "finetune")
    trainer = create_trainer(job, CPU)
    initial_state = copy_state_dict(trainer.model)
    trainer.train_until(3)
    state = trainer.model.state_dict()
    changed_names = {name for name in state if not torch.equal(state[name], initial_state[name])}
    assert "backbone.blocks.0.blocks.0.norm1.weight" in changed_names
    assert all("norm" in name for name in changed_names)


def test_invalid_options_raise(names, create_timm_job):
    with pytest.raises(SpaceError, match="has a network twice"):
        create_timm_job(f"{names[0]}+{names[0]}")
    with pytest.raises(SpaceError, match="tuned_weights=norms needs a pretrained backbone"):
        create_timm_job("conv4", {"model.tuned_weights": "norms"}, "protonet")
