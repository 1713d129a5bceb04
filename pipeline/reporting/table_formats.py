"""A `TextTable` as Markdown, LaTeX or aligned text. No string in it is ever read as markup."""

import re

from pipeline.reporting.comparison_tables import TextTable
from pipeline.reporting.markdown import escape_markdown

# Signs, digits and separators have no meaning inside a Markdown table's cell.
_NUMBER_PATTERN = re.compile(r"[-+±\d.,hms ]*")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_LATEX_REPLACEMENTS = {
    **{character: "\\" + character for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the `\\` that ends a row, these would start an argument.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    # `?` and `!` form a ligature with it.
    "`": "{`}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "“": "``",
    "”": "''",
}


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets the literal `text` on one line."""
    escaped = _CONTROL_CHARACTERS.sub(" ", text).translate(str.maketrans(_LATEX_REPLACEMENTS))
    # Two hyphens would become a dash.
    return re.sub(r"-(?=-)", "-{}", escaped)


def format_markdown_table(table: TextTable) -> str:
    """Return a heading, the table and its notes in GitHub's Markdown."""

    def format_row(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def escape_cell(index: int, text: str) -> str:
        is_number = index in table.numeric_columns and _NUMBER_PATTERN.fullmatch(text)
        return text if is_number else _escape_markdown_text(text)

    alignments = ["---:" if i in table.numeric_columns else "---" for i in range(len(table.header))]
    lines = [
        format_row(list(map(_escape_markdown_text, table.header))),
        format_row(alignments),
        *(format_row([escape_cell(*cell) for cell in enumerate(row)]) for row in table.rows),
    ]
    heading = f"## {_escape_markdown_text(table.title)}"
    return "\n\n".join([heading, "\n".join(lines), *map(escape_markdown, table.notes)])


def _escape_markdown_text(text: str) -> str:
    """Escape text inside a line, where a leading digit or sign cannot start a list."""
    return escape_markdown(f"({text}")[1:]


def format_latex_table(table: TextTable) -> str:
    """Return a `table` environment, which needs the booktabs package."""

    def format_row(cells: list[str]) -> str:
        texts = [
            re.sub(r"^-(?=\d)", "$-$", text) if index in table.numeric_columns else text
            for index, text in enumerate(map(escape_latex, cells))
        ]
        return f"    {' & '.join(texts)} \\\\"

    columns = "".join("r" if i in table.numeric_columns else "l" for i in range(len(table.header)))
    caption = escape_latex(" ".join([f"{table.title}.", *table.notes]))
    lines = [
        r"\begin{table}",
        r"  \centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"  \caption{{{caption}}}",
        rf"  \begin{{tabular}}{{{columns}}}",
        r"    \toprule",
        format_row(table.header),
        r"    \midrule",
        *map(format_row, table.rows),
        r"    \bottomrule",
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def format_text_table(table: TextTable) -> str:
    """Return the title, aligned columns and the notes, for a terminal."""
    rows = [[_CONTROL_CHARACTERS.sub(" ", t) for t in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            text.rjust(widths[index])
            if index in table.numeric_columns
            else text.ljust(widths[index])
            for index, text in enumerate(row)
        ).rstrip()
        for row in rows
    ]
    title, *notes = (_CONTROL_CHARACTERS.sub(" ", text) for text in (table.title, *table.notes))
    return "\n".join([title, *lines, *notes])
