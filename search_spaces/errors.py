"""Errors in a space file or a `--set` override."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_NAMES = 12


class SpaceError(Exception):
    """An invalid space or override. The message names the cause and the remedy."""


def make_unknown_name_error(category: str, name: object, known_names: Iterable[str]) -> SpaceError:
    """Build the error for a misspelled `name`, suggesting the closest of `known_names`."""
    names = list(known_names)
    matches = get_close_matches(str(name), names, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    if matches and len(names) > _MAX_LISTED_NAMES:
        return SpaceError(f"unknown {category} {name!r}.{suggestion}")
    return SpaceError(f"unknown {category} {name!r}.{suggestion} Choose from: {', '.join(names)}.")
