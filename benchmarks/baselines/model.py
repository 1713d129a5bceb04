"""LMPNet and ProtoNet in standard PyTorch modules, without this project's optimizations."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_models import ModelOptions

# By backbone name: the block count, the number of blocks that pool, and the ReLU's negative slope.
_CONVNET_LAYOUTS = {"conv4": (4, 2, 0.2), "conv4_pooled": (4, 4, 0.0), "conv3": (3, 3, 0.0)}


class ResidualBlock(nn.Module):
    """A pre-activation block of three convolutions, with a 1x1 shortcut."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1)
        self.branch = nn.Sequential()
        for channels in (in_channels, out_channels, out_channels):
            conv = nn.Conv2d(channels, out_channels, 3, padding=1, bias=False)
            self.branch += nn.Sequential(nn.BatchNorm2d(channels), nn.LeakyReLU(0.2, True), conv)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.branch(inputs) + self.shortcut(inputs)
        return outputs


def build_backbone(
    name: str, channels: int = 3, width: int = 64
) -> tuple[nn.Sequential, list[int]]:
    """Return the blocks of the backbone `name`, and the number of output channels of each.

    `width` applies only to a ConvNet.
    """
    if name == "resnet12":
        stem = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        return nn.Sequential(
            nn.Sequential(stem, ResidualBlock(64, 64), nn.MaxPool2d(2)),
            nn.Sequential(ResidualBlock(64, 96), nn.MaxPool2d(2)),
            ResidualBlock(96, 128),
            nn.Sequential(ResidualBlock(128, 256), nn.LeakyReLU(0.2)),
        ), [64, 96, 128, 256]
    block_count, pooled_block_count, negative_slope = _CONVNET_LAYOUTS[name]
    blocks = [
        nn.Sequential(
            nn.Conv2d(width if index else channels, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.LeakyReLU(negative_slope, True) if negative_slope else nn.ReLU(True),
            nn.MaxPool2d(2) if index < pooled_block_count else nn.Identity(),
        )
        for index in range(block_count)
    ]
    return nn.Sequential(*blocks), [width] * block_count


def build_classifier(backbone_name: str, class_count: int, channels: int = 3) -> nn.Sequential:
    """Return the pre-training network: the backbone (at index 0), pooling and a linear layer."""
    backbone, widths = build_backbone(backbone_name, channels)
    return nn.Sequential(
        backbone, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], class_count)
    )


def make_query_labels(way: int, query: int, device: torch.device) -> Tensor:
    """Return the labels [way * query] of the rows that `BaselineModel` outputs."""
    return torch.arange(way, device=device).repeat_interleave(query)


class BaselineModel(nn.Module):
    """A few-shot classifier whose input is one episode's images, grouped by class."""

    def __init__(self, options: ModelOptions, channels: int = 3) -> None:
        super().__init__()
        self.options = options
        self.backbone, widths = build_backbone(options.backbone, channels)
        output_widths = widths[-options.layers :]
        gates = [nn.Linear(width, options.prototypes) for width in output_widths]
        for gate in gates:
            nn.init.normal_(gate.weight, std=4 / gate.in_features**0.5)
            nn.init.constant_(gate.bias, -3)
        self.gates = nn.ModuleList(gates)
        norm_class = nn.BatchNorm2d if options.standardise else nn.Identity
        self.norms = nn.ModuleList(norm_class(width) for width in output_widths)
        self.log_scales = nn.Parameter(torch.full([options.layers], float(options.scale)).log())
        is_learned = options.layer_weights == "learned"
        weights = torch.ones(options.layers) if is_learned else torch.tensor(options.layer_weights)
        self.log_layer_weights = nn.Parameter(weights.log(), requires_grad=is_learned)

    def forward(self, images: Tensor, way: int, shot: int) -> Tensor:
        """Map images [way * (shot + query), c, h, w] to log-probabilities [way * query, way]."""
        return self.classify(self.embed(images), way, shot)

    def embed(self, images: Tensor) -> list[Tensor]:
        """Map images [n, c, h, w] to local descriptors [n, positions, width] per output layer."""
        activations = [images]
        for block in self.backbone:
            activations.append(block(activations[-1]))
        descriptors = []
        for feature_map, norm in zip(activations[-len(self.norms) :], self.norms, strict=True):
            if grid := self.options.grid:
                feature_map = F.adaptive_avg_pool2d(feature_map, min(grid, feature_map.shape[2]))
            feature_map = norm(feature_map)
            if fraction := self.options.image_centring:
                feature_map = feature_map - fraction * feature_map.mean((2, 3), keepdim=True)
            descriptors.append(feature_map.flatten(2).mT)
        return descriptors

    def classify(self, descriptors: list[Tensor], way: int, shot: int) -> Tensor:
        """Map the result of `embed` for one episode to log-probabilities [way * query, way]."""
        logits = []
        for layer_descriptors, gate in zip(descriptors, self.gates, strict=True):
            by_class = layer_descriptors.unflatten(0, (way, -1))
            support, queries = by_class[:, :shot], by_class[:, shot:].flatten(0, 1)
            if self.options.head == "protonet":
                distances = torch.cdist(queries.flatten(1), support.mean(1).flatten(1))
                logits.append(-distances.square() / queries[0].numel())
                continue
            support = support.flatten(1, 2)
            prototypes = F.normalize(gate(support).sigmoid().mT @ support, dim=2)
            cosines = F.normalize(queries, dim=2) @ prototypes.flatten(0, 1).T
            logits.append(cosines.unflatten(2, (way, -1)).max(3).values.float().mean(1))
        by_layer = (torch.stack(logits) * self.log_scales.exp()[:, None, None]).log_softmax(2)
        return (by_layer + self.log_layer_weights.log_softmax(0)[:, None, None]).logsumexp(0)

    def export_state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors under the keys of `fsl_models`. Supports LMPNet on a ConvNet."""
        state_dict = {"fusion.log_weights": self.log_layer_weights.detach()}
        for index, block in enumerate(self.backbone):
            for name, layer in zip(("conv", "norm"), block.children(), strict=False):
                state_dict |= layer.state_dict(prefix=f"backbone.blocks.{index}.{name}.")
        for index, gate in enumerate(self.gates):
            state_dict |= gate.state_dict(prefix=f"heads.{index}.gates.")
            state_dict |= self.norms[index].state_dict(prefix=f"necks.{index}.norm.")
            state_dict[f"heads.{index}.log_scale"] = self.log_scales[index].detach()
        return state_dict
