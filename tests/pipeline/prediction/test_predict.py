import csv
import io
import json
import os
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from data_prep import DataError
from pipeline import Prediction, UserError
from pipeline.prediction import adaptation_cache
from pipeline.prediction.writers import write_csv
from pipeline.workflows.predict import predict_images
from tests.pipeline.prediction.models import assert_same_probabilities, run_predict, save_test_model
from tests.support import run_module

IMPORT_TRACE_ENV = {"PYTHONPROFILEIMPORTTIME": "1"}


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def get_imported_modules(stderr):
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines()}


@pytest.mark.integration
def test_command_prints_csv_without_importing_ray_or_mlflow(
    model, support, queries, classifier, tmp_path
):
    shutil.copytree(queries, tmp_path / "new")
    latin1_name = os.fsdecode(b"caf\xe9.png")
    shutil.copy(queries / "test_kind_0/20.png", tmp_path / latin1_name)
    arguments = [model, "new", "--support", support, latin1_name]

    process = run_module(
        "pipeline.predict", *arguments, cwd=tmp_path, env=IMPORT_TRACE_ENV | {"LC_ALL": "C"}
    )

    assert process.stdout.startswith("path,label,probability\nnew/test_kind_0/20.png,")
    rows, expected = (
        parse_csv(process.stdout),
        classifier.predict([queries, tmp_path / latin1_name]),
    )
    assert [row["label"] for row in rows] == [prediction.label for prediction in expected]
    assert [float(row["probability"]) for row in rows] == pytest.approx(
        [prediction.probability for prediction in expected], abs=1e-4
    )
    modules = get_imported_modules(process.stderr)
    assert "torch" in modules
    assert not modules & {"ray", "mlflow", "optuna", "pandas"}
    assert "test_kind_2), with 1 to 7 support images" in process.stderr
    assert "Calibration error" in process.stderr


