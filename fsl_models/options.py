"""The `model.*` configuration keys. To add one, add a field to `ModelOptions`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fsl_models.plugins import is_timm_name


def declare_key(default: Any, description: str, **properties: Any) -> Any:
    """Declare a dataclass field as a configuration key. Its annotation gives the key's type.

    Args:
        default: The value where a space, or a stored run or model, lacks the key. For a new key
            it must reproduce the behavior from before the key existed.
        description: Markdown for the table in docs/spaces.md, which `make docs` generates.
        properties: Further fields of `search_spaces.Key`, such as `minimum` and `choices`.
    """
    return field(default=default, metadata={"description": description, **properties})


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The structure and the initialization of a model."""

    backbone: str = declare_key(
        "conv4",
        "a [backbone](models.md#backbones), a [pretrained "
        "one](pretrained.md#backbones) or several joined by `+`, or your own `module:Class`",
        affects_structure=True,
        affects_pretraining=True,
    )
    width: int = declare_key(
        64,
        "output channels of the first block",
        minimum=2,
        maximum=2048,
        affects_pretraining=True,
        increases_cost=True,
    )
    input_size: int = declare_key(
        0,
        "the size that a pretrained backbone resizes images to; 0 for its own",
        maximum=1024,
        affects_structure=True,
        affects_pretraining=True,
    )
    # A stored configuration without this key keeps None, which selects `LegacyTimmBackbone`.
    pooling: str = declare_key(
        None,
        "a pretrained backbone's [output](pretrained.md#features): `native`, `native_and_mean`, "
        "`none` or `by_head`, which `auto` selects",
        choices=("by_head", "native", "native_and_mean", "none"),
        affects_pretraining=True,
    )
    frozen: bool = declare_key(
        False, "freeze the backbone during episodic training", affects_structure=True
    )
    tuned_weights: str = declare_key(
        "all",
        "what [fine-tuning](pretrained.md#fine-tuning) changes in a pretrained backbone that is "
        "not frozen: `all` weights, or only its `norms`",
        choices=("all", "norms"),
        affects_structure=True,
    )
    mirror: bool = declare_key(
        None,
        "at inference, average each feature map with that of the flipped image; true for a "
        "[planned training on photos](protocol.md#time). It doubles the embedding cost, and "
        "disables the feature cache of a frozen timm backbone",
        affects_structure=True,
    )
    head: str = declare_key(
        "lmpnet",
        "`lmpnet`, `kmeans`, a [baseline](models.md#baselines), or your own `module:Class`",
        affects_structure=True,
    )
    layers: int = declare_key(
        1,
        "how many of the backbone's last blocks are output layers",
        minimum=1,
        maximum=64,
        affects_structure=True,
        increases_cost=True,
    )
    layer_weights: str | Sequence[float] = declare_key(
        "learned",
        "`learned`, `equal`, or a positive number for each output layer, earliest first",
        value_type=list,
        choices=("learned", "equal"),
    )
    fusion: str = declare_key(
        "probabilities",
        "what the layer weights average: `probabilities`, or `embeddings` projected to one size",
        choices=("probabilities", "embeddings"),
        affects_structure=True,
    )
    grid: int = declare_key(
        0,
        "average-pool each output layer to this height and width; 0 for no pooling",
        maximum=64,
        affects_structure=True,
        increases_cost=True,
    )
    projection: int = declare_key(
        0,
        "project the last output layer to a vector of this size, and each earlier one to half the "
        "next (to the same size if embeddings are fused); 0 for no projection",
        maximum=16384,
        affects_structure=True,
        increases_cost=True,
    )
    standardise: bool = declare_key(
        False,
        "[batch norm](models.md#centering) on each head's input; ignored by `maml`, `meta_sgd`, "
        "`meta_lstm`",
    )
    image_centring: float = declare_key(
        0.0,
        "the fraction, up to 0.9, of an image's mean descriptor to subtract from its descriptors",
        maximum=0.9,
    )
    prototypes: int = declare_key(
        50,
        "prototypes per class (`lmpnet`, `kmeans`)",
        minimum=1,
        maximum=1000,
        increases_cost=True,
    )
    gates: str = declare_key(
        "sharp",
        "gate initialization: `sharp`, or `paper` for no bias and small weights (`lmpnet`)",
        choices=("sharp", "paper"),
    )
    diversity: float = declare_key(0.0, "weight of the penalty on similar prototypes (`lmpnet`)")
    distance: str = declare_key(
        "squared", "`squared` or `cosine` (`protonet`, `deepbdc`)", choices=("squared", "cosine")
    )
    reduce: str = declare_key(
        "mean", "`mean` or `sum`, over a query's descriptors or dimensions", choices=("mean", "sum")
    )
    scale: float = declare_key(
        30.0,
        "the initial logit scale, or the classifier's inner learning rate (`maml`, `meta_sgd`)",
        minimum=1e-6,
    )
    learn_scale: bool = declare_key(True, "whether `model.scale` is trained")
    neighbours: int = declare_key(
        3, "support descriptors matched to each query descriptor (`dn4`)", minimum=1, maximum=32
    )
    context: bool = declare_key(False, "full context embeddings (`matching`)")
    concentration: float = declare_key(
        1e-5, "larger values create more clusters (`imp`)", minimum=1e-30
    )
    shrinkage: float = declare_key(
        1.0,
        "larger values pull the covariance toward a multiple of the identity (`lda`)",
        minimum=1e-3,
    )
    l2_penalty: float = declare_key(
        0.03, "weight of the penalty on the coefficients (`linear`)", minimum=1e-3
    )
    inner_steps: int = declare_key(
        5,
        "iterations on each support set (`maml`, `meta_sgd`, `meta_lstm`, `mtl`, `baselinepp`, "
        "`shot_free`, `kmeans`), or attention steps (`matching` with context)",
        minimum=1,
        maximum=1000,
        increases_cost=True,
    )
    inner_lr: float = declare_key(
        0.1,
        "their learning rate (`maml`, `mtl`, `baselinepp`, `shot_free`), or its initial value "
        "(`meta_sgd`)",
        minimum=1e-12,
    )
    first_order: bool = declare_key(False, "omit second derivatives (`maml`, `meta_sgd`)")
    embedding_size: int = declare_key(
        0,
        "the channels that `deepbdc` reduces to, or the dimensions of a class in `shot_free` and "
        "`variational`; 0 for the head's input channels",
        maximum=4096,
        increases_cost=True,
    )
    kl_weight: float = declare_key(0.1, "weight of the KL divergence in the loss (`variational`)")
    hard_tasks: bool = declare_key(
        True, "also train on a task of each episode's hardest classes (`mtl`)"
    )
    task_way: int = 5
    """`eval.way`, for the heads whose structure or training depends on the task."""
    task_shot: int = 5
    """`eval.shot`, likewise."""
    plugin_values: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The values of plug-ins' own keys, by their full names: `head.NAME` and `backbone.NAME`."""

    @property
    def fuses_embeddings(self) -> bool:
        """Whether the output layers are averaged before a single head."""
        return self.fusion == "embeddings" and self.layers > 1

    @property
    def uses_timm_backbone(self) -> bool:
        """Whether the backbone comes with weights that were trained on external data."""
        return is_timm_name(self.backbone)

    @property
    def uses_legacy_timm_backbone(self) -> bool:
        """Whether this is a timm configuration that was stored before `pooling` existed."""
        return self.uses_timm_backbone and self.pooling is None
