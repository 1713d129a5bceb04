"""A closed-set search that selects on all photos, and what it reports about them."""

import csv
import io
import json
import shutil

import numpy as np
import pytest

from fsl_models.backbones.timm_model import TimmBackbone
from pipeline import UserError, load_model
from pipeline.reporting import html_report
from pipeline.schemas.support_set import load_stored_support
from tests.pipeline.reporting.report_parser import ParsedReport, render_and_parse
from tests.pipeline.reporting.searches import (
    SPACE_YAML,
    TrialSpec,
    create_inputs,
    run_search_in_process,
)
from tests.support import ROOT, write_image_collection
from tests.timm_networks import save_network

pytestmark = pytest.mark.integration

FORMULA_CLASS = "=kind <b>2"
MISLABELED = {"kind 1/wrong 0.png": "kind 0", f"{FORMULA_CLASS}/wrong 1.png": "kind 1"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    directory = write_image_collection(tmp_path_factory.mktemp("review") / "photos", [12] * 4)
    (directory / "kind 2").rename(directory / FORMULA_CLASS)
    for path, true_class in MISLABELED.items():
        (directory / true_class / "0.png").rename(directory / path)
    return directory


@pytest.fixture(scope="module")
def space_yaml(photos):
    name, _ = save_network(photos.parent / "network", "test_resnet")
    reference = {"model.backbone": name, "model.frozen": True, "model.head": "lda"}
    search = {"model.input_size": {"choice": [32, 64]}, "model.shrinkage": {"log": [0.1, 10]}}
    return json.dumps({"reference": reference | {"model.input_size": 32}, "search": search})


@pytest.fixture(scope="module")
def search(photos, space_yaml):
    specs = [TrialSpec(values) for values in ({}, {"model.input_size": 64}, {"model.shrinkage": 9})]
    return run_search_in_process(create_inputs(photos.parent, photos, space_yaml), specs)


def read_suspects(search):
    return list(csv.DictReader(io.StringIO(search.run.directory.suspect_labels_file.read_text())))


def test_all_photos_select_the_winner_and_are_scored_in_nested_folds(search):
    best = search.result["best"]
    assert (best["validation"]["images"], best["test"]["images"]) == (48, 48)
    assert len(best["trials_by_fold"]) == 8
    losses = [finalist["log_loss"] for finalist in search.result["finalists"]]
    assert losses == sorted(set(losses))
    for text in (search.format_summary(), ParsedReport(search.report_html).text):
        assert "4 classes, 48 held-out photos in 8 nested folds" in text
        # The suggested commands repeat the search's own --set arguments.
        for override in search.inputs.request.overrides:
            text = text.replace(f"--set {override}", "")
        assert "episode" not in text and "pre-training" not in text


def test_planted_labels_are_the_most_suspect(search, photos):
    rows = read_suspects(search)
    assert list(rows[0]) == ["path", "label", "predicted", "score"]
    expected = {str(photos / path): true_class for path, true_class in MISLABELED.items()}
    assert {row["path"]: row["predicted"] for row in rows[:2]} == expected
    assert {row["label"] for row in rows[:2]} == {"kind 1", f"'{FORMULA_CLASS}"}
    scores = [float(row["score"]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert f"{len(rows)} to check" in search.format_summary()


def test_report_shows_suspect_photos_only_if_it_includes_images(search):
    report = ParsedReport(search.report_html)
    assert set(MISLABELED) <= {attributes.get("alt") for _, attributes in report.tags}
    assert "<b>2" not in search.report_html
    arguments = search.inputs, search.run.plan.space, search.result, search.trials
    page = html_report.render_report(*arguments, include_images=False)
    assert "Labeled <b>kind 1</b>, predicted <b>kind 0</b>" in page
    for content in (page, json.dumps(search.result)):
        assert "image/jpeg" not in content
        assert "wrong 0" not in content


def test_report_has_the_confusion_matrix_recalls_and_curves(search, monkeypatch):
    report = ParsedReport(search.report_html)
    rows = [report.find_row(f"{number}. ") for number in range(1, 5)]
    matrix = np.array([[int(cell or 0) for cell in row[:4]] for row in rows])
    assert matrix.sum(1).tolist() == [13, 11, 12, 12]
    recalls = 100 * matrix.diagonal() / matrix.sum(1)
    assert [row[4] for row in rows] == [f"{recall:.0f}%" for recall in recalls]
    assert recalls.mean() == pytest.approx(search.result["best"]["test"]["balanced_accuracy"])
    assert "photos per class" in report.charts["shot-curve"]
    assert "milliseconds per image" in report.charts["speed"]

    monkeypatch.setattr(html_report, "_MAX_MATRIX_CLASSES", 3)
    recall, photo_count, confusions = render_and_parse(search).find_row("kind 1")
    assert (recall, photo_count) == (f"{recalls[2]:.0f}%", "12")
    assert "kind 0 (1)" in confusions


def test_saved_model_uses_the_out_of_fold_rejection_threshold(search):
    directory = search.run.directory.best_model_directory
    threshold = load_stored_support(directory).rejection_threshold
    assert 0 < threshold < 1
    assert load_model(directory).without_images().get_rejection_rule().threshold == threshold


def test_repeated_search_computes_features_only_for_added_photos(
    search, photos, space_yaml, tmp_path, monkeypatch
):
    extended = shutil.copytree(photos, tmp_path / "photos")
    write_image_collection(tmp_path / "more", [5], contrast=20)
    (tmp_path / "more/kind 0").rename(extended / "new class")
    batch_sizes, compute_features = [], TimmBackbone.compute_features

    def record_batch(backbone, images, layer_count):
        # The prediction time is measured on zeros.
        batch_sizes.append(len(images) if images.any() else 0)
        return compute_features(backbone, images, layer_count)

    monkeypatch.setattr(TimmBackbone, "compute_features", record_batch)
    inputs = create_inputs(tmp_path, extended, space_yaml, {"model.input_size": 32})
    assert run_search_in_process(inputs, [TrialSpec({})]).result["best"]["test"]["images"] == 53
    assert sum(batch_sizes) == 5


def test_trained_model_reviews_both_halves(photos, tmp_path):
    inputs = create_inputs(tmp_path, photos, SPACE_YAML, {"train.episodes": 2, "eval.folds": 2})
    search = run_search_in_process(inputs, [TrialSpec({})])
    assert search.result["best"]["test"]["images"] == 23
    assert {str(photos / path) for path in MISLABELED} <= {r["path"] for r in read_suspects(search)}
    assert "would need a new training" in search.report_html


@pytest.mark.slow
def test_finetune_space_compares_tuned_norms_with_the_frozen_backbone(photos, tmp_path):
    name, _ = save_network(tmp_path / "network", "test_vit")
    overrides = {"model.backbone": name, "model.input_size": 32, "train.episodes": 2}
    space_yaml = (ROOT / "search_spaces/finetune.yaml").read_text()
    inputs = create_inputs(tmp_path, photos, space_yaml, overrides | {"eval.folds": 2})
    search = run_search_in_process(inputs, [TrialSpec({}), TrialSpec({"model.frozen": False})])
    assert [trial["episodes"] for trial in search.result["trials"]] == [0, 2]
    assert load_model(search.run.directory.best_model_directory).predict(photos / "kind 0")


@pytest.mark.parametrize(
    ("overrides", "message"), [({}, "not trained"), ({"eval.folds": 2}, "at least 3 folds")]
)
def test_impossible_nested_selection_raises(overrides, message, photos, tmp_path):
    with pytest.raises(UserError, match=message):
        create_inputs(tmp_path, photos, SPACE_YAML, overrides | {"eval.selection": "nested"})
