"""A search space: a reference configuration, and the parameters that vary around it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from search_spaces.errors import SpaceError
from search_spaces.parameters import LAYER_WEIGHTS, SEARCHED, Parameter, TrialLike
from search_spaces.schema import ConfigValues, Schema, format_value

MAX_COMBINATIONS = 50_000


@dataclass(frozen=True)
class Space:
    """A parsed space file."""

    name: str
    reference: ConfigValues
    """The configuration of trial 0, and the value of every key that is not searched."""
    parameters: dict[str, Parameter]
    """Ordered: a condition refers only to earlier parameters and to keys that are not searched."""
    is_grid: bool = False
    """Whether every combination of the choices is trained to completion, instead of sampled."""
    small_budget_reference: ConfigValues = field(default_factory=dict)
    """Replaces values of `reference` if the planner finds the compute budget small."""

    def sample(self, trial: TrialLike) -> ConfigValues:
        """Sample a complete configuration. An inactive parameter keeps its reference value."""
        values = dict(self.reference)
        for name, parameter in self.parameters.items():
            if parameter.is_active(values):
                values[name] = parameter.sample(trial)
        if values[LAYER_WEIGHTS] == SEARCHED:
            # Indexed from the last block, so that a name means one block for any model.layers.
            weights = [
                trial.suggest_float(f"{LAYER_WEIGHTS}.from_end_{index_from_end}", 0.05, 1.0)
                for index_from_end in range(values["model.layers"], 0, -1)
            ]
            values[LAYER_WEIGHTS] = [round(weight / sum(weights), 4) for weight in weights]
        return values

    def get_reference_params(self) -> dict[str, Any]:
        """Return the Optuna params for which `sample` returns the reference."""
        return self._to_optuna_params(self.reference)

    def enumerate_grid_points(self) -> list[dict[str, Any]]:
        """Return the Optuna params of every combination of a grid, the reference first."""
        return list(map(self._to_optuna_params, self.enumerate_boundary_configs(self.parameters)))

    def _to_optuna_params(self, values: ConfigValues) -> dict[str, Any]:
        return {
            name: parameter.to_optuna_value(values[name])
            for name, parameter in self.parameters.items()
            if parameter.is_active(values)
        }

    def enumerate_boundary_configs(self, names: Iterable[str]) -> list[ConfigValues]:
        """Return the reference, then each reachable combination of the keys in `names`.

        A searched key takes each of its choices, or both bounds of its range. The keys that its
        conditions refer to are varied too.

        Raises:
            SpaceError: If there are more than `MAX_COMBINATIONS`.
        """
        varied = set(names)
        for parameter in reversed(self.parameters.values()):
            if parameter.name in varied:
                varied.update(parameter.conditions)
        configs = [dict(self.reference)]
        for name, parameter in self.parameters.items():
            if name not in varied:
                continue
            values = list(parameter.values)
            for child in self.parameters.values():
                required = child.conditions.get(name, [])
                values += [v for v in required if parameter.contains(v) and v not in values]
            count = sum(len(values) if parameter.is_active(config) else 1 for config in configs)
            if count > MAX_COMBINATIONS:
                keys = ", ".join(key for key in self.parameters if key in varied)
                raise SpaceError(
                    f"{keys} have more than {MAX_COMBINATIONS:,} combinations, each of which must "
                    "be checked. List fewer choices, or search a range instead."
                )
            configs = [
                config | {name: value}
                for config in configs
                for value in (values if parameter.is_active(config) else [config[name]])
            ]
        return [dict(self.reference), *(config for config in configs if config != self.reference)]

    def enumerate_values(self, name: str) -> list[Any]:
        """Return the distinct boundary values of the key `name`, the reference value first."""
        return list(dict.fromkeys(c[name] for c in self.enumerate_boundary_configs([name])))

    def list_components(self, schema: Schema) -> list[tuple[str, str]]:
        """Return each key of `schema.registered_names` with each value that the space lists."""
        return [
            (name, value)
            for name in schema.registered_names
            for value in (
                self.reference[name],
                *(self.parameters[name].values if name in self.parameters else ()),
            )
        ]

    def with_keys_of(self, schema: Schema) -> Space:
        """Return a copy with exactly the keys of `schema`. A missing key takes its default."""
        reference = {
            name: self.reference.get(name, key.default) for name, key in schema.keys.items()
        }
        parameters = {
            name: parameter
            for name, parameter in self.parameters.items()
            if {name, *parameter.conditions} <= reference.keys()
        }
        return replace(self, reference=reference, parameters=parameters)

    def with_overrides(self, values: ConfigValues) -> Space:
        """Return a copy with `values` in the reference, and their keys no longer searched."""
        parameters = {name: p for name, p in self.parameters.items() if name not in values}
        space = replace(self, reference=self.reference | values, parameters=parameters)
        # Those values were chosen together, so none applies if one is overridden.
        if values.keys() & self.small_budget_reference.keys():
            return replace(space, small_budget_reference={})
        return space

    def with_auto_values(self, values: ConfigValues) -> Space:
        """Return a copy in which `values` apply only to the keys that are still `auto`."""
        return self.with_overrides({k: v for k, v in values.items() if self.reference[k] is None})

    def without_choice(self, name: str, value: Any) -> Space:
        """Return a copy without `value` among the choices of the parameter `name`."""
        parameter = self.parameters[name]
        narrowed = replace(parameter, values=[v for v in parameter.values if v != value])
        return replace(self, parameters=self.parameters | {name: narrowed})

    def describe_key(self, name: str) -> str:
        """Format a key's reference value and distribution.

        MLflow stores this text as an immutable param, so its format must not change.
        """
        text = format_value(self.reference[name])
        if parameter := self.parameters.get(name):
            distribution = "grid" if self.is_grid else parameter.distribution
            text += f" (searched by {distribution} {format_value(parameter.values)}"
            text += f" when {format_value(parameter.conditions)})" if parameter.conditions else ")"
        return text

    def to_json(self) -> dict[str, Any]:
        """Serialize for plan.json."""
        return {
            "name": self.name,
            "reference": self.reference,
            "parameters": {
                name: {
                    "name": name,
                    "form": p.distribution,
                    "values": p.values,
                    "when": p.conditions,
                }
                for name, p in self.parameters.items()
            },
            "grid": self.is_grid,
            "small_budget_reference": self.small_budget_reference,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], schema: Schema) -> Space:
        """Invert `to_json`. Keys that were added to `schema` since then take their defaults."""
        parameters = {
            name: Parameter(name, fields["form"], fields["values"], fields["when"])
            for name, fields in stored["parameters"].items()
        }
        reference = schema.get_defaults() | stored["reference"]
        return cls(
            stored["name"],
            reference,
            parameters,
            stored["grid"],
            stored.get("small_budget_reference", {}),
        )
