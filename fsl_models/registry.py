"""The registry of backbones and heads. Their modules, and torch, are imported on first use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fsl_models.errors import ModelError
from fsl_models.options import ModelOptions
from fsl_models.plugins import (
    TIMM_PREFIX,
    Hyperparameter,
    get_declared_hyperparameters,
    get_plugin_module,
    is_timm_name,
    load_plugin,
    split_backbone_name,
)

if TYPE_CHECKING:
    from fsl_models.backbones.base import Backbone
    from fsl_models.interface import FewShotModel


@dataclass(frozen=True)
class BackboneEntry:
    """The properties of a backbone that are known without building it."""

    builder: str
    """The function or class that creates the backbone, as `module:name`."""
    block_count: int | None
    """The number of blocks, or None for a plug-in."""
    min_image_size: int
    """The minimum image height and width, in pixels."""
    hyperparameters: Mapping[str, Hyperparameter] = field(default_factory=dict)
    """A plug-in's own keys."""


@dataclass(frozen=True)
class HeadEntry:
    """The properties of a head that are known without building it."""

    builder: str
    """The class, as `module:Class`."""
    adapts_backbone: bool = False
    """Whether `builder` is a `FewShotModel` that fine-tunes the backbone, instead of a `Head`."""
    supports_cuda_graph: bool = True
    """See `FewShotModel`. False for a plug-in, which may read tensor values on the host."""
    supports_vmap: bool = True
    """See `FewShotModel`, whose attribute also accounts for the head's options."""
    uses_local_descriptors: bool = False
    """Whether it needs feature maps, instead of one pooled vector per image."""
    has_trainable_parameters: bool = True
    model_class: str = "fsl_models.metric:MetricModel"
    """The `MetricModel` that contains the heads, unless `adapts_backbone`."""
    modulates_backbone: bool = False
    """Whether episodes train the features even of a frozen backbone, so that none are cached."""
    has_fixed_way: bool = False
    """Whether it works only at the `eval.way` that it was built for. See `FewShotModel`."""
    depends_on_support_order: bool = False
    refinements: tuple[str, ...] = ()
    """The methods of `refinement.refine_state` that apply to it. The first is the default."""
    hyperparameters: Mapping[str, Hyperparameter] = field(default_factory=dict)
    """A plug-in's own keys."""


BACKBONES = {
    "conv4": BackboneEntry("fsl_models.backbones.convnet:build_conv4", 4, 4),
    "conv4_pooled": BackboneEntry("fsl_models.backbones.convnet:build_conv4_pooled", 4, 16),
    "conv3": BackboneEntry("fsl_models.backbones.convnet:build_conv3", 3, 8),
    "conv3_wide": BackboneEntry("fsl_models.backbones.convnet:build_conv3_wide", 3, 8),
    "resnet12": BackboneEntry("fsl_models.backbones.resnet:build_resnet12", 4, 4),
    "resnet12_wide": BackboneEntry("fsl_models.backbones.resnet:build_resnet12_wide", 4, 16),
    "resnet8": BackboneEntry("fsl_models.backbones.resnet:build_resnet8", 4, 8),
    # Below 17 px a strided convolution gets a 1x1 input, for which oneDNN's bf16 gradient is wrong.
    "resnet10": BackboneEntry("fsl_models.backbones.resnet:build_resnet10", 4, 17),
    "resnet18": BackboneEntry("fsl_models.backbones.resnet:build_resnet18", 4, 17),
}
_TIMM_ENTRY = BackboneEntry("fsl_models.backbones.timm_model:TimmBackbone", 4, 1)

