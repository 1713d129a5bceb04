"""Explanations against reference implementations of their definitions, and the command."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from data_prep.images.preprocessing import make_preprocessing_record
from fsl_models import HEADS, build_model
from pipeline import Classifier, UserError, load_model
from pipeline.explanation.explainer import Explainer
from pipeline.explanation.grad_cam import ForwardTrace
from pipeline.explanation.prototypes import compute_attention_maps, compute_match_maps
from pipeline.schemas.config import Config
from pipeline.schemas.model_metadata import ModelMetadata
from pipeline.schemas.support_set import SupportSet
from pipeline.workflows.explain import explain_images
from tests.support import create_test_model, run_module

SUPPORT_LABELS = torch.tensor([0, 1, 2, 0, 1, 2, 1])
TARGET_LABEL = 1
IS_TARGET_CLASS = SUPPORT_LABELS == TARGET_LABEL
LAYER_WEIGHTS = [0.2, 0.3, 0.5]


class GuidedLeakyRelu(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.save_for_backward(values)
        return torch.where(values > 0, values, 0.2 * values)

    @staticmethod
    def backward(context, gradient):
        (values,) = context.saved_tensors
        return gradient.clamp_min(0) * torch.where(values > 0, 1.0, values.new_tensor(0.2))


def compute_reference_maps(model, images, activation=lambda values: F.leaky_relu(values, 0.2)):
    feature_maps = [images]
    for block in model.backbone.blocks:
        activated = activation(block.norm(block.conv(feature_maps[-1])))
        feature_maps.append(F.max_pool2d(activated, 2) if block.use_pooling else activated)
    return feature_maps[-len(model.heads) :]


def compute_reference_gates(head, feature_maps):
    logits = torch.einsum("pc,nchw->pnhw", head.gates.weight, feature_maps)
    return (logits + head.gates.bias[:, None, None, None]).sigmoid()


def compute_reference_score(head, support_maps, query_map):
    gates = compute_reference_gates(head, support_maps)
    prototypes = torch.einsum("pnhw,nchw->pc", gates, support_maps)
    cosines = F.cosine_similarity(prototypes[:, :, None], query_map.flatten(2))
    return head.log_scale.exp() * cosines.max(0).values.mean()


def compute_reference_cam(score, feature_maps):
    (gradient,) = torch.autograd.grad(score, feature_maps, retain_graph=True)
    channels = zip(gradient[0], feature_maps[0], strict=True)
    return F.relu(sum(g.mean() * channel for g, channel in channels)).detach()


@pytest.fixture(scope="module")
def episode():
    torch.manual_seed(0)
    model = create_test_model(layers=3, layer_weights=LAYER_WEIGHTS).double().eval()
    for name, values in model.backbone.state_dict().items():
        if "norm" in name and values.is_floating_point():
            values.add_(0.3 * torch.rand_like(values))
    support, query = (torch.rand(8, 3, 16, 16, dtype=torch.float64) * 2 - 1).split([7, 1])
    with torch.no_grad():
        state = model.adapt(model.embed(support).as_support, SUPPORT_LABELS, 3)
        support_maps = compute_reference_maps(model, support)
    return model, support, support_maps, query.requires_grad_(), ForwardTrace(model, state, query)


def test_grad_cam_of_each_layer_matches_reference(episode):
    model, _, support_maps, query, trace = episode
    assert trace.block_numbers == [2, 3, 4]
    for layer, query_map in enumerate(compute_reference_maps(model, query)):
        class_maps = support_maps[layer][IS_TARGET_CLASS]
        score = compute_reference_score(model.heads[layer], class_maps, query_map)
        expected = compute_reference_cam(score, query_map)
        assert expected.max() > 1e-4
        torch.testing.assert_close(trace.compute_grad_cam(TARGET_LABEL, layer), expected)


def test_guided_grad_cam_matches_reference(episode):
    model, _, support_maps, query, trace = episode
    query_map = compute_reference_maps(model, query, GuidedLeakyRelu.apply)[-1]
    score = compute_reference_score(model.heads[-1], support_maps[-1][IS_TARGET_CLASS], query_map)
    cam = F.interpolate(compute_reference_cam(score, query_map)[None, None], 16, mode="bilinear")
    expected = (torch.autograd.grad(score, query)[0] * cam)[0]
    initial_cam = trace.compute_grad_cam(TARGET_LABEL, 0)

    actual = trace.compute_guided_grad_cam(TARGET_LABEL)

    assert trace.supports_guided_backprop
    assert expected.abs().max() > 1e-6
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-12)
    assert torch.equal(trace.compute_grad_cam(TARGET_LABEL, 0), initial_cam)


@torch.no_grad()
def test_layer_contributions_and_prototype_maps_match_reference(episode):
    model, support, support_maps, query, trace = episode
    layers = list(zip(model.heads, support_maps, compute_reference_maps(model, query), strict=True))
    scores = torch.tensor(
        [
            [compute_reference_score(head, maps[SUPPORT_LABELS.eq(k)], query_map) for k in range(3)]
            for head, maps, query_map in layers
        ]
    )
    weighted = torch.tensor(LAYER_WEIGHTS) * scores.softmax(1)[:, TARGET_LABEL]
    fractions = [entry.fraction for entry in trace.compute_layer_contributions(TARGET_LABEL)]
    assert fractions == pytest.approx((weighted / weighted.sum()).tolist(), rel=1e-5)

    for gates, (head, maps, _) in zip(compute_attention_maps(model, support), layers, strict=True):
        torch.testing.assert_close(gates, compute_reference_gates(head, maps))

    match_maps = compute_match_maps(trace.lmpnet_head_calls[-1], TARGET_LABEL)
    assert (match_maps != 0).sum(0).eq(1).all()
    score = model.heads[-1].log_scale.exp() * match_maps.sum(0).mean()
    assert score.item() == pytest.approx(scores[-1, TARGET_LABEL].item(), rel=1e-5)


def create_classifier(size=16, **options):
    values = {f"model.{key}": value for key, value in ({"width": 6} | options).items()}
    config = Config.from_values(
        values | {"train.precision": "fp32", "data.size": size, "eval.way": 3}
    )
    identity = {"name": "noise", "fingerprint": ""}
    metadata = ModelMetadata(config, 3, make_preprocessing_record("RGB", size), identity, [])
    pixels = np.random.default_rng(0).integers(0, 256, (7, size, size, 3), np.uint8)
    support = SupportSet(["a/../b", "ü $x$ 鳥", "c"], SUPPORT_LABELS.numpy(), pixels)
    torch.manual_seed(0)
    return Classifier(build_model(config.model, 3, pretrained=False).eval(), metadata, support)


def get_omitted_sections(classifier):
    pixels = classifier.support.pixels[0]
    explanation = Explainer(classifier).explain_image(pixels, "image")
    assert explanation.class_name == classifier.predict(pixels)[0].label
    return [omission.partition(":")[0] for omission in explanation.omissions]


def test_grad_cam_with_mirror_is_equivariant_to_flips():
    classifier = create_classifier(mirror=True, prototypes=4)
    image = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))

    def compute_cams(query):
        trace = ForwardTrace(classifier.model, classifier.adaptation.state, query)
        return torch.stack([trace.compute_grad_cam(label) for label in range(3)])

    cams = compute_cams(image)
    assert cams.shape == (3, 4, 4)
    assert cams.any()
    torch.testing.assert_close(compute_cams(image.flip(3)).flip(2), cams)


@pytest.mark.parametrize("head", HEADS)
def test_every_head_has_grad_cam_and_reports_omitted_sections(head):
    classifier = create_classifier(head=head, prototypes=4)
    omissions = ["No layer contributions", "No prototype attention"]
    assert get_omitted_sections(classifier) == omissions[: 1 if head == "lmpnet" else 2]
    assert (Explainer(classifier).draw_prototypes("c") is not None) == (head == "lmpnet")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"backbone": "resnet12", "frozen": True}, []),
        ({"backbone": "timm/test_resnet", "frozen": True, "size": 64}, []),
        ({"backbone": "timm/test_vit", "frozen": True, "size": 64}, ["No Guided Grad-CAM"]),
        ({"backbone": "conv4_pooled"}, ["No Grad-CAM", "No prototype attention"]),
        (
            {"head": "protonet", "fusion": "embeddings", "grid": 2, "projection": 8},
            ["No layer contributions", "No prototype attention"],
        ),
    ],
)
def test_omitted_sections_depend_on_the_architecture(options, expected):
    assert get_omitted_sections(create_classifier(layers=2, **options)) == expected


@pytest.mark.integration
def test_command_matches_predict_and_does_not_overwrite(blobs_source, tmp_path):
    create_classifier(layers=2, prototypes=4).save(tmp_path / "model")
    support = blobs_source / "val"
    image = shutil.copy(support / "val_kind_2/0.png", tmp_path / "bird.png")
    original_content = image.read_bytes()
    arguments = ["model", "--support", support, image, "--out", "."]

    lines = run_module("pipeline.explain", *arguments, cwd=tmp_path).stdout.splitlines()

    classifier = load_model(tmp_path / "model", precision="fp32").with_support(support)
    ((_, label, probability, _),) = classifier.predict(image)
    assert lines == [
        f"bird-2.png: {image} is classified as {label} ({probability:.1%})",
        f"prototypes-{label}.png: the prototypes of {label}",
    ]
    assert image.read_bytes() == original_content
    for line in lines:
        assert np.asarray(Image.open(tmp_path / line.partition(":")[0])).std() > 10


@pytest.mark.integration
def test_label_option_selects_a_class_of_the_stored_support_set(blobs_source, tmp_path):
    create_classifier(prototypes=4).save(tmp_path / "model")
    output_directory = tmp_path / "figures"
    arguments = tmp_path / "model", [blobs_source / "val/val_kind_2/0.png"], output_directory
    with pytest.raises(UserError, match="no class 'd'"):
        explain_images(*arguments, label="d")
    explain_images(*arguments, label="a/../b")
    assert {path.name for path in output_directory.iterdir()} == {"0.png", "prototypes-a_.._b.png"}
