"""The description of configuration keys, and the parsing of their values."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from search_spaces.errors import SpaceError, make_unknown_name_error

ConfigValues = dict[str, Any]
"""A flat configuration, by dotted key name. None stands for `auto`."""

AUTO_TEXT = "auto"


@dataclass(frozen=True, kw_only=True)
class Key:
    """One configuration key."""

    name: str
    value_type: type
    """`bool`, `int`, `float`, `str`, or `list` (positive numbers, or one of `choices`)."""
    default: Any
    """None means `auto`: the planner derives the value from the data and the time budget."""
    description: str
    minimum: float = 0
    maximum: float = 1e9
    choices: tuple[str, ...] = ()
    searchable: bool = True
    """False if all trials must share the value to be comparable."""
    affects_structure: bool = False
    """Whether it decides if a model can be built. Every combination of these keys is validated."""
    affects_pretraining: bool = False
    """Whether trials that differ in it need separate pre-trained backbones."""
    increases_cost: bool = False
    """Whether larger values are slower. The profiler times the largest searched value."""

    def parse(self, raw: object) -> Any:
        """Convert a value from YAML or the command line to `value_type`, or raise SpaceError."""
        if raw == AUTO_TEXT and self.default is None:
            return None
        if self.value_type is list:
            if isinstance(raw, list) and raw:
                return [self._parse_number(item, minimum=1e-6) for item in raw]
            if raw not in self.choices:
                raise SpaceError(
                    f"{self.name} must be {', '.join(self.choices)} or a list such as "
                    f"[0.3, 0.7], not {raw!r}."
                )
        if self.choices and raw not in self.choices:
            raise make_unknown_name_error(self.name, raw, self.choices)
        if self.value_type in (int, float):
            return self._parse_number(raw, self.minimum)
        if self.value_type is bool and not isinstance(raw, bool):
            raise SpaceError(f"{self.name} must be true or false, not {raw!r}.")
        if self.value_type is str and not isinstance(raw, str):
            raise SpaceError(f"{self.name} must be a string, not {raw!r}.")
        return raw

    def _parse_number(self, raw: object, minimum: float) -> float:
        is_integer_key = self.value_type is int
        try:
            # Via str, because YAML reads 1e-3 as a string, and true must not be accepted as 1.
            number = float(str(raw))
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (is_integer_key and not number.is_integer()):
            expected = "an integer" if is_integer_key else "a number such as 0.001"
            raise SpaceError(f"{self.name} must be {expected}, not {raw!r}.")
        if number < minimum:
            raise SpaceError(f"{self.name} must be at least {minimum:g}, not {raw}.")
        if number > self.maximum:
            raise SpaceError(f"{self.name} must be at most {self.maximum:,.10g}, not {raw}.")
        return int(number) if is_integer_key else number


@dataclass(frozen=True)
class Schema:
    """The keys that a space may use, and the checks that involve several of them."""

    keys: Mapping[str, Key]
    registered_names: Mapping[str, Collection[str]]
    """The built-in values of each key that also accepts `timm/NAME` or `module:Class`."""
    validate: Callable[[ConfigValues], None]
    """Raises SpaceError if no model can be built from the configuration."""
    load_plugin_keys: Callable[[str, str], Iterable[Key]] = lambda key_name, value: ()
    """Returns the keys that a value of one of `registered_names` declares, or raises SpaceError."""
    plugin_prefixes: tuple[str, ...] = ()
    """How those keys' names start. Before `with_plugin_keys`, such a key accepts any string."""

    def with_plugin_keys(self, components: Iterable[tuple[str, str]]) -> "Schema":
        """Return a copy that also has the keys that `components` declare, and accepts no others.

        Args:
            components: Pairs of a key in `registered_names` and a value that it can take.

        Raises:
            SpaceError: If a plug-in is invalid, or two declare one key differently.
        """
        keys, owners = dict(self.keys), dict[str, str]()
        for key_name, value in dict.fromkeys(components):
            for key in self.load_plugin_keys(key_name, value):
                owner = owners.setdefault(key.name, value)
                if keys.setdefault(key.name, key) != key:
                    raise SpaceError(
                        f"{owner} and {value} declare {key.name} differently. Rename one, or "
                        "give both the same type, default and limits."
                    )
        return replace(self, keys=keys, plugin_prefixes=())

    def get_key(self, name: object) -> Key:
        """Return the key called `name`, or raise SpaceError with a suggestion."""
        if isinstance(name, str) and name.startswith(self.plugin_prefixes):
            return Key(name=name, value_type=str, default="", description="")
        if not isinstance(name, str) or name not in self.keys:
            raise make_unknown_name_error("key", name, self.keys)
        return self.keys[name]

    def get_defaults(self) -> ConfigValues:
        """Return a new configuration with every key at its default."""
        return {name: key.default for name, key in self.keys.items()}


def format_value(value: Any) -> str:
    """Format `value` in the syntax that `--set` accepts."""
    if value is None:
        return AUTO_TEXT
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
