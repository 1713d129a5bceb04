"""Regenerate the table of configuration keys in docs/spaces.md from their declarations."""

from pathlib import Path

from pipeline.schemas.config import KEYS
from search_spaces import format_value

PAGE = Path(__file__).parents[1] / "docs" / "spaces.md"
_HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def replace_key_table(page_text: str) -> str:
    """Return `page_text` with the current table, which must be the last thing on the page."""
    rows = (
        f"| `{key.name}` | `{format_value(key.default)}` | {key.description} |\n"
        for key in KEYS.values()
    )
    return page_text.partition(_HEADER)[0] + _HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(replace_key_table(PAGE.read_text()))
