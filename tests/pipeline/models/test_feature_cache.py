"""The feature cache returns the backbone's output, and computes each image once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import data_prep
from fsl_models.backbones.timm_model import TimmBackbone
from pipeline.data.feature_cache import find_missing_rows, open_feature_cache
from pipeline.data.images import load_images
from pipeline.models.factory import create_model
from pipeline.prediction.classifier import Classifier
from pipeline.schemas.config import Config
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.schemas.support_set import SupportSet
from tests.support import CPU, write_image_collection
from tests.timm_networks import save_network

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def split(tmp_path):
    return data_prep.load(write_image_collection(tmp_path / "photos", [6, 5])).split("train")


@pytest.fixture
def create_frozen_model(tmp_path):
    def create(precision="fp32", weight_seed=0, architecture="test_vit", **options):
        name, _ = save_network(tmp_path / f"weights-{weight_seed}", architecture, weight_seed)
        options = {
            "backbone": name,
            "frozen": True,
            "pooling": "native",
            "input_size": 48,
        } | options
        values = {f"model.{key}": value for key, value in options.items()}
        return create_model(Config.from_values(values | {"train.precision": precision}), 3, CPU)

    return create


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch that a backbone has processed."""
    sizes, compute_features = [], TimmBackbone.compute_features

    def record_batch(backbone, images, layer_count):
        sizes.append(len(images))
        return compute_features(backbone, images, layer_count)

    monkeypatch.setattr(TimmBackbone, "compute_features", record_batch)
    return sizes


def assert_matches_backbone(model, split, tolerance=1e-4):
    rows = np.random.default_rng(0).permutation(len(split))
    actual = open_feature_cache(model, split).load_feature_maps(rows, CPU)
    expected = model.backbone(load_images(split, rows, CPU), model.layers)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "none"},
        {"pooling": "native_and_mean"},
        {"input_size": 64},
        {"layers": 2},
        {"weight_seed": 1},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_changed_option_does_not_read_stale_features(options, create_frozen_model, split):
    assert_matches_backbone(create_frozen_model(), split)
    tolerance = 0.1 if "precision" in options else 1e-4
    assert_matches_backbone(create_frozen_model(**options), split, tolerance)


def test_pooled_variants_and_fewer_layers_share_features(create_frozen_model, split):
    open_feature_cache(create_frozen_model(architecture="test_resnet", layers=2), split)
    model = create_frozen_model(architecture="test_resnet", pooling="native_and_mean")
    assert not len(find_missing_rows(model, split))


def test_class_token_of_several_layers_serves_one_layer(create_frozen_model, split):
    open_feature_cache(create_frozen_model(layers=2), split)
    assert not len(find_missing_rows(create_frozen_model(), split))
    assert_matches_backbone(create_frozen_model(), split)


def test_concurrent_readers_compute_each_image_once(create_frozen_model, split, batch_sizes):
    model = create_frozen_model()
    with ThreadPoolExecutor(3) as executor:
        caches = list(executor.map(open_feature_cache, [model] * 3, [split] * 3))
    assert sum(batch_sizes) == len(split)
    assert not any(len(cache.missing_rows) for cache in caches)


def test_only_added_photos_are_computed(create_frozen_model, split, batch_sizes, tmp_path):
    model = create_frozen_model()
    open_feature_cache(model, split)
    added = write_image_collection(tmp_path / "added", [2, 4], contrast=70)
    (added / "kind 0/0.png").rename(tmp_path / "photos/kind 0/00.png")
    (added / "kind 1").rename(tmp_path / "photos/first kind")
    grown_split = data_prep.load(tmp_path / "photos").split("train")
    batch_sizes.clear()
    open_feature_cache(model, grown_split)
    assert sum(batch_sizes) == 5
    assert_matches_backbone(model, grown_split)


def test_interrupted_computation_keeps_finished_chunks(create_frozen_model, split, monkeypatch):
    model = create_frozen_model()

    def interrupt_second_batch(values, total, description):
        yield values[0]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pipeline.data.feature_cache._MAX_CHUNK_BATCHES", 1)
        patch.setattr("pipeline.data.feature_cache.track_progress", interrupt_second_batch)
        open_feature_cache(model, split)
    assert find_missing_rows(model, split).tolist() == [8, 9, 10]
    assert_matches_backbone(model, split)


def test_classifier_adapts_to_cached_support_without_backbone(
    create_frozen_model, split, batch_sizes
):
    model = create_frozen_model(head="lda").eval()
    rows = np.array([7, 0, 1, 9])
    support = SupportSet(split.classes, np.array([1, 0, 0, 1]), split.take(rows))
    preprocessing = {"sizes": [support.pixels.shape[1]]}
    metadata = ModelMetadata(Config(), 3, preprocessing, {"name": "photos"}, [])
    expected = Classifier(model, metadata, support).adaptation.state
    open_feature_cache(model, split)
    batch_sizes.clear()
    actual = Classifier(model, metadata, support).adaptation.state
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert not batch_sizes
