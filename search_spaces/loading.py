"""Loading a space by name or path, and applying `--set` overrides."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from search_spaces.bounded_yaml import MAX_SCALAR_LENGTH, parse_yaml, read_yaml_file
from search_spaces.errors import SpaceError, make_unknown_name_error
from search_spaces.parameters import LAYER_WEIGHTS, SEARCHED, Parameter, parse_parameter
from search_spaces.schema import AUTO_TEXT, ConfigValues, Schema
from search_spaces.space import Space
from search_spaces.validation import validate_space

FORMAT_VERSION = 1
_SECTIONS = ("format_version", "reference", "small_budget_reference", "search", "grid")


def list_shipped_spaces() -> dict[str, Path]:
    """Return the path of each space in this package, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load_space(
    name_or_path: str,
    schema: Schema,
    overrides: Iterable[str] = (),
    *,
    reference_only: bool = False,
) -> Space:
    """Load and validate a space.

    Args:
        name_or_path: The name of a shipped space, or the path of a YAML file.
        schema: The keys that the space may use.
        overrides: `KEY=VALUE` strings, as passed to `--set`.
        reference_only: Whether to discard the searched parameters.

    Raises:
        SpaceError: If the file or an override is invalid.
    """
    path = list_shipped_spaces().get(name_or_path, Path(name_or_path))
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise SpaceError(f"the space file {name_or_path} does not exist. Check its path.")
        raise make_unknown_name_error("space", name_or_path, list_shipped_spaces())
    overrides = list(overrides)
    components = _list_overridden_components(overrides, schema)
    # Loaded first, so that an invalid plug-in in an override is not blamed on the file.
    schema.with_plugin_keys(components)
    try:
        space = _parse_space(path.stem, read_yaml_file(path), schema, components)
    except (SpaceError, yaml.YAMLError) as error:
        raise SpaceError(f"{name_or_path}: {error}") from error
    except OSError as error:
        raise SpaceError(f"cannot read {name_or_path}: {error.strerror}.") from error
    return apply_overrides(space, schema, overrides, reference_only=reference_only)


def parse_stored_space(stored: Any, schema: Schema) -> Space:
    """Validate and invert the result of `Space.to_json`, which the user may have edited.

    Raises:
        SpaceError: If `stored` has another structure, or an invalid value.
    """
    try:
        # JSON is YAML, so this applies the limits of a space file.
        parse_yaml(json.dumps(stored, ensure_ascii=False).encode(errors="replace"))
        space = Space.from_json(stored, schema)
        schema = schema.with_plugin_keys(space.list_components(schema))
        reference = {
            name: schema.get_key(name).parse(AUTO_TEXT if value is None else value)
            for name, value in space.reference.items()
        }
        small_budget_values = _parse_values(space.small_budget_reference, schema)
        parameters = {
            name: parse_parameter(name, {p.distribution: p.values, "when": p.conditions}, schema)
            for name, p in space.parameters.items()
        }
    except yaml.YAMLError as error:
        raise SpaceError(str(error)) from error
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SpaceError(f"its space is corrupt ({error!r:.80}). Restore the file.") from error
    return Space(str(space.name), reference, parameters, bool(space.is_grid), small_budget_values)


def apply_overrides(
    space: Space, schema: Schema, overrides: Iterable[str], *, reference_only: bool = False
) -> Space:
    """Apply `KEY=VALUE` overrides to `space`, and validate the result. See `load_space`."""
    overrides = list(overrides)
    components = space.list_components(schema) + _list_overridden_components(overrides, schema)
    full_schema = schema.with_plugin_keys(components)
    space, values = space.with_keys_of(full_schema), parse_overrides(overrides, full_schema)
    if isinstance(values.get(LAYER_WEIGHTS), list):
        values.setdefault("model.layers", len(values[LAYER_WEIGHTS]))
    overridden = space.with_overrides(values)
    # An override can activate a conditional parameter, whose range must contain the reference.
    reference = dict(overridden.reference)
    for name, parameter in overridden.parameters.items():
        is_activated = parameter.is_active(reference) and not parameter.is_active(space.reference)
        if is_activated and not parameter.contains(reference[name]):
            reference[name] = parameter.get_midpoint()
    result = replace(overridden, reference=reference)
    if reference_only:
        result = replace(result, parameters={}, is_grid=False)
    # A plug-in that can no longer be selected takes its keys with it.
    schema = schema.with_plugin_keys(result.list_components(schema))
    result = result.with_keys_of(schema)
    validate_space(result, schema)
    return result


def _list_overridden_components(overrides: list[str], schema: Schema) -> list[tuple[str, str]]:
    values = parse_overrides(overrides, schema)
    return [(name, values[name]) for name in schema.registered_names if name in values]


