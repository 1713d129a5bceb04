"""The model configurations and the episode that the contract tests use."""

import pytest
import torch

from fsl_models import BACKBONES, HEADS
from tests.support import create_test_model

HEAD_CASES = {
    **{
        name: {"head": name, "layers": 1 if entry.adapts_backbone else 2}
        for name, entry in HEADS.items()
    },
    "context": {"head": "matching", "context": True, "grid": 2, "projection": 8},
    "many-clusters": {"head": "imp", "concentration": 1e9},
    "first-order": {"head": "meta_sgd", "first_order": True},
    "reduced": {"head": "deepbdc", "embedding_size": 4},
    "diversity": {"diversity": 1.0},
    "centered": {"layers": 2, "standardise": True, "image_centring": 0.5},
    "projected": {"head": "protonet", "standardise": True, "grid": 2, "projection": 8},
    "fused": {"head": "protonet", "layers": 3, "fusion": "embeddings", "grid": 2, "projection": 8},
}
BACKBONE_CASES = {
    f"{name}-{head}": {"backbone": name, "head": head, "width": 4}
    for name in BACKBONES
    for head in ("lmpnet", "maml")
}
CASES = HEAD_CASES | BACKBONE_CASES

parametrize_heads = pytest.mark.parametrize("case", HEAD_CASES)
parametrize_heads_and_backbones = pytest.mark.parametrize("case", CASES)
parametrize_precisions = pytest.mark.parametrize("precision", ["fp32", "bf16"])


def get_case_entry(case):
    return HEADS[CASES[case].get("head", "lmpnet")]


def create_images(count, size=18):
    return torch.rand(count, 3, size, size, generator=torch.Generator().manual_seed(0)) * 2 - 1


# Unsorted, and with unequal shots.
LABELS = torch.tensor([0, 2, 1, 1, 2, 1])
WAY = 3
MAX_SHOT = 3
QUERY_LABELS = LABELS[:5]
IMAGES = create_images(11)
SUPPORT, QUERIES = IMAGES[:6], IMAGES[6:]


def create_case_model(case, **options):
    """Create a model whose batch norm layers hold the statistics of `IMAGES`.

    With their initial statistics, activations vanish in eval mode. Predictions would be almost
    uniform, and so would be equal within any tolerance.
    """
    model = create_test_model(**{"inner_steps": 2} | CASES[case] | options)
    if not get_case_entry(case).adapts_backbone:
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        with torch.no_grad():
            model.loss(IMAGES, LABELS, QUERY_LABELS, WAY)
    return model
