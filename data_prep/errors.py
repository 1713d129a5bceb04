"""The exceptions for invalid user input, and a helper for formatting messages."""

from collections.abc import Iterable
from typing import NamedTuple


class DataError(Exception):
    """Invalid data or options. The message states the cause and how to fix it."""


class OptionRemedy(NamedTuple):
    """An option of `python -m data_prep` that resolves an error."""

    option: str
    """As typed on the command line, such as `--label-column NAME`."""
    instruction: str
    """A sentence that tells the user to pass `option`."""
    alternative: str
    """A sentence that tells the user how to get the same result by changing the source."""


class OptionRequiredError(DataError):
    """A source that cannot be read as it is, unless an option of `python -m data_prep` is set."""

    def __init__(self, cause: str, remedy: OptionRemedy, *other_remedies: OptionRemedy) -> None:
        super().__init__(cause, remedy, *other_remedies)
        self.cause = cause
        self.remedies = (remedy, *other_remedies)

    def __str__(self) -> str:
        return " ".join([self.cause, *(remedy.instruction for remedy in self.remedies)])

    def format_without_options(self) -> str:
        """Return the message for a command that accepts none of the options."""
        return " ".join([self.cause, *(remedy.alternative for remedy in self.remedies)])


def format_truncated_list(names: Iterable[str], limit: int = 5) -> str:
    """Join the first `limit` names with commas, and count the rest: `a, b and 3 more`."""
    all_names = list(names)
    suffix = f" and {len(all_names) - limit:,} more" if len(all_names) > limit else ""
    return ", ".join(all_names[:limit]) + suffix
