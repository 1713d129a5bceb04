"""A timm backbone computes what timm itself computes."""

import numpy as np
import pytest
import torch
from PIL import Image

from fsl_models import ModelError, ModelOptions, build_model
from fsl_models.backbones.timm_network import read_network_spec
from fsl_models.errors import WeightsUnavailableError
from tests.timm_networks import save_network

pytestmark = pytest.mark.integration

NETWORKS = {
    "class-token": ("test_vit", {}),
    "register-tokens": ("test_vit", {"reg_tokens": 4, "no_embed_class": True}),
    "normalized-queries": ("test_vit", {"qk_norm": True, "pre_norm": True, "init_values": None}),
    "mean-token": ("test_vit", {"class_token": False, "global_pool": "avg"}),
    "attention-pooling": ("test_vit", {"class_token": False, "global_pool": "map"}),
    "convnext": ("test_convnext", {}),
    "mobilenet": ("mobilenetv3_small_050", {}),
    "fixed-size": ("maxvit_pico_rw_256", {"depths": (1, 1, 1, 1)}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)},
    ),
}
parametrize_networks = pytest.mark.parametrize("kind", NETWORKS)


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def create_backbone(directory, kind, **options):
    """Return the backbone of a new network, and that network as timm created it."""
    architecture, arguments = NETWORKS[kind]
    name, network = save_network(directory, architecture, **arguments)
    options = {"head": "protonet", "pooling": "by_head", "frozen": True} | options
    return build_model(ModelOptions(backbone=name, **options), 3).backbone, network


def create_photo(size):
    pixels = np.random.default_rng(0).integers(40, 216, (size, size, 3), np.uint8)
    return Image.fromarray(pixels), torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1


def apply_timm_transform(network, photo):
    import timm

    config = timm.data.resolve_model_data_config(network)
    config |= {"crop_pct": 1.0, "interpolation": "bicubic"}
    return timm.data.create_transform(**config)(photo)[None]


@parametrize_networks
@pytest.mark.parametrize("size", [28, None, 300])
def test_features_equal_timm_pooled_features_at_any_image_size(kind, size, tmp_path):
    backbone, network = create_backbone(tmp_path, kind)
    photo, images = create_photo(size or network.pretrained_cfg["input_size"][-1])
    expected = network(apply_timm_transform(network, photo))
    (actual,) = backbone(images)
    # Pillow rounds resized pixels to 8 bits.
    tolerance = 1e-4 if size is None else 0.03 * float(expected.std())
    torch.testing.assert_close(actual, expected[:, :, None, None], atol=tolerance, rtol=0)


@parametrize_networks
@pytest.mark.parametrize("pooling", ["native", "native_and_mean", "none"])
@pytest.mark.parametrize("bf16", [False, True])
def test_layers_have_declared_widths_and_last_layer_is_independent_of_count(
    kind, pooling, bf16, tmp_path
):
    backbone, _ = create_backbone(tmp_path, kind, pooling=pooling)
    backbone.bf16, images = bf16, torch.rand(1, 1, 50, 50)
    layers = backbone(images, 4)
    assert tuple(layer.shape[1] for layer in layers) == backbone.widths
    sizes = range(2, 9) if pooling == "none" else [1]
    assert all(layer.shape[2] in sizes and layer.isfinite().all() for layer in layers)
    torch.testing.assert_close(layers[-1], backbone(images)[0])


def test_native_and_mean_appends_mean_patch_token_without_registers(tmp_path):
    backbone, network = create_backbone(tmp_path, "register-tokens", pooling="native_and_mean")
    photo, images = create_photo(160)
    tokens = network.forward_features(apply_timm_transform(network, photo))
    expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)
    torch.testing.assert_close(backbone(images)[0].flatten(1), expected, atol=1e-4, rtol=0)


def test_last_block_computes_only_the_class_token(tmp_path):
    backbone, _ = create_backbone(tmp_path, "register-tokens")
    token_counts = []
    backbone.blocks[0].blocks[-1].mlp.register_forward_pre_hook(
        lambda _, inputs: token_counts.append(inputs[0].shape[1])
    )
    backbone(torch.rand(1, 3, 32, 32))
    assert token_counts == [1]


def test_convnext_feature_map_has_final_norm(tmp_path):
    backbone, network = create_backbone(tmp_path, "convnext", head="lmpnet")
    photo, images = create_photo(160)
    expected = network.head.norm(network.forward_features(apply_timm_transform(network, photo)))
    torch.testing.assert_close(backbone(images)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("head", "grid", "map_size"),
    [("protonet", 0, 1), ("protonet", 2, 5), ("lmpnet", 0, 5), ("lmpnet", 1, 1)],
)
def test_by_head_returns_maps_only_where_they_are_used(head, grid, map_size, tmp_path):
    backbone, _ = create_backbone(tmp_path, "class-token", head=head, grid=grid)
    assert backbone(torch.rand(1, 3, 32, 32))[0].shape[2:] == (map_size, map_size)


@pytest.mark.parametrize(
    ("kind", "expected_size"), [("class-token", 96), ("convnext", 100), ("fixed-size", 256)]
)
def test_input_size_is_rounded_to_patches_and_ignored_by_fixed_size_network(
    kind, expected_size, tmp_path
):
    backbone, _ = create_backbone(tmp_path, kind, input_size=100)
    sizes = []
    _, first_layer = next(backbone.blocks[0].named_children())
    first_layer.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[-1]))
    backbone(torch.rand(1, 3, 32, 32))
    assert sizes == [expected_size]


@pytest.mark.parametrize(
    ("name", "size"), [("vit_small_patch14_dinov2", 224), ("vit_base_patch16_siglip_384", 384)]
)
def test_own_input_size(name, size):
    assert read_network_spec(f"timm/{name}").input_size == size


def test_unknown_name_is_rejected():
    with pytest.raises(ModelError, match="timm has no model 'resnet19'"):
        read_network_spec("timm/resnet19")


def test_missing_directory_is_reported_as_unavailable(tmp_path):
    with pytest.raises(WeightsUnavailableError, match=r"needs timm's config\.json"):
        read_network_spec(f"local-dir:{tmp_path}")
