"""Search spaces: YAML files, and the code that loads, validates and samples them.

This package defines no configuration key. The caller passes a `Schema`.
"""

from search_spaces.errors import SpaceError
from search_spaces.loading import apply_overrides, list_shipped_spaces, load_space
from search_spaces.schema import ConfigValues, Key, Schema, format_value
from search_spaces.space import Space
from search_spaces.validation import validate_space

__all__ = [
    "ConfigValues",
    "Key",
    "Schema",
    "Space",
    "SpaceError",
    "apply_overrides",
    "format_value",
    "list_shipped_spaces",
    "load_space",
    "validate_space",
]
