"""Compares each backbone with a float64 reference implementation, or with torchvision's."""

import copy

import pytest
import torch

from fsl_models import BACKBONES
from tests.fsl_models.reference_ops import (
    assert_values_and_gradients_close,
    batch_norm,
    conv2d,
    leaky_relu,
    max_pool,
    perturb_parameters,
)
from tests.support import create_test_model


def run_conv_block(block, inputs, negative_slope):
    return leaky_relu(batch_norm(conv2d(inputs, block.conv.weight), block.norm), negative_slope)


def run_conv_norm(layers, inputs):
    conv, norm = layers
    return batch_norm(conv2d(inputs, conv.weight), norm)


def run_convnet(backbone, activations, *, negative_slope, pooled_block_count):
    for index, block in enumerate(backbone.blocks):
        activations = run_conv_block(block, activations, negative_slope)
        activations = max_pool(activations) if index < pooled_block_count else activations
        yield activations


def run_resnet12(backbone, images):
    (stem, block1), block2, block3, (block4, _) = backbone.blocks
    activations = conv2d(images, stem.weight)
    for index, block in enumerate([block1, block2, block3, block4]):
        branch = activations
        for norm, conv in zip(block.branch[0::3], block.branch[2::3], strict=True):
            branch = conv2d(leaky_relu(batch_norm(branch, norm), 0.2), conv.weight)
        activations = branch + conv2d(activations, block.shortcut.weight, block.shortcut.bias)
        activations = max_pool(activations) if index < 2 else activations
        yield leaky_relu(activations, 0.2) if index == 3 else activations


def run_residual_branch(block, inputs):
    *conv_blocks, conv_norm = block.branch
    for conv_block in conv_blocks:
        inputs = run_conv_block(conv_block, inputs, 0.1)
    return run_conv_norm(conv_norm, inputs)


def run_resnet12_wide(backbone, activations):
    for block in backbone.blocks:
        shortcut = run_conv_norm(block.shortcut, activations)
        activations = max_pool(leaky_relu(run_residual_branch(block, activations) + shortcut, 0.1))
        yield activations


def run_resnet8(backbone, images):
    def run_identity_block(block, inputs):
        return leaky_relu(run_residual_branch(block, inputs) + inputs, 0.1)

    conv1, (conv2, residual2), conv3, residual3 = backbone.blocks
    output1 = max_pool(run_conv_block(conv1, images, 0.1))
    output2 = run_identity_block(residual2, max_pool(run_conv_block(conv2, output1, 0.1)))
    output3 = max_pool(run_conv_block(conv3, output2, 0.1))
    return output1, output2, output3, run_identity_block(residual3, output3)


REFERENCE_BACKBONES = {
    "conv4": lambda *args: run_convnet(*args, negative_slope=0.2, pooled_block_count=2),
    "conv4_pooled": lambda *args: run_convnet(*args, negative_slope=0, pooled_block_count=4),
    "conv3": lambda *args: run_convnet(*args, negative_slope=0, pooled_block_count=3),
    "conv3_wide": lambda *args: run_convnet(*args, negative_slope=0, pooled_block_count=3),
    "resnet8": run_resnet8,
    "resnet12": run_resnet12,
    "resnet12_wide": run_resnet12_wide,
}


@pytest.mark.parametrize("name", REFERENCE_BACKBONES)
@pytest.mark.parametrize(("channels", "image_size"), [(3, 16), (1, 19)])
@pytest.mark.parametrize("training", [True, False])
def test_backbone_matches_reference(name, channels, image_size, training, monkeypatch):
    monkeypatch.setattr("fsl_models.backbones.conv_block._CPU_CHUNK_ELEMENTS", 4000)
    model = create_test_model(channels, backbone=name, width=4 if "wide" in name else 6)
    backbone = perturb_parameters(model).backbone.train(training)
    images = torch.randn(5, channels, image_size, image_size, dtype=torch.float64) + 0.5
    actual = backbone(images, len(backbone.widths))
    expected = list(REFERENCE_BACKBONES[name](backbone, images))
    with torch.no_grad():
        torch.testing.assert_close(backbone(images, len(expected)), expected)
    flat_actual, flat_expected = (
        torch.cat([output.flatten() for output in outputs]) for outputs in (actual, expected)
    )
    assert_values_and_gradients_close(flat_actual, flat_expected, backbone)


@pytest.mark.integration
@pytest.mark.parametrize(("name", "blocks_per_stage"), [("resnet10", 1), ("resnet18", 2)])
def test_imagenet_resnet_matches_torchvision(name, blocks_per_stage):
    from torchvision.models.resnet import BasicBlock, ResNet

    backbone = create_test_model(backbone=name, width=64).backbone
    reference = ResNet(BasicBlock, [blocks_per_stage] * 4)
    reference.fc = torch.nn.Identity()
    keys, values = backbone.state_dict().keys(), reference.state_dict().values()
    backbone.load_state_dict(dict(zip(keys, values, strict=True)))
    images = torch.randn(2, 3, 64, 64)
    actual = backbone(images)[0].mean((2, 3))
    torch.testing.assert_close(actual, reference(images), atol=1e-3, rtol=0)


def test_folded_conv_block_updates_running_statistics_like_batch_norm():
    block = perturb_parameters(create_test_model()).backbone.blocks[0]
    reference = copy.deepcopy(block)
    images = torch.randn(3, 3, 8, 8, dtype=torch.float64) + 1
    block(images)
    reference.norm(reference.conv(images))
    torch.testing.assert_close(block.norm.running_mean, reference.norm.running_mean)
    torch.testing.assert_close(block.norm.running_var, reference.norm.running_var)


@pytest.mark.parametrize(
    ("name", "expected_shape"),
    [
        ("conv4", (64, 21, 21)),
        ("resnet12", (256, 21, 21)),
        ("conv3", (64, 10, 10)),
        ("conv4_pooled", (64, 5, 5)),
        ("resnet12_wide", (640, 5, 5)),
    ],
)
def test_feature_map_shape_matches_paper(name, expected_shape):
    backbone = create_test_model(backbone=name, width=64).backbone.eval()
    assert backbone(torch.zeros(1, 3, 84, 84))[0].shape[1:] == expected_shape


@pytest.mark.parametrize("name", BACKBONES)
def test_registry_entry_matches_backbone(name):
    entry, backbone = BACKBONES[name], create_test_model(backbone=name).backbone
    images = torch.randn(2, 3, entry.min_image_size, entry.min_image_size)
    layer_outputs = backbone(images, entry.block_count)
    assert len(backbone.widths) == entry.block_count
    assert tuple(output.shape[1] for output in layer_outputs) == backbone.widths


@pytest.mark.parametrize("name", BACKBONES)
def test_maml_backbone_loads_weights_of_metric_backbone(name):
    metric_backbone = perturb_parameters(create_test_model(backbone=name).backbone, 0.2)
    maml_backbone = create_test_model(backbone=name, head="maml").backbone.double()
    maml_backbone.load_state_dict(metric_backbone.state_dict())
    images = torch.randn(2, 3, 18, 18, dtype=torch.float64)
    torch.testing.assert_close(maml_backbone.eval()(images), metric_backbone.eval()(images))
