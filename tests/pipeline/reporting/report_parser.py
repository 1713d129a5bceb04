"""A parser that extracts the text, tables and charts of report.html."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

from pipeline.reporting.html_report import render_report


class ParsedReport(HTMLParser):
    """Has `tags`, `text`, the cells of all table `rows`, and the text labels of `charts` by id."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.rows, self.text, self.charts = [], [], "", {}
        self._is_in_cell, self._figure_id = False, None
        self.feed(source)
        self.text = " ".join(self.text.split())
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows]

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if tag == "tr":
            self.rows.append([])
            self._is_in_cell = False
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._is_in_cell = True
        elif tag == "figure":
            self._figure_id = attributes["id"]
        elif tag == "img" and attributes["src"].startswith("data:image/svg"):
            svg = ElementTree.fromstring(decode_data_uri(attributes["src"]))
            self.charts[self._figure_id] = [text.text for text in svg.findall(".//{*}text")]

    def handle_endtag(self, tag):
        if tag == "table":
            self._is_in_cell = False

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self.rows[-1][-1] += data

    def find_row(self, label_prefix):
        """Return the other cells of the first row whose first cell starts with `label_prefix`."""
        return next(row[1:] for row in self.rows if row[0].startswith(label_prefix))

    def get_trial_rows(self):
        return [row for row in self.rows if row[0].partition(" ")[0].isdigit()]


def decode_data_uri(uri):
    return base64.b64decode(uri.partition(",")[2])


def render_and_parse(search, result=None, trials=None):
    """Render the report of `search`, with `result` and `trials` replacing its own if given."""
    result, trials = result or search.result, trials or search.trials
    return ParsedReport(render_report(search.inputs, search.run.plan.space, result, trials))
