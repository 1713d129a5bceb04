"""The typed configuration of one trial, and its conversion from and to flat `KEY: value` form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from operator import attrgetter
from typing import Any, Self

from fsl_models import (
    BACKBONES,
    HEADS,
    ModelError,
    ModelOptions,
    get_backbone_entry,
    get_head_entry,
    get_plugin_module,
    validate_model_options,
)
from fsl_models.options import declare_key
from pipeline.core.errors import UserError
from pipeline.schemas.options import DataOptions, EvalOptions, PretrainOptions, TrainOptions
from pipeline.schemas.validation_record import MAX_RESOURCE
from search_spaces import ConfigValues, Key, Schema, Space, SpaceError

CROP_SIZE_KEYS = ("train.size", "pretrain.first_size", "pretrain.size")
BACKBONE_PLUGIN_PREFIX = "backbone."
_PLUGIN_PREFIXES = ("head.", BACKBONE_PLUGIN_PREFIX)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that determines a trained model, except the data. `train.lr` is `.train.lr`."""

    seed: int = declare_key(
        0, "seed of the initial weights, episodes, augmentation and sampler", searchable=False
    )
    data: DataOptions = field(default_factory=DataOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    pretrain: PretrainOptions = field(default_factory=PretrainOptions)
    train: TrainOptions = field(default_factory=TrainOptions)
    eval: EvalOptions = field(default_factory=EvalOptions)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Build from flat values. Missing keys take their defaults.

        Raises:
            UserError: If a key is unknown, as in a file that a later release wrote.
        """
        plugin_values = {k: v for k, v in values.items() if k.startswith(_PLUGIN_PREFIXES)}
        values = {key: value for key, value in values.items() if key not in plugin_values}
        if unknown_keys := values.keys() - KEYS.keys():
            raise UserError(
                f"the configuration has the unknown key {min(unknown_keys)}. If a later release "
                "wrote it, upgrade."
            )
        arguments: dict[str, Any] = {}
        groups: dict[str, dict[str, Any]] = {"model": {"plugin_values": plugin_values}}
        for key, value in values.items():
            group, _, name = key.rpartition(".")
            (groups.setdefault(group, {}) if group else arguments)[name] = value
        for name in ("way", "shot"):
            if value := values.get(f"eval.{name}"):
                groups["model"][f"task_{name}"] = value
        for group, group_values in groups.items():
            arguments[group] = cls.__annotations__[group](**group_values)
        return cls(**arguments)

    def to_values(self) -> ConfigValues:
        """Return the flat form, which spaces, stored files and MLflow use."""
        return {name: attrgetter(name)(self) for name in KEYS} | dict(self.model.plugin_values)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with the flat `values` replaced, such as `{"eval.shot": 1}`."""
        return self.from_values(self.to_values() | dict(values))

    @property
    def uses_frozen_timm_weights(self) -> bool:
        """Whether the backbone is a timm model that no stage trains."""
        return self.model.uses_timm_backbone and self.model.frozen and not self.pretrain.epochs


def _collect_keys(options_class: Any, prefix: str = "") -> Iterator[Key]:
    for option in fields(options_class):
        name = prefix + option.name
        if is_dataclass(option.type):
            yield from _collect_keys(option.type, f"{name}.")
        elif option.metadata:
            properties: dict[str, Any] = {"value_type": option.type, **option.metadata}
            yield Key(name=name, default=option.default, **properties)


def _validate_values(values: ConfigValues) -> None:
    for name in ("pretrain.segment_steps", "train.segment_steps"):
        if isinstance(values[name], list) and len(values[name]) != MAX_RESOURCE:
            raise SpaceError(
                f"{name} has {len(values[name])} numbers. List {MAX_RESOURCE}, or use even."
            )
    image_sizes = {name: values[name] for name in ("data.size", *CROP_SIZE_KEYS)}
    try:
        validate_model_options(Config.from_values(values).model, image_sizes)
    except ModelError as error:
        raise SpaceError(str(error)) from error
    head, train_way, way = values["model.head"], values["train.way"], values["eval.way"]
    if get_head_entry(head).has_fixed_way and train_way and way and train_way != way:
        raise SpaceError(
            f"{head} has one output for each class, so train.way must equal eval.way, but they "
            f"are {train_way} and {way}. Set train.way={way}, or choose another head."
        )


def _load_plugin_keys(key_name: str, component_name: str) -> list[Key]:
    """Return the keys that `component_name`, a value of `model.head` or `model.backbone`, adds."""
    if get_plugin_module(component_name) is None:
        return []
    is_backbone, keys = key_name == "model.backbone", []
    try:
        entry = (
            get_backbone_entry(component_name) if is_backbone else get_head_entry(component_name)
        )
    except ModelError as error:
        raise SpaceError(str(error)) from error
    for name, declaration in entry.hyperparameters.items():
        key = Key(
            name=f"{key_name.removeprefix('model.')}.{name}",
            description="",
            affects_pretraining=is_backbone,
            **vars(declaration),
        )
        try:
            keys.append(replace(key, default=key.parse(key.default)))
        except SpaceError as error:
            raise SpaceError(f"{component_name} declares an invalid default: {error}") from error
    return keys


KEYS = {key.name: key for key in _collect_keys(Config)}
SCHEMA = Schema(
    KEYS,
    {"model.backbone": BACKBONES, "model.head": HEADS},
    _validate_values,
    _load_plugin_keys,
    _PLUGIN_PREFIXES,
)


def list_component_names(space: Space) -> list[str]:
    """Return every backbone and head that `space` can select."""
    return [name for key in SCHEMA.registered_names for name in space.enumerate_values(key)]


def get_space_keys(space: Space) -> Mapping[str, Key]:
    """Return `KEYS`, followed by the keys that the plug-ins of `space` declare."""
    return SCHEMA.with_plugin_keys(space.list_components(SCHEMA)).keys
