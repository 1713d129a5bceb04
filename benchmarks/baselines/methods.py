"""A plain episode of any method: standard modules, a `DataLoader`, Adam, and no embedding cache.

ProtoNet and Relation Network are easyfsl's. LMPNet and the layerwise networks are `BaselineModel`,
and DN4 is `PlainDN4Head`. Any other method keeps this project's head, so its comparison measures
everything but the head.
"""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

from benchmarks.baselines.data import build_transform, iter_episodes
from benchmarks.baselines.model import BaselineModel, build_backbone, make_query_labels
from benchmarks.baselines.plain import MAX_STEPS, get_worker_count, update_parameters
from benchmarks.timing import Workload
from fsl_models import build_model
from fsl_models.backbones.base import Backbone
from fsl_models.heads.dn4 import DN4Head
from fsl_models.interface import AdaptedState
from pipeline.schemas.config import Config
from pipeline.schemas.options import EpisodeShape

EpisodeFunction = Callable[[Tensor], Tensor]
"""Maps an episode's images, grouped by class, to its loss in training or else to its scores."""


class _PlainBackbone(Backbone):
    def forward(self, images: Tensor, layer_count: int = 1) -> list[Tensor]:
        outputs = [images]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        return outputs[-layer_count:]


class PlainDN4Head(DN4Head):
    """DN4 with all cosines of one class at a time, as in its authors' code. Needs equal shots."""

    def similarity(self, state: AdaptedState, queries: Tensor) -> Tensor:
        top_cosines = [(queries @ bank.T).topk(self.neighbor_count).values for bank in state[0]]
        return torch.stack([cosines.mean((1, 2)) for cosines in top_cosines], 1)


def get_implementation_name(config: Config) -> str:
    """Return whose head the plain episode of `config` uses."""
    if config.model.head in ("protonet", "relation") and config.model.layers == 1:
        return "easyfsl"
    if config.model.head == "dn4":
        return "plain DN4"
    is_supported = config.model.head in ("protonet", "lmpnet") and not config.model.projection
    return "plain" if is_supported else "ours"


def _build_episode_function(
    config: Config, shape: EpisodeShape, device: torch.device
) -> tuple[nn.Module, EpisodeFunction]:
    (way, shot, query), implementation = shape, get_implementation_name(config)
    support_labels, query_labels = (make_query_labels(way, n, device) for n in (shot, query))
    blocks, widths = build_backbone(config.model.backbone, width=config.model.width)
    model: nn.Module
    if implementation == "plain":
        model = BaselineModel(config.model)
    elif implementation != "easyfsl":
        model = few_shot = build_model(
            config.model, 3, backbone=_PlainBackbone(list(blocks), widths)
        )
        for module in model.modules():
            if isinstance(module, DN4Head):
                module.__class__ = PlainDN4Head
    else:
        from easyfsl.methods import PrototypicalNetworks, RelationNetworks

        model = library_model = (
            RelationNetworks(blocks, feature_dimension=widths[-1])
            if config.model.head == "relation"
            else PrototypicalNetworks(blocks.append(nn.Flatten()))
        )

    def run_episode(images: Tensor) -> Tensor:
        by_class = images.unflatten(0, (way, -1))
        support, queries = by_class[:, :shot].flatten(0, 1), by_class[:, shot:].flatten(0, 1)
        scores: Tensor
        if implementation == "plain":
            scores = model(images, way, shot)
        elif implementation == "easyfsl":
            library_model.process_support_set(support, support_labels)
            scores = library_model(queries)
        elif model.training:
            return few_shot.loss(torch.cat([support, queries]), support_labels, query_labels, way)
        else:
            state = few_shot.adapt(few_shot.embed(support).as_support, support_labels, way)
            scores = few_shot.score(state, few_shot.embed(queries).as_query)
        return F.cross_entropy(scores, query_labels) if model.training else scores

    return model.to(device), run_episode


def create_training_workload(
    config: Config, image_directory: Path, device: torch.device
) -> Workload:
    """Return a workload whose step trains on one episode."""
    shape = config.train.episode_shape
    model, compute_loss = _build_episode_function(config, shape, device)
    optimizer = torch.optim.Adam(model.train().parameters())
    transform = build_transform(config.train.augment, config.train.size)
    dataset = ImageFolder(image_directory / "train", transform)
    episodes = iter_episodes(dataset, shape, MAX_STEPS, 0, get_worker_count(device))
    return Workload(lambda: update_parameters(optimizer, compute_loss(next(episodes).to(device))))


def create_test_workload(config: Config, image_directory: Path, device: torch.device) -> Workload:
    """Return a workload whose step embeds and classifies one test episode."""
    shape = config.eval.episode_shape
    model, compute_scores = _build_episode_function(config, shape, device)
    model.eval()
    dataset = ImageFolder(image_directory / "test", build_transform("none", config.data.size))
    episodes = iter_episodes(dataset, shape, MAX_STEPS, 0, get_worker_count(device))

    @torch.no_grad()
    def predict_labels() -> object:
        return compute_scores(next(episodes).to(device)).argmax(1).tolist()

    return Workload(predict_labels)