HEADS = {
    "lmpnet": HeadEntry(
        "fsl_models.heads.lmpnet:LMPNetHead",
        uses_local_descriptors=True,
        refinements=("means", "descriptors"),
    ),
    "protonet": HeadEntry("fsl_models.heads.protonet:ProtoNetHead", refinements=("means",)),
    "kmeans": HeadEntry(
        "fsl_models.heads.kmeans:KMeansHead",
        uses_local_descriptors=True,
        refinements=("descriptors",),
    ),
    "matching": HeadEntry("fsl_models.heads.matching:MatchingNetHead"),
    "relation": HeadEntry("fsl_models.heads.relation:RelationNetHead", uses_local_descriptors=True),
    "covamnet": HeadEntry("fsl_models.heads.covamnet:CovaMNetHead", uses_local_descriptors=True),
    "dn4": HeadEntry("fsl_models.heads.dn4:DN4Head", uses_local_descriptors=True),
    "gnn": HeadEntry("fsl_models.heads.gnn:GNNHead"),
    "imp": HeadEntry("fsl_models.heads.imp:IMPHead"),
    "baselinepp": HeadEntry("fsl_models.heads.baselinepp:BaselinePlusPlusHead"),
    "frn": HeadEntry("fsl_models.heads.frn:FRNHead", uses_local_descriptors=True),
    "linear": HeadEntry(
        "fsl_models.heads.linear:LogisticRegressionHead", has_trainable_parameters=False
    ),
    "lda": HeadEntry("fsl_models.heads.linear:LDAHead", has_trainable_parameters=False),
    "maml": HeadEntry("fsl_models.maml:MAML", adapts_backbone=True, supports_vmap=False),
    "meta_sgd": HeadEntry("fsl_models.maml:MetaSGD", adapts_backbone=True, supports_vmap=False),
    "meta_lstm": HeadEntry(
        "fsl_models.meta_lstm:MetaLearnerLSTM",
        adapts_backbone=True,
        supports_vmap=False,
        has_fixed_way=True,
    ),
    "snail": HeadEntry(
        "fsl_models.heads.snail:SNAILHead", has_fixed_way=True, depends_on_support_order=True
    ),
    "mtl": HeadEntry(
        "fsl_models.mtl:MTLHead", model_class="fsl_models.mtl:MTLModel", modulates_backbone=True
    ),
    "shot_free": HeadEntry(
        "fsl_models.shot_free:ShotFreeHead", model_class="fsl_models.shot_free:ShotFreeModel"
    ),
    "variational": HeadEntry(
        "fsl_models.variational:VariationalHead",
        model_class="fsl_models.variational:VariationalModel",
    ),
    "deepbdc": HeadEntry(
        "fsl_models.heads.deepbdc:DeepBDCHead", uses_local_descriptors=True, refinements=("means",)
    ),
    "mcl": HeadEntry(
        "fsl_models.heads.mcl:MCLHead", uses_local_descriptors=True, refinements=("means",)
    ),
}


def get_backbone_entry(name: str) -> BackboneEntry:
    """Look up a backbone by its registered name, `timm/NAME` or `module:Class`.

    Only a plug-in name imports torch.

    Raises:
        ModelError: The name is unknown, or the plug-in cannot be loaded.
    """
    if is_timm_name(name):
        return _TIMM_ENTRY
    if get_plugin_module(name) is not None:
        plugin_class = load_plugin(name, "fsl_models.backbones.base:Backbone")
        return BackboneEntry(name, None, 1, get_declared_hyperparameters(plugin_class))
    if name not in BACKBONES:
        choices = ", ".join([*BACKBONES, f"{TIMM_PREFIX}NAME", "module:Class"])
        raise ModelError(f"unknown model.backbone {name!r}. Choose from: {choices}.")
    return BACKBONES[name]


def get_head_entry(name: str) -> HeadEntry:
    """Look up a head by its registered name or `module:Class`.

    Only a plug-in name imports torch.

    Raises:
        ModelError: The name is unknown, or the plug-in cannot be loaded.
    """
    if get_plugin_module(name) is not None:
        plugin_class = load_plugin(name, "fsl_models.heads.base:Head")
        return HeadEntry(
            name,
            supports_cuda_graph=False,
            supports_vmap=False,
            uses_local_descriptors=True,
            hyperparameters=get_declared_hyperparameters(plugin_class),
        )
    if name not in HEADS:
        raise ModelError(f"unknown model.head {name!r}. Choose from: {', '.join(HEADS)}.")
    return HEADS[name]


