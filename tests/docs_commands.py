"""Extraction of the shell commands and Python examples from a Markdown page."""

import re
import shlex
from itertools import takewhile
from typing import NamedTuple

from tests.support import ROOT

_CODE_BLOCK = re.compile(
    r"^```(?P<language>\w*)\n(?P<fenced>(?s:.*?))^```|(?<=\n\n)(?P<indented>(?: {4}.*\n)+)", re.M
)
_SHELL_OPERATORS = (">", "|", "&", "&&")


class Snippet(NamedTuple):
    """One shell command, or one block of Python."""

    is_python: bool
    text: str


def extract_snippets(page):
    """Return each line of the indented and `sh` blocks, and each `python` block, in order."""
    snippets = []
    for block in _CODE_BLOCK.finditer((ROOT / page).read_text()):
        if block["language"] == "python":
            snippets.append(Snippet(True, block["fenced"]))
        elif block["language"] in (None, "sh", "bash"):
            lines = (block["indented"] or block["fenced"]).replace("\\\n", " ").splitlines()
            snippets += [Snippet(False, line.strip()) for line in lines if line.strip()]
    return snippets


def parse_module_command(line):
    """Return the module and the arguments after `python -m`, or [] for any other command."""
    tokens = shlex.split(line.partition("python -m ")[2], comments=True)
    return list(takewhile(lambda token: token not in _SHELL_OPERATORS, tokens))
