"""Checks that involve several keys, made for every configuration that a space can reach."""

from search_spaces.errors import SpaceError, make_unknown_name_error
from search_spaces.parameters import LAYER_WEIGHTS, SEARCHED
from search_spaces.schema import Schema, format_value
from search_spaces.space import Space


def validate_space(space: Space, schema: Schema) -> None:
    """Raise SpaceError if `space` is inconsistent, or can reach a model that cannot be built."""
    _validate_registered_names(space, schema)
    _validate_parameters(space)
    # These raise if there are too many combinations, which must happen before any slow check.
    space.enumerate_boundary_configs(space.parameters if space.is_grid else ())
    space.enumerate_boundary_configs(n for n, key in schema.keys.items() if key.affects_pretraining)
    _validate_layer_weights(space)
    structural_keys = [name for name, key in schema.keys.items() if key.affects_structure]
    for values in space.enumerate_boundary_configs(structural_keys):
        schema.validate(values)


def _validate_registered_names(space: Space, schema: Schema) -> None:
    for name, registered in schema.registered_names.items():
        values = [space.reference[name]]
        for parameter in space.parameters.values():
            is_same_key = parameter.name == name
            values += parameter.values if is_same_key else parameter.conditions.get(name, [])
        for value in values:
            # `schema.validate` checks timm/NAME and module:Class.
            if value not in registered and not {"/", ":"}.intersection(value):
                raise make_unknown_name_error(name, value, registered)


def _validate_parameters(space: Space) -> None:
    remaining = set(space.parameters)
    for name, parameter in space.parameters.items():
        if parents := remaining.intersection(parameter.conditions):
            raise SpaceError(
                f"{name} depends on {min(parents)}, which must come before it under search."
            )
        remaining.remove(name)
        reference_value = space.reference[name]
        if parameter.is_active(space.reference) and not parameter.contains(reference_value):
            raise SpaceError(
                f"the reference has {name}={format_value(reference_value)}, outside the searched "
                f"{parameter.distribution} {format_value(parameter.values)}. Change one of the two."
            )
    if space.reference[LAYER_WEIGHTS] == SEARCHED:
        raise SpaceError(
            f"the reference cannot have {LAYER_WEIGHTS}={SEARCHED}. "
            "Put equal or learned first in its choice."
        )


def _validate_layer_weights(space: Space) -> None:
    for values in space.enumerate_boundary_configs(["model.layers", LAYER_WEIGHTS]):
        layer_count, weights = values["model.layers"], values[LAYER_WEIGHTS]
        if isinstance(weights, list) and len(weights) != layer_count:
            raise SpaceError(
                f"{LAYER_WEIGHTS} has {len(weights)} weights, but model.layers can be "
                f"{layer_count}. Set model.layers to {len(weights)}, or list one weight per layer."
            )