@pytest.mark.integration
@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "image.png"],
        ["explain", "image.png", "--out", "figures"],
        ["evaluate", "--data", "missing"],
        ["export", "--onnx", "model.onnx"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_invalid_input_exits_before_importing_torch(arguments, model, queries, tmp_path):
    shutil.copy(queries / "test_kind_0/20.png", tmp_path / "image.png")
    command, *options = arguments
    process = run_module(
        f"pipeline.{command}", model, *options, cwd=tmp_path, env=IMPORT_TRACE_ENV, status=2
    )
    modules = get_imported_modules(process.stderr)
    assert f"pipeline.workflows.{command}" in modules
    assert "torch" not in modules
    assert process.stdout == ""


def test_csv_and_json_have_the_same_top_labels(model_with_support, queries):
    rows = parse_csv(run_predict(model_with_support, queries, top_k=2))
    objects = json.loads(run_predict(model_with_support, queries, top_k=2, as_json=True))
    assert len(rows) == 2 * len(objects) == 24
    assert [(row["path"], row["label"]) for row in rows] == [
        (prediction["path"], entry["label"])
        for prediction in objects
        for entry in prediction["top"]
    ]
    assert all(prediction["top"][0].items() < prediction.items() for prediction in objects)


@given(st.text("=+-@\t\r\n ;,\"'a1é", min_size=1))
@example("=HYPERLINK(A1)")
@example("a;=1+1")
def test_csv_escapes_spreadsheet_formulas(name):
    stream = io.StringIO()
    write_csv([Prediction(name, name, 1, {name: 1})], stream)
    (row,) = parse_csv(stream.getvalue())
    assert row["path"] == row["label"]
    assert row["label"].replace("'", "") == name.replace("'", "")
    for cell in row["label"].split(";"):
        assert not cell.lstrip().startswith(tuple("=+-@")) or float(cell) <= 0


def create_macos_archive(directory):
    system_files = [
        ".DS_Store",
        "test_kind_0/._0.png",
        "test_kind_1/Thumbs.db",
        "__MACOSX/a/._1.png",
    ]
    for name in system_files:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(b"\0\5\26\7")
    return shutil.make_archive(directory.with_name("a"), "zip", directory.parent, directory.name)


def add_text_file_and_rename_images(directory):
    (directory / "test_kind_0/notes.txt").write_text("taken in May")
    (directory / "test_kind_1/0.png").rename(directory / "test_kind_1/IMG 0 (copy).JPG")
    (directory / "test_kind_2/more").mkdir()
    (directory / "test_kind_2/6.png").rename(directory / "test_kind_2/more/6")
    return directory


def get_parent_directory(directory):
    return directory.parent


def create_label_table(directory):
    lines = ["File name;Label"]
    for index, path in enumerate(sorted(directory.glob("*/*"))):
        shutil.copy(path, directory.parent / f"{index}.png")
        lines.append(f"{index}.png;{path.parent.name}")
    (table := directory.parent / "labels.csv").write_text("\r\n".join(lines), "utf-8-sig")
    return table


@pytest.mark.parametrize(
    "convert_layout",
    [
        create_macos_archive,
        add_text_file_and_rename_images,
        get_parent_directory,
        create_label_table,
    ],
)
def test_support_layouts_are_equivalent(convert_layout, classifier, support, queries, tmp_path):
    source = convert_layout(shutil.copytree(support, tmp_path / "my photos"))
    actual = classifier.with_support(source)
    assert actual.classes == classifier.classes
    assert_same_probabilities(actual.probabilities(queries), classifier.probabilities(queries))


def test_unused_support_entries_are_reported(model, support, queries, tmp_path, caplog):
    directory = shutil.copytree(support, tmp_path / "support")
    (directory / "empty_class").mkdir()
    shutil.copy(directory / "test_kind_0/0.png", directory / "unlabeled.png")
    run_predict(model, queries, support=directory)

    for name in ("empty_class", "unlabeled.png"):
        assert name in caplog.text


def test_image_in_two_classes_is_excluded_from_both(model, support, queries, tmp_path, caplog):
    directory = shutil.copytree(support, tmp_path / "support")
    for name in ("test_kind_0", "test_kind_1"):
        shutil.copy(queries / "test_kind_2/20.png", directory / name / "conflict.png")
    output = run_predict(model, queries, support=directory)
    assert output == run_predict(model, queries, support=support)
    assert "test_kind_0/conflict.png" in caplog.text
    assert "test_kind_1/conflict.png" in caplog.text

    (directory / "test_kind_0/0.png").unlink()
    with pytest.raises(UserError, match="every image of test_kind_0 is also in another class"):
        run_predict(model, queries, support=directory)


def test_unreadable_query_raises_after_the_other_predictions(model_with_support, queries, tmp_path):
    (tmp_path / "truncated.jpg").write_bytes(b"\xff\xd8")
    stream = io.StringIO()
    with pytest.raises(UserError, match=r"truncated\.jpg.*--skip-unreadable"):
        predict_images(str(model_with_support), [str(tmp_path), str(queries)], stream, as_json=True)
    assert len(json.loads(stream.getvalue())) == 12


def test_skip_unreadable_logs_the_file(model_with_support, queries, tmp_path, caplog):
    (tmp_path / "truncated.jpg").write_bytes(b"\xff\xd8")
    output = run_predict(model_with_support, tmp_path, queries, skip_unreadable=True)
    assert len(parse_csv(output)) == 12
    assert "truncated.jpg" in caplog.text


@pytest.mark.integration
def test_adaptation_is_cached_until_its_inputs_change(
    model, support, queries, blobs, tmp_path, monkeypatch
):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(adaptation_cache, "MIN_SECONDS_TO_CACHE", 0)
    directory = shutil.copytree(support, tmp_path / "support")
    first_output = run_predict(model, queries, support=directory)
    with monkeypatch.context() as patch:
        patch.delattr("pipeline.prediction.classifier.compute_adaptation")
        assert run_predict(model, queries, support=directory) == first_output

    (entry,) = (tmp_path / "cache/tasks").iterdir()
    entry.write_text("corrupt")
    assert run_predict(model, queries, support=directory) == first_output

    (directory / "test_kind_2/0.png").rename(directory / "test_kind_1/9.png")
    assert run_predict(model, queries, support=directory) != first_output
    run_predict(save_test_model(blobs, tmp_path / "other", {"seed": 1}), queries, support=directory)
    assert len(list(entry.parent.iterdir())) == 3


def test_invalid_input_raises_with_its_cause(model, support, queries, tmp_path):
    corrupt_image = shutil.copytree(support, tmp_path / "corrupt_image")
    (corrupt_image / "test_kind_1/0.png").write_text("")
    corrupt_class = shutil.copytree(support, tmp_path / "corrupt_class")
    (corrupt_class / "test_kind_0/0.png").write_text("")
    (tmp_path / "empty").mkdir()
    for arguments, support_source, message in [
        ((model, queries), None, "Pass --support"),
        ((model, queries), "omniglot", "'omniglot' does not exist"),
        ((model, queries), support / "test_kind_2", "each class"),
        ((model, queries), corrupt_image, r"test_kind_1/0\.png.* in the support set"),
        ((model, queries), corrupt_class, "no readable image: test_kind_0"),
        ((model, queries), {"one": queries}, "only the class 'one'"),
        ((model, queries), {"one": queries, "two": []}, "no images: two"),
        ((model, tmp_path / "empty"), support, "contains no images"),
        ((model, tmp_path / "missing"), support, "does not exist"),
        ((model.parent, queries), support, "is not a model"),
    ]:
        with pytest.raises((UserError, DataError), match=message):
            run_predict(*arguments, support=support_source)