def _list_document_components(document: dict[str, Any], schema: Schema) -> list[tuple[str, str]]:
    """Find the heads and backbones in a file before parsing it, which reports malformed ones."""
    components = []
    for title in ("reference", "search", "grid"):
        entries = _flatten_section(document, title, schema)
        for name in schema.registered_names:
            entry = entries.get(name)
            values = entry.get("choice") if isinstance(entry, dict) else entry
            values = values if isinstance(values, list) else [values]
            components += [(name, value) for value in values if isinstance(value, str)]
    return components


def parse_overrides(overrides: Iterable[str], schema: Schema) -> ConfigValues:
    """Parse `KEY=VALUE` strings. If a key repeats, its last value applies."""
    values = {}
    for override in overrides:
        name, separator, text = (part.strip() for part in override.partition("="))
        if not separator or not text:
            raise SpaceError(f"--set needs KEY=VALUE, such as train.lr=0.001, not {override!r}.")
        if len(override) > MAX_SCALAR_LENGTH:
            raise SpaceError(
                f"--set {override[:40]}... is longer than {MAX_SCALAR_LENGTH:,} characters. "
                "Shorten it."
            )
        try:
            key = schema.get_key(name)
            # Only lists and booleans are parsed as YAML, which would read 010 as octal.
            is_yaml = key.value_type in (list, bool)
            values[name] = key.parse(parse_yaml(text.encode(errors="replace")) if is_yaml else text)
        except (SpaceError, yaml.YAMLError) as error:
            raise SpaceError(f"--set {override}: {error}") from error
    return values


def _parse_space(
    name: str, document: object, schema: Schema, overridden_components: list[tuple[str, str]]
) -> Space:
    if not isinstance(document, dict):
        raise SpaceError("a space needs a reference section, a search section, or both.")
    for section in document:
        if section not in _SECTIONS:
            raise make_unknown_name_error("section", section, _SECTIONS)
    if (version := str(document.get("format_version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise SpaceError(f"format_version is {version}; this release reads {FORMAT_VERSION}.")
    schema = schema.with_plugin_keys(
        _list_document_components(document, schema) + overridden_components
    )
    explicit_values, small_budget_values = (
        _parse_values(_flatten_section(document, title, schema), schema)
        for title in ("reference", "small_budget_reference")
    )
    is_grid = "grid" in document
    if is_grid and "search" in document:
        raise SpaceError("a space has a search section or a grid section. Keep one.")
    entries = _flatten_section(document, "grid" if is_grid else "search", schema)
    parse_entry = _parse_grid_axis if is_grid else parse_parameter
    parameters = {key: parse_entry(key, entry, schema) for key, entry in entries.items()}
    reference = schema.get_defaults() | explicit_values
    for key, parameter in parameters.items():
        # An inactive conditional parameter keeps its default, even outside its range.
        uses_default = key not in explicit_values and parameter.is_active(reference)
        if (reference[key] is None or uses_default) and not parameter.contains(reference[key]):
            reference[key] = parameter.get_midpoint()
    return Space(name, reference, parameters, is_grid, small_budget_values)


def _parse_values(raw_values: dict[str, Any], schema: Schema) -> ConfigValues:
    return {name: schema.get_key(name).parse(raw) for name, raw in raw_values.items()}


def _parse_grid_axis(name: str, entry: object, schema: Schema) -> Parameter:
    """Parse one entry of a `grid` section, where a plain list means `choice`."""
    parameter = parse_parameter(
        name, {"choice": entry} if isinstance(entry, list) else entry, schema
    )
    if parameter.distribution != "choice" or SEARCHED in parameter.values:
        raise SpaceError(f"{name}: a grid runs every value. List them, such as [30, 50].")
    return parameter


def _flatten_section(document: dict[str, Any], title: str, schema: Schema) -> dict[str, Any]:
    """Return a section's entries by dotted key, whether written dotted or nested."""
    section = document.get(title) or {}
    if not isinstance(section, dict):
        raise SpaceError(f"{title} must contain 'key: value' lines.")
    groups = {name.partition(".")[0] for name in schema.keys if "." in name}
    entries: dict[str, Any] = {}
    for outer, value in section.items():
        is_nested = outer in groups and isinstance(value, dict)
        flat = (
            {f"{outer}.{inner}": v for inner, v in value.items()} if is_nested else {outer: value}
        )
        if duplicates := entries.keys() & flat.keys():
            raise SpaceError(f"duplicate key {min(duplicates)} under {title}. Keep one.")
        entries |= flat
    return entries
