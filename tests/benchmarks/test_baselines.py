"""The baselines do the same work as the code that they are compared with."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.baselines.expert import DeviceDataset, augment_photos
from benchmarks.baselines.methods import PlainDN4Head
from benchmarks.baselines.model import BaselineModel, build_backbone, make_query_labels
from fsl_models.heads.dn4 import DN4Head
from pipeline.data.episodes import make_episode_labels
from pipeline.models.factory import create_model
from pipeline.schemas.config import Config
from pipeline.schemas.options import EpisodeShape

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "values",
    [{}, {"model.layers": 2}, {"model.standardise": True, "model.image_centring": 0.5}],
)
def test_baseline_loss_equals_lmpnet_loss(values):
    config = Config.from_values(values | {"train.precision": "fp32"})
    way, shot, query = shape = EpisodeShape(3, 2, 4)
    torch.manual_seed(0)
    baseline = BaselineModel(config.model)
    model = create_model(config, 3, CPU, baseline.export_state_dict())
    by_class = torch.randn(way, shot + query, 3, 16, 16)
    log_probabilities = baseline(by_class.flatten(0, 1), way, shot)
    expected = torch.nn.functional.nll_loss(log_probabilities, make_query_labels(way, query, CPU))
    images = torch.cat([by_class[:, :shot].flatten(0, 1), by_class[:, shot:].flatten(0, 1)])
    loss = model.loss(images, *map(torch.from_numpy, make_episode_labels(shape)), way)
    torch.testing.assert_close(loss, expected, atol=1e-4, rtol=1e-4)


def test_baseline_resnet12_has_the_same_parameter_and_output_shapes():
    config = Config.from_values({"model.backbone": "resnet12", "train.precision": "fp32"})
    backbone, (baseline, _) = create_model(config, 3, CPU).backbone, build_backbone("resnet12")
    images = torch.zeros(2, 3, 8, 8)
    assert baseline(images).shape == backbone(images)[0].shape
    assert sorted(p.shape for p in baseline.parameters()) == sorted(
        p.shape for p in backbone.parameters()
    )


class UnbalancedSplit(SimpleNamespace):
    def __len__(self):
        return int(self.counts.sum())


def test_expert_episodes_have_distinct_rows_grouped_by_class():
    counts = np.array([4, 9, 5, 20])
    views = [np.zeros((counts.sum(), 4, 4, 3), np.uint8)]
    split = UnbalancedSplit(counts=counts, classes="abcd", size=4, channels=3, views=views)
    dataset, sampled_rows = DeviceDataset(split, CPU), set()
    torch.manual_seed(0)
    for _ in range(100):
        rows = dataset.sample_episode(EpisodeShape(3, 1, 3))
        labels = dataset.labels[rows].view(3, 4)
        assert len(rows.unique()) == 12 and len(labels.unique()) == 3
        assert (labels == labels[:, :1]).all()
        sampled_rows.update(rows.tolist())
    assert sampled_rows == set(range(counts.sum()))


def test_expert_augmentation_is_independent_for_each_image():
    torch.manual_seed(0)
    horizontal_gradient = torch.linspace(-0.5, 0.5, 16).expand(32, 3, 16, 16)
    crops = augment_photos(horizontal_gradient, crop_size=8)
    assert crops.shape == (32, 3, 8, 8)
    assert len(crops.flatten(1).unique(dim=0)) == 32
    is_flipped = crops[:, 0, 0, 0] > crops[:, 0, 0, -1]
    assert 0 < is_flipped.sum() < 32


def test_plain_dn4_has_the_same_scores_and_gradients():
    """A class has 2 * 36 descriptors, which is enough for `find_top_k` to search in groups."""
    torch.manual_seed(0)
    maps = torch.randn(10, 8, 6, 6, dtype=torch.float64, requires_grad=True)
    labels, results = torch.tensor([0, 1, 2] * 2), []
    for head_class in (DN4Head, PlainDN4Head):
        head = head_class(8, Config.from_values({"model.head": "dn4"}).model)
        state = head.adapt(head.as_support(maps[:6]), labels, 3)
        scores = head.similarity(state, head.as_query(maps[6:]))
        with torch.no_grad():
            evaluation_scores = head.similarity(state, head.as_query(maps[6:]))
        results.append((scores, evaluation_scores, torch.autograd.grad(scores[:, 0].sum(), maps)))
    torch.testing.assert_close(*results)
