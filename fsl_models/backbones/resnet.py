"""Residual backbones: two variants of ResNet-12, and ResNet-8, ResNet-10 and ResNet-18."""

from itertools import pairwise

from torch import Tensor, nn

from fsl_models.backbones.base import Backbone
from fsl_models.backbones.conv_block import ConvBlock
from fsl_models.normalization import add_and_activate, normalize_and_activate

_PRE_ACTIVATION_SLOPE = 0.2
_POST_ACTIVATION_SLOPE = 0.1


class _PreActivationBlock(nn.Module):
    """Three layers of batch norm, leaky ReLU and convolution, plus a 1x1 shortcut convolution."""

    def __init__(self, in_channels: int, out_channels: int, *, use_pooling: bool) -> None:
        super().__init__()
        self.branch = nn.Sequential()
        for channels in (in_channels, out_channels, out_channels):
            self.branch.append(nn.BatchNorm2d(channels))
            # `forward` applies the ReLU with batch norm. Stored weights are named by these indices.
            self.branch.append(nn.Identity())
            self.branch.append(nn.Conv2d(channels, out_channels, 3, padding=1, bias=False))
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1)
        self.use_pooling = use_pooling

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, layers = inputs, list(self.branch)
        for norm, conv in zip(layers[::3], layers[2::3], strict=True):
            outputs = conv(normalize_and_activate(outputs, norm, _PRE_ACTIVATION_SLOPE))
        return add_and_activate(outputs, self.shortcut(inputs), use_pooling=self.use_pooling)


class _PostActivationBlock(nn.Module):
    """The sum of `branch` and `shortcut`, followed by optional max-pooling and a leaky ReLU."""

    def __init__(
        self, branch: nn.Module, shortcut: nn.Module, *, negative_slope: float, use_pooling: bool
    ) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut
        self.negative_slope, self.use_pooling = negative_slope, use_pooling

    def forward(self, inputs: Tensor) -> Tensor:
        terms = self.branch(inputs), self.shortcut(inputs)
        return add_and_activate(*terms, self.negative_slope, use_pooling=self.use_pooling)


class _ConvNorm(nn.Sequential):
    """A convolution and batch norm."""

    def forward(self, inputs: Tensor) -> Tensor:
        conv, norm = self
        return normalize_and_activate(conv(inputs), norm)


def _build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
    )
    return _ConvNorm(conv, nn.BatchNorm2d(out_channels))


def _build_conv_block(in_channels: int, out_channels: int, use_pooling: bool = False) -> ConvBlock:
    return ConvBlock(
        in_channels, out_channels, negative_slope=_POST_ACTIVATION_SLOPE, use_pooling=use_pooling
    )


def build_resnet12(*, channels: int, width: int) -> Backbone:
    """Build LMPNet's pre-activation ResNet-12, also known as ResNet-256F.

    It maps [n, c, 84, 84] to [n, 4 * width, 21, 21]. When `width` is 64, its blocks have 64, 96,
    128 and 256 channels.
    """
    widths = (width, width * 3 // 2, width * 2, width * 4)
    stem = nn.Conv2d(channels, width, 3, padding=1, bias=False)
    blocks = [
        nn.Sequential(stem, _PreActivationBlock(width, widths[0], use_pooling=True)),
        _PreActivationBlock(widths[0], widths[1], use_pooling=True),
        _PreActivationBlock(widths[1], widths[2], use_pooling=False),
        nn.Sequential(
            _PreActivationBlock(widths[2], widths[3], use_pooling=False),
            nn.LeakyReLU(_PRE_ACTIVATION_SLOPE),
        ),
    ]
    return Backbone(blocks, widths)


def _build_wide_block(in_channels: int, out_channels: int) -> _PostActivationBlock:
    branch = nn.Sequential(
        _build_conv_block(in_channels, out_channels),
        _build_conv_block(out_channels, out_channels),
        _build_conv_norm(out_channels, out_channels, 3),
    )
    shortcut = _build_conv_norm(in_channels, out_channels, 1)
    return _PostActivationBlock(
        branch, shortcut, negative_slope=_POST_ACTIVATION_SLOPE, use_pooling=True
    )


def build_resnet12_wide(*, channels: int, width: int) -> Backbone:
    """Build the ResNet-12 of most few-shot papers, without DropBlock.

    It maps [n, c, 84, 84] to [n, 10 * width, 5, 5]. When `width` is 64, its blocks have 64, 160,
    320 and 640 channels.
    """
    widths = (width, width * 5 // 2, width * 5, width * 10)
    return Backbone([_build_wide_block(*pair) for pair in pairwise((channels, *widths))], widths)


def _build_identity_block(channels: int) -> _PostActivationBlock:
    branch = nn.Sequential(
        _build_conv_block(channels, channels), _build_conv_norm(channels, channels, 3)
    )
    return _PostActivationBlock(
        branch, nn.Identity(), negative_slope=_POST_ACTIVATION_SLOPE, use_pooling=False
    )


def build_resnet8(*, channels: int, width: int) -> Backbone:
    """Build a ResNet for CPUs, which pools before its residual blocks to reduce their cost.

    It maps [n, c, 56, 56] to [n, 4 * width, 7, 7].
    """
    conv1, conv2, conv3 = (
        _build_conv_block(*pair, use_pooling=True)
        for pair in pairwise((channels, width, 2 * width, 4 * width))
    )
    blocks = [
        conv1,
        nn.Sequential(conv2, _build_identity_block(2 * width)),
        conv3,
        _build_identity_block(4 * width),
    ]
    return Backbone(blocks, (width, 2 * width, 4 * width, 4 * width))


def _build_basic_block(in_channels: int, out_channels: int) -> _PostActivationBlock:
    """Build torchvision's `BasicBlock`, with stride 2 if the number of channels changes."""
    stride = 1 if in_channels == out_channels else 2
    branch = nn.Sequential(
        _build_conv_norm(in_channels, out_channels, 3, stride),
        nn.ReLU(inplace=True),
        _build_conv_norm(out_channels, out_channels, 3),
    )
    shortcut = (
        nn.Identity() if stride == 1 else _build_conv_norm(in_channels, out_channels, 1, stride)
    )
    return _PostActivationBlock(branch, shortcut, negative_slope=0.0, use_pooling=False)


def _build_imagenet_resnet(channels: int, width: int, blocks_per_stage: int) -> Backbone:
    widths = (width, 2 * width, 4 * width, 8 * width)
    stages = [
        nn.Sequential(
            _build_basic_block(in_channels, out_channels),
            *(_build_basic_block(out_channels, out_channels) for _ in range(blocks_per_stage - 1)),
        )
        for in_channels, out_channels in pairwise((width, *widths))
    ]
    stem = nn.Sequential(
        _build_conv_norm(channels, width, 7, stride=2),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.ReLU(inplace=True),
    )
    stages[0].insert(0, stem)
    return Backbone(stages, widths)


def build_resnet10(*, channels: int, width: int) -> Backbone:
    """Build the ImageNet ResNet-10, which maps [n, c, 224, 224] to [n, 8 * width, 7, 7]."""
    return _build_imagenet_resnet(channels, width, blocks_per_stage=1)


def build_resnet18(*, channels: int, width: int) -> Backbone:
    """Build the ImageNet ResNet-18, which maps [n, c, 224, 224] to [n, 8 * width, 7, 7]."""
    return _build_imagenet_resnet(channels, width, blocks_per_stage=2)
