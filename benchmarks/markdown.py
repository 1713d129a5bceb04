"""Markdown tables on standard output, flushed by row so that an interrupted run keeps its rows."""


def print_table_row(*cells: object) -> None:
    """Print one row."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_table_header(*titles: str) -> None:
    """Print a blank line, the column titles and the separator row."""
    print()
    print_table_row(*titles)
    print("|---" * len(titles) + "|", flush=True)
