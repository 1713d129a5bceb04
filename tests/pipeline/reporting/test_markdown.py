import html
import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pipeline.reporting.markdown import escape_markdown
from tests.pipeline.reporting.searches import MARKUP

FRAGMENTS = [*MARKUP.split(), *"_-+#>!~\\\n.1é", "www.a.b", "&lt;"]


@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1))
def test_escaped_text_renders_literally(fragments):
    for text in ("".join(fragments), " ".join(fragments)):
        rendered = MarkdownIt("gfm-like", {"linkify": False}).render(escape_markdown(text))
        assert re.findall("<[^>]*>", rendered) == ["<p>", "</p>"]
        assert html.unescape(rendered.removeprefix("<p>").removesuffix("</p>\n")) == text
