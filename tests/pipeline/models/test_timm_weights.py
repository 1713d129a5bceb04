"""Pretrained backbones in the pipeline: defaults, stored configurations, saving and export."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch

from fsl_models import build_model
from fsl_models.backbones.timm_legacy import LegacyTimmBackbone
from pipeline import load_model
from pipeline.models.factory import copy_state_dict, create_model
from pipeline.models.serialization import load_network, save_model
from pipeline.models.timm_weights import load_shared_network, needs_download
from pipeline.planning.auto_config import resolve_auto_values
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.schemas.support_set import SupportSet
from search_spaces import Space, load_space
from tests.support import CPU, create_job, run_module
from tests.timm_networks import save_network

pytestmark = pytest.mark.integration


def create_config(dataset, directory, name, **values):
    values = {"model.backbone": name, "model.frozen": True, "train.precision": "fp32"} | values
    return create_job(dataset, directory, values, "protonet").config


def save_bound_model(dataset, directory, architecture):
    """Save a model with a support set, and delete the directory that its backbone came from."""
    name, _ = save_network(directory / "weights", architecture)
    config = create_config(dataset, directory, name, **{"model.distance": "cosine"})
    model, split = create_model(config, 3, CPU).eval(), dataset.split("val")
    support = SupportSet(["a", "b", "c"], np.arange(3), split.take(np.array([0, 30, 60])))
    metadata = ModelMetadata(config, 3, dataset.preprocessing, {"name": dataset.name}, [])
    save_model(directory / "model", copy_state_dict(model), metadata, support)
    shutil.rmtree(directory / "weights")
    load_shared_network.cache_clear()
    return model


@torch.no_grad()
def test_user_space_gets_timm_pooled_features_by_default(blobs, tmp_path):
    name, network = save_network(tmp_path / "weights", "test_convnext")
    reference = {"model.backbone": name, "model.head": "protonet", "train.precision": "fp32"}
    (tmp_path / "space.yaml").write_text(json.dumps({"reference": reference}))
    space = resolve_auto_values(load_space(str(tmp_path / "space.yaml"), SCHEMA), blobs)
    model = create_model(Config.from_values(space.reference), 3, CPU).eval()
    pixels = torch.rand(2, 3, 160, 160)
    mean, std = (torch.tensor(network.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    (features,) = model.embed(2 * pixels - 1).as_query
    torch.testing.assert_close(features, network((pixels - mean) / std), atol=1e-4, rtol=0)


def test_stored_space_without_pooling_matches_request_and_keeps_legacy_backbone(blobs):
    def remove_new_keys(space):
        stored = space.to_json()
        new_keys = ("model.pooling", "model.input_size")
        stored["reference"] = {k: v for k, v in space.reference.items() if k not in new_keys}
        return Space.from_json(stored, SCHEMA)

    requested = load_space("protonet", SCHEMA, ["model.backbone=timm/test_vit"])
    assert remove_new_keys(requested) == requested
    config = Config.from_values(remove_new_keys(resolve_auto_values(requested, blobs)).reference)
    backbone = build_model(config.model, 3, pretrained=False).backbone
    assert isinstance(backbone, LegacyTimmBackbone)


@torch.no_grad()
def test_saved_model_does_not_need_source_directory(blobs, tmp_path):
    model, images = save_bound_model(blobs, tmp_path, "test_vit"), torch.rand(2, 3, 16, 16)
    loaded_model = load_network(tmp_path / "model", CPU)
    torch.testing.assert_close(loaded_model.embed(images), model.embed(images))


def test_hub_weights_are_downloaded_once(blobs, tmp_path, monkeypatch):
    _, network = save_network(tmp_path / "repository", "test_resnet")
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download",
        lambda repo_id, filename, **options: str(tmp_path / "repository" / filename),
    )
    name = "hf-hub:someone/network"
    config = create_config(blobs, tmp_path, name)
    assert needs_download(name)
    create_model(config, 3, CPU)
    assert not needs_download(name)
    shutil.rmtree(tmp_path / "repository")
    load_shared_network.cache_clear()
    loaded_network = create_model(config, 3, CPU).backbone.blocks[0]
    torch.testing.assert_close(loaded_network.state_dict(), network.state_dict())


def test_frozen_models_share_network_and_trainable_models_copy_it(blobs, tmp_path):
    config = create_config(blobs, tmp_path, save_network(tmp_path, "test_resnet")[0])
    first, second, trainable = (
        create_model(config.with_values({"model.frozen": frozen}), 3, CPU).backbone.blocks[0]
        for frozen in (True, True, False)
    )
    assert first is second and trainable is not first
    assert trainable.conv1[0].weight.requires_grad and not first.conv1[0].weight.requires_grad
    torch.testing.assert_close(trainable.state_dict(), first.state_dict())


@pytest.mark.parametrize("architecture", ["test_vit", "test_convnext"])
def test_explain_shows_grad_cam_of_pooled_backbone_without_leak_report(
    architecture, blobs, blobs_source, tmp_path
):
    save_bound_model(blobs, tmp_path, architecture)
    image = blobs_source / "val/val_kind_2/0.png"
    process = run_module("pipeline.explain", "model", image, "--out", "why", cwd=tmp_path)
    output = process.stdout + process.stderr
    assert "No Guided Grad-CAM" in output and "No Grad-CAM" not in output
    assert "nanobind" not in output


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["test_vit", "test_convnext"])
def test_onnx_export_includes_resizing(architecture, blobs, tmp_path):
    save_bound_model(blobs, tmp_path, architecture)
    process = run_module("pipeline.export", "model", "--onnx", "model.onnx", cwd=tmp_path)
    assert "nanobind" not in process.stderr
    pixels = blobs.split("val").take(np.arange(0, 160, 20))
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": pixels})
    expected = load_model(tmp_path / "model").probabilities(list(pixels))
    assert expected.std(0).max() > 0.01
    assert actual == pytest.approx(expected, abs=1e-3)
