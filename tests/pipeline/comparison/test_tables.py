"""A comparison's output files, from a constructed result."""

import csv
import io
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest

from pipeline.reporting.comparison_report import format_csv, write_comparison_files
from pipeline.reporting.comparison_tables import create_tables
from pipeline.reporting.table_formats import escape_latex, format_markdown_table
from pipeline.schemas.comparison import (
    CellDirectory,
    CellResult,
    ComparisonDirectory,
    ComparisonPlan,
    ComparisonResult,
    ComparisonRow,
    CorrectedDifference,
    MeanAccuracy,
)
from pipeline.schemas.config import Config

MARKUP_NAME = '=A1|<b>*x*_[y](z)\n\\input{a}%&#$^~--,"'
VALUES = {"eval.way": 5, "eval.query": 15, "eval.test_episodes": 600, "data.size": 84}
VALUES |= {"pretrain.epochs": 2, "train.episodes": 1000}


def create_result(dataset_name="miniimagenet", second_name="mine", values=None):
    rows = []
    for name, head in (("lmpnet", "lmpnet"), (second_name, "gnn")):
        for shot in (1, 5):
            cell_values = VALUES | {"model.head": head, "eval.shot": shot} | (values or {})
            directory = CellDirectory(Path("out"), name, shot)
            cell = CellResult(
                *(name, Config.from_values(cell_values), directory, "id", "lr=0.1", 4, "2 cores"),
                *(100, 200, [1, 2], []),
            )
            difference = CorrectedDifference(-1.5, 1, 0.02, "worse") if head == "gnn" else None
            accuracy = MeanAccuracy(40 + shot, 0.5, 2, 1)
            rows.append(ComparisonRow(cell, dataset_name, [41, 42], accuracy, difference, []))
    plan = ComparisonPlan("id", {"name": dataset_name, "fingerprint": "0" * 64}, 600, 50, None, 600)
    return ComparisonResult(plan, [row.cell for row in rows], rows)


def test_accuracy_table_has_intervals_and_the_published_results_of_its_methods():
    accuracies, differences, _ = create_tables(create_result())
    assert accuracies.rows[0] == [
        "lmpnet",
        "41.00 ±0.50",
        "±2.00",
        "±1.00",
        "45.00 ±0.50",
        "±2.00",
        "±1.00",
    ]
    assert [(row[0], row[1], row[4]) for row in accuracies.rows[2:]] == [
        ("Published: LMPNet, ResNet-12 [1]", "62.74", "80.23"),
        ("Published: LMPNet, Conv-4 [1]", "49.87", "68.81"),
        ("Published: GNN [1]", "50.33", "66.41"),
    ]
    assert differences.rows == [["mine", *["-1.50 ±1.00", "0.020", "worse"] * 2]]
    assert "correction for 2 comparisons" in differences.notes[0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset_name": "miniimagenet-subset"},
        {"values": {"eval.way": 10}},
        {"values": {"data.size": 224}},
        {"values": {"model.backbone": "timm/resnet18"}},
    ],
)
def test_published_results_are_omitted_for_another_protocol(arguments):
    assert len(create_tables(create_result(**arguments))[0].rows) == 2


def test_csv_has_numbers_and_no_formula():
    rows = list(csv.DictReader(io.StringIO(format_csv(create_result("@data", MARKUP_NAME)))))
    assert [row["space"] for row in rows] == ["lmpnet"] * 2 + [f"'{MARKUP_NAME}"] * 2
    assert {row["dataset"] for row in rows} == {"'@data"}
    assert [row["difference"] for row in rows] == ["", "", "-1.500000", "-1.500000"]


def test_markdown_cells_contain_names_as_literal_text():
    text = format_markdown_table(create_tables(create_result(MARKUP_NAME, MARKUP_NAME))[0])
    heading, table, _ = text.split("\n\n")
    rows = [line[2:-2].split(" | ") for line in table.splitlines()]
    assert [len(row) for row in rows] == [7] * 4
    assert unescape(rows[3][0]) == MARKUP_NAME and unescape(heading).endswith(MARKUP_NAME)
    assert not set(rows[3][0] + heading) & set("<*[]\\~$|")


def test_latex_escapes_every_special_character():
    assert escape_latex("a_b\n\\input{c}%&#$^~[--]") == (
        r"a\_b \textbackslash{}input\{c\}\%\&\#\$\textasciicircum{}\textasciitilde{}{[}-{}-{]}"
    )


@pytest.mark.integration
def test_files_contain_no_markup_from_names(tmp_path):
    directory = ComparisonDirectory(tmp_path)
    write_comparison_files(directory, create_result(MARKUP_NAME, MARKUP_NAME))
    page, latex = directory.report_file.read_text(), directory.latex_file.read_text()
    assert "<b>" not in page and MARKUP_NAME in unescape(page) and "<img" in page
    assert "\\input" not in latex
    first_table = latex.partition("\\toprule")[2].partition("\\bottomrule")[0]
    assert len(re.findall(r"(?<!\\)&", first_table)) == 3 * 6


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("dataset_name", ["miniimagenet", MARKUP_NAME])
def test_latex_file_compiles(dataset_name, tmp_path):
    write_comparison_files(ComparisonDirectory(tmp_path), create_result(dataset_name, MARKUP_NAME))
    source = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(source)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True)
    assert (tmp_path / "paper.pdf").exists()