def choose_refinement(head_name: str, requested: str | None) -> str:
    """Return the method by which a head uses unlabelled images: `requested`, or its default.

    Raises:
        ModelError: The head does not support that method, or any.
    """
    if not (methods := get_head_entry(head_name).refinements):
        names = ", ".join(name for name, entry in HEADS.items() if entry.refinements)
        raise ModelError(
            f"{head_name} cannot use unlabelled images. "
            f"Use a model with one of these heads: {names}."
        )
    if requested not in (None, *methods):
        raise ModelError(
            f"{head_name} supports --refinement {' or '.join(methods)}, not {requested}."
        )
    return requested or methods[0]


def build_model(
    options: ModelOptions,
    channels: int,
    *,
    pretrained: bool = True,
    backbone: Backbone | None = None,
) -> FewShotModel:
    """Create a model, initialized from torch's global random number generator.

    Args:
        options: The model configuration.
        channels: The number of image channels.
        pretrained: Whether to download and load a timm backbone's weights. Pass False if a
            state_dict will be loaded afterwards.
        backbone: An existing backbone for `options`, to use instead of a new one.

    Raises:
        ModelError: The backbone or head cannot be built with `options`.
    """
    entry = get_head_entry(options.head)
    backbone = backbone or _build_backbone(options, channels, pretrained)
    check_layer_count(options, len(backbone.widths))
    if options.tuned_weights == "norms":
        backbone.freeze_all_but_norms()
    if entry.adapts_backbone:
        build = resolve_name(entry.builder)
    else:
        arguments = _get_plugin_arguments("head", entry.hyperparameters, options)
        build_head = partial(resolve_name(entry.builder), **arguments)
        build = partial(resolve_name(entry.model_class), build_head=build_head)
    model: FewShotModel = build(backbone, options=options)
    model.fixed_way = options.task_way if entry.has_fixed_way else None
    model.supports_cuda_graph = entry.supports_cuda_graph
    model.supports_vmap &= entry.supports_vmap
    return model


def check_layer_count(options: ModelOptions, block_count: int | None) -> None:
    """Raise ModelError if `options.layers` exceeds `block_count`. None skips the check."""
    if block_count is not None and options.layers > block_count:
        raise ModelError(
            f"model.layers is {options.layers}, but {options.backbone} has {block_count} blocks. "
            f"Use at most {block_count}."
        )


def resolve_pooling(options: ModelOptions) -> str:
    """Return `options.pooling`, with `by_head` replaced by what the head and the grid need."""
    if options.pooling != "by_head":
        return options.pooling
    if options.grid:
        return "native" if options.grid == 1 else "none"
    return "none" if get_head_entry(options.head).uses_local_descriptors else "native"


def _get_plugin_arguments(
    group: str, declared: Mapping[str, Hyperparameter], options: ModelOptions
) -> dict[str, Any]:
    return {
        name: options.plugin_values.get(f"{group}.{name}", declaration.default)
        for name, declaration in declared.items()
    }


def _build_backbone(options: ModelOptions, channels: int, pretrained: bool) -> Backbone:
    if not options.uses_timm_backbone:
        entry = get_backbone_entry(options.backbone)
        arguments = _get_plugin_arguments("backbone", entry.hyperparameters, options)
        builder = resolve_name(entry.builder)
        backbone: Backbone = builder(channels=channels, width=options.width, **arguments)
        return backbone
    from fsl_models.backbones import timm_concatenation, timm_legacy, timm_model, timm_network

    if options.uses_legacy_timm_backbone:
        return timm_legacy.build_legacy_timm_backbone(options.backbone, pretrained=pretrained)
    members, pooling = [], resolve_pooling(options)
    for name in split_backbone_name(options.backbone):
        spec = timm_network.read_network_spec(name)
        network = (
            timm_network.load_pretrained_network(name, spec)
            if pretrained
            else timm_network.create_network(spec)
        )
        members.append(timm_model.TimmBackbone(spec, network, pooling, options.input_size))
    return timm_concatenation.join_backbones(members)
