"""A searched key: its distribution, and the conditions under which it is active."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from search_spaces.errors import SpaceError, make_unknown_name_error
from search_spaces.schema import ConfigValues, Schema, format_value

LAYER_WEIGHTS = "model.layer_weights"
SEARCHED = "searched"
"""The choice of `model.layer_weights` under which the search samples a weight for each layer."""

_DISTRIBUTIONS = ("choice", "int", "uniform", "log")


class TrialLike(Protocol):
    """The methods of an Optuna trial that a space samples from."""

    def suggest_categorical(self, name: str, choices: Sequence[str]) -> Any: ...
    def suggest_int(self, name: str, low: int, high: int) -> int: ...
    def suggest_float(self, name: str, low: float, high: float, *, log: bool = ...) -> float: ...


@dataclass(frozen=True)
class Parameter:
    """One entry of a space's `search` or `grid` section."""

    name: str
    distribution: str
    """`choice`, `int`, `uniform` or `log`."""
    values: list[Any]
    """The choices, or the inclusive bounds [low, high]."""
    conditions: dict[str, list[Any]] = field(default_factory=dict)
    """The values that other keys must have for this one to be searched: `when` in YAML."""

    def is_active(self, values: ConfigValues) -> bool:
        """Return whether the configuration `values` meets every condition."""
        return all(values[parent] in allowed for parent, allowed in self.conditions.items())

    def contains(self, value: Any) -> bool:
        """Return whether `value` is one of the choices, or within the bounds."""
        if self.distribution == "choice":
            return value in self.values
        return value is not None and bool(self.values[0] <= value <= self.values[1])

    def get_midpoint(self) -> Any:
        """Return the midpoint of the range, or the first choice."""
        if self.distribution == "choice":
            return self.values[0]
        low, high = self.values
        if self.distribution == "log":
            return math.sqrt(low * high)
        return (low + high) // 2 if self.distribution == "int" else (low + high) / 2

    def to_optuna_value(self, value: Any) -> Any:
        """Convert `value` for Optuna. Choices become strings, since they may be lists."""
        return format_value(value) if self.distribution == "choice" else value

    def sample(self, trial: TrialLike) -> Any:
        """Return the value that `trial` suggests."""
        if self.distribution == "choice":
            choices = {self.to_optuna_value(value): value for value in self.values}
            return choices[trial.suggest_categorical(self.name, list(choices))]
        low, high = self.values
        if self.distribution == "int":
            return trial.suggest_int(self.name, low, high)
        return trial.suggest_float(self.name, low, high, log=self.distribution == "log")


def parse_parameter(name: str, entry: object, schema: Schema) -> Parameter:
    """Parse one entry of a `search` section, such as `{log: [0.1, 1]}`, or raise SpaceError."""
    key = schema.get_key(name)
    if not key.searchable:
        raise SpaceError(
            f"{name} cannot be searched, because all trials must share it. Put it under reference."
        )
    if not isinstance(entry, dict):
        raise SpaceError(
            f"{name} needs a distribution, such as {{choice: [a, b]}} or {{log: [0.1, 1]}}."
        )
    for field_name in entry:
        if field_name not in (known_fields := (*_DISTRIBUTIONS, "when")):
            raise make_unknown_name_error(f"distribution for {name}:", field_name, known_fields)
    distributions = [distribution for distribution in _DISTRIBUTIONS if distribution in entry]
    if len(distributions) != 1:
        raise SpaceError(f"{name} needs exactly one of {', '.join(_DISTRIBUTIONS)}.")
    distribution = distributions[0]
    raw_values = entry[distribution]
    if not isinstance(raw_values, list) or not raw_values:
        raise SpaceError(f"{name}: {distribution} needs a list such as [1, 3], not {raw_values!r}.")
    if distribution != "choice" and key.value_type is not (int if distribution == "int" else float):
        valid = {int: "int or choice", float: "uniform, log or choice"}.get(
            key.value_type, "choice"
        )
        raise SpaceError(f"{name} cannot be searched with {distribution}. Use {valid}.")
    values = [
        raw if (name, raw) == (LAYER_WEIGHTS, SEARCHED) else key.parse(raw) for raw in raw_values
    ]
    _validate_values(name, distribution, values)
    conditions = _parse_conditions(name, entry.get("when", {}), schema)
    return Parameter(name, distribution, values, conditions)


def _validate_values(name: str, distribution: str, values: list[Any]) -> None:
    if None in values:
        raise SpaceError(f"{name}: auto cannot be searched. List explicit values.")
    if distribution == "choice":
        if any(value in values[:index] for index, value in enumerate(values)):
            raise SpaceError(f"{name}: {format_value(values)} lists a value twice. Keep one.")
    elif len(values) != 2 or values[0] >= values[1]:
        raise SpaceError(
            f"{name}: {distribution} needs [low, high] with low below high, not {values}."
        )
    elif distribution == "log" and values[0] <= 0:
        raise SpaceError(
            f"{name}: a log range must start above zero. Increase low, or use uniform."
        )


def _parse_conditions(name: str, entry: object, schema: Schema) -> dict[str, list[Any]]:
    if not isinstance(entry, dict):
        raise SpaceError(f"{name}: when needs keys and values, such as {{model.layers: [2, 3]}}.")
    return {
        parent: list(map(schema.get_key(parent).parse, raw if isinstance(raw, list) else [raw]))
        for parent, raw in entry.items()
    }
