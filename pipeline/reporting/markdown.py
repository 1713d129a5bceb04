"""The Markdown summary that MLflow shows as a run's description."""

import re

from pipeline.reporting import formatting
from pipeline.schemas.result import RunResult, SearchResultData, is_search_result
from search_spaces import Space

# Markdown and HTML syntax, line breaks, and what MLflow turns into a link, a mention or an emoji.
_SPECIAL_CHARACTER = re.compile(
    r"""[\\`*\[\]<>&|~#$@\x00-\x1f\x85\u2028\u2029]
    | (?<![^\W_])_ | _(?![^\W_]) | :(?=\S) | (?<=www)\. | ^[ +=\d-]""",
    re.VERBOSE | re.IGNORECASE,
)


def escape_markdown(text: str) -> str:
    """Return Markdown that renders as the literal `text`.

    It uses character references, because a backslash does not escape HTML in MLflow's dialect.
    """
    return _SPECIAL_CHARACTER.sub(lambda match: f"&#{ord(match[0])};", text)


def format_run_description(result: RunResult, space: Space) -> str:
    """Return the description of a search or a training.

    The verdict and the scores come first, because MLflow collapses the text after four lines.
    """
    if is_search_result(result):
        title, items = formatting.format_headline(result), _get_search_items(result, space)
    else:
        title, items = f"Test score: {formatting.format_test_score(result['best'])}", []
    items += [
        formatting.format_protocol(result),
        f"Ran {result['space']} on {result['dataset']['name']}, with {result['hardware']}",
    ]
    paragraphs = [
        f"**{escape_markdown(title)}.**",
        *(f"**Warning.** {escape_markdown(text)}" for text in formatting.get_warnings(result)),
        "\n".join(f"- {escape_markdown(item)}" for item in items),
    ]
    if is_search_result(result):
        paragraphs.append(
            "Charts, and the command to train it again: **report.html** in Artifacts."
        )
    return "\n\n".join(paragraphs)


def _get_search_items(result: SearchResultData, space: Space) -> list[str]:
    items = [
        f"{role}: {formatting.format_tested_model(entry, result)}"
        for role, entry in formatting.get_tested_models(result).items()
    ]
    items.append(formatting.format_comparison(result))
    if parameters := formatting.format_parameters(result["best"]["config"], space):
        items.append(f"The winner has {parameters}")
    return [*items, f"Trials: {formatting.format_state_counts(result)}"]
