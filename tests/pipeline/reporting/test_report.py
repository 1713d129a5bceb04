"""The HTML report, the console summary and the MLflow description of real searches."""

import copy
import html
import io
import shlex
from dataclasses import replace

import numpy as np
import optuna
import pytest
from PIL import Image

import data_prep
from pipeline import explain, predict
from pipeline.cli import create_request, create_run_parser
from pipeline.planning.inputs import resolve_inputs
from pipeline.reporting.console import format_trial_line
from pipeline.reporting.formatting import format_difference, format_score
from pipeline.reporting.html_report import render_report
from pipeline.reporting.markdown import format_run_description
from pipeline.reporting.published_results import get_comparable_results
from pipeline.reporting.suggested_commands import build_next_commands, build_train_command
from pipeline.schemas.config import Config
from pipeline.schemas.trial import TrialRecord, TrialState
from pipeline.workflows.evaluate import evaluate_model
from tests.pipeline.reporting.report_parser import ParsedReport, decode_data_uri, render_and_parse
from tests.pipeline.reporting.searches import (
    MARKUP,
    SPACE_YAML,
    TrialSpec,
    copy_as_benchmark,
    create_inputs,
    run_search_in_process,
)
from tests.support import write_image_collection

pytestmark = pytest.mark.integration

CHART_IDS = {"progress", "curves", "importance", "prototypes", "layers"}


def add_synthetic_trials(search, total_count):
    """Return the search's trials, and random ones whose score depends only on train.lr."""
    trials, rng = copy.deepcopy(search.trials), np.random.default_rng(0)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for number in range(len(trials), total_count):
        config = Config.from_values(search.run.plan.space.sample(study.ask()))
        accuracy = 40 + np.log10(config.train.lr) + rng.normal(0, 0.1)
        validations = [
            replace(record, score=accuracy, metrics={"val_accuracy": accuracy})
            for record in search.trials[0].validations
        ]
        trials.append(TrialRecord(number, config, TrialState.COMPLETE, validations=validations))
    return trials


def test_report_shows_the_values_of_the_result(small_search):
    report, result = ParsedReport(small_search.report_html), small_search.result
    best = result["best"]
    for label, entry in (("Winner, ", best), ("Reference, ", result["reference"])):
        half_widths = [f"±{entry['test'][key]:.2f}" for key in ("ci95", "class_ci95")]
        assert report.find_row(label) == [f"{entry['test']['accuracy']:.2f}%", *half_widths]
    assert report.find_row("Paired difference")[0] == f"{result['difference']['mean']:+.2f}"
    scores_by_shot = [
        f"{score['accuracy']:.2f} ±{score['ci95']:.2f}"
        for score in (best["other_shot"], best["test"])
    ]
    assert ["Winner", *scores_by_shot] in report.rows
    assert {"0.25", "0.75", "block 3", "block 4"} <= set(report.charts["layers"])
    assert set(report.charts) == CHART_IDS - {"importance"}
    assert build_train_command(small_search.inputs, result) in report.text
    assert "held-out classes" in report.text
    assert "held-out classes" in small_search.format_summary()


def test_leaderboard_shows_states_and_omits_inactive_keys(small_search):
    report = ParsedReport(small_search.report_html)
    rows = report.get_trial_rows()
    assert rows[0][0] == f"{small_search.result['best']['number']} (winner)"
    assert [row[1] for row in rows] == [*["complete"] * 3, "stopped", "failed"]
    failed_trial_score = rows[-1][4]
    assert failed_trial_score == ""
    assert report.find_row("0 (reference)")[-2] == "\N{EN DASH}"
    lines = [
        format_trial_line(trial, small_search.inputs.space, "") for trial in small_search.trials
    ]
    assert ["layer_weights" in line for line in lines] == [False, True, True, False, False]


def test_thumbnails_show_the_misclassified_images(small_search):
    confusion = small_search.result["best"]["confusions"][0]
    split = small_search.inputs.dataset.split("test")
    thumbnails = [
        attributes
        for tag, attributes in ParsedReport(small_search.report_html).tags
        if tag == "img" and "title" in attributes
    ]
    pixels = np.asarray(Image.open(io.BytesIO(decode_data_uri(thumbnails[0]["src"]))), float)
    distances = np.abs(split.take(np.arange(len(split))) - pixels).mean((1, 2, 3))
    assert distances.argmin() == confusion["rows"][0]
    assert confusion["true"] in thumbnails[0]["title"]
    assert confusion["predicted"] in thumbnails[len(confusion["rows"][:3])]["title"]


def test_report_is_self_contained_and_escapes_user_text(small_search):
    report = ParsedReport(small_search.report_html)
    assert not {"script", "link", "a", "i", "u", "iframe"} & {tag for tag, _ in report.tags}
    for _, attributes in report.tags:
        assert attributes.get("src", "data:").startswith("data:")
        assert not [name for name in attributes if name.startswith("on")]
    for text in (MARKUP, '<b onclick="x()">kind', "<i>my *blobs* "):
        assert text in report.text


@pytest.mark.parametrize(
    ("verdict", "expected_text"),
    [
        ("within_noise", "within noise"),
        ("better", "a significant gain"),
        ("worse", "keep the reference"),
        ("unconfirmed", "one training seed"),
        ("too_few_classes", "too few classes"),
    ],
)
def test_description_starts_with_the_verdict(small_search, verdict, expected_text):
    result = copy.deepcopy(small_search.result)
    result["difference"]["verdict"] = verdict
    description = format_run_description(result, small_search.inputs.space)
    assert expected_text in description.splitlines()[0]


def test_published_results_require_the_same_task(small_search):
    report = render_and_parse(small_search, *copy_as_benchmark(small_search, "miniimagenet"))
    assert report.find_row("LMPNet, Conv-4") == ["49.87", "68.81"]
    assert "Pattern Recognition, 2021" in report.text
    assert "trained for 18 episodes" in report.text
    for dataset_name in ("miniimagenet-resplit", "miniimagenet-incomplete", "cub200_2011"):
        assert get_comparable_results(copy_as_benchmark(small_search, dataset_name)[0]) == []
    for overrides in ({"data.size": 128}, {"model.backbone": "timm/resnet18"}):
        result, _ = copy_as_benchmark(small_search, "stanford_cars")
        assert get_comparable_results(result)
        result["best"]["config"] |= overrides
        assert get_comparable_results(result) == []


def test_published_results_on_larger_images_state_their_size(small_search):
    result, trials = copy_as_benchmark(small_search, "miniimagenet")
    result["best"]["config"] |= {"data.size": 56}
    report = render_and_parse(small_search, result, trials)
    assert report.find_row("LMPNet, Conv-4, at 84 px") == ["49.87", "68.81"]
    assert "at 56 px" in report.text


def test_contaminated_score_is_marked_and_not_compared_with_papers(small_search):
    result, trials = copy_as_benchmark(small_search, "miniimagenet", "timm/resnet18")
    report, best = render_and_parse(small_search, result, trials), result["best"]
    assert best["contaminated"] in report.text
    assert "68.81" not in report.text
    assert "Pattern Recognition" not in report.text
    marked_rows = [row[0].split()[0] for row in report.rows if "contaminated" in row[0]]
    assert marked_rows == ["Winner,", "Winner", str(best["number"])]
    description = html.unescape(format_run_description(result, small_search.inputs.space))
    for text in (small_search.format_summary(result), description):
        assert best["contaminated"] in text
        assert f"{format_score(best['test'])} [contaminated]" in text


def test_report_of_a_resumed_search_with_several_seeds(small_search):
    result = copy.deepcopy(small_search.result) | {"final_seeds": 2, "test_looks": 2, "seconds": 0}
    result["best"]["test_by_seed"], result["difference"]["seed_ci95"] = [61.25, 63.5], 4.5
    report = render_and_parse(small_search, result)
    assert report.find_row("Paired difference, mean over seeds")[-1] == "±4.50"
    for expected_text in ("61.25, 63.5", "scored 2 times", "this resumed search"):
        assert expected_text in report.text


@pytest.mark.parametrize(
    ("temperature", "expected_text"), [(1.0, "does not apply it"), (2.0, "After calibration")]
)
def test_report_states_whether_calibration_is_applied(small_search, temperature, expected_text):
    result = copy.deepcopy(small_search.result)
    result["best"]["calibration"]["temperature"] = temperature
    assert expected_text in render_and_parse(small_search, result).text


def test_diverged_reference_is_reported(small_search):
    result, trials = copy.deepcopy((small_search.result, small_search.trials))
    trials[0] = replace(trials[0], state=TrialState.DIVERGED, reason="not finite", validations=[])
    result["finalists"] = [
        finalist | {"difference": None} for finalist in result["finalists"] if finalist["number"]
    ]
    result |= {"reference": None, "difference": None}
    report = render_and_parse(small_search, result, trials)
    for text in (report.text, small_search.format_summary(result)):
        assert "The reference produced no model" in text


@pytest.mark.parametrize("trial_count", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_report_lists_every_trial_of_a_large_search(small_search, trial_count):
    trials, space = add_synthetic_trials(small_search, trial_count), small_search.run.plan.space
    source = render_report(small_search.inputs, space, small_search.result, trials)
    report = ParsedReport(source)
    assert set(report.charts) == CHART_IDS
    assert space.parameters.keys() & set(report.charts["importance"]) == {"train.lr"}
    assert len(report.get_trial_rows()) == trial_count
    assert len(source) < 2_000_000


def test_report_states_that_no_key_is_significant(small_search):
    trials = add_synthetic_trials(small_search, 20)
    for trial in trials:
        trial.validations[:] = trials[0].validations
    report = render_and_parse(small_search, trials=trials)
    assert "importance" not in report.charts
    assert "No key has a statistically significant effect" in report.text


def test_grid_shows_every_point_with_its_paired_interval(blobs, tmp_path):
    space_yaml = "format_version: 1\ngrid: {model.prototypes: [50, 1, 4]}"
    inputs = create_inputs(tmp_path, blobs.path, space_yaml, {"train.episodes": 2})
    specs = [TrialSpec({"model.prototypes": count}) for count in (50, 1, 4)]
    search = run_search_in_process(inputs, specs)
    report, summary = ParsedReport(search.report_html), search.format_summary()
    assert "differences" in report.charts
    rows = {int(row[0].split()[0]): row for row in report.get_trial_rows()}
    finalists = {finalist["number"]: finalist for finalist in search.result["finalists"]}
    for number in (1, 2):
        difference = finalists[number]["difference"]
        expected_text = f"{difference['mean']:+.2f} ±{difference['class_ci95']:.2f}"
        assert rows[number][2:4] == [f"{finalists[number]['score']:.2f}", expected_text]
        assert expected_text in summary
        point = finalists[number]["point"]
        test_cells = [f"{point['test']['accuracy']:.2f}", format_difference(point["difference"])]
        assert rows[number][4:6] == test_cells and all(cell in summary for cell in test_cells)
        label = f"prototypes={specs[number].overrides['model.prototypes']}"
        assert {label, f"{label} (winner)"} & set(report.charts["differences"])
    for finalist in finalists.values():
        model_directory = inputs.request.output_directory / finalist["point"]["model"]
        score = evaluate_model(model_directory, blobs.path)
        assert score["accuracy"] == finalist["point"]["test"]["accuracy"]
    assert "--final-seeds=3" in summary
    assert "--trials" not in summary


def test_closed_set_with_a_single_trial(tmp_path):
    source = write_image_collection(tmp_path / "photos", [24] * 4)
    dataset = data_prep.prepare(source, tmp_path / "shards", size=16)
    overrides = {"train.episodes": 1, "eval.folds": 2}
    inputs = create_inputs(tmp_path, dataset.path, SPACE_YAML, overrides)
    search = run_search_in_process(inputs, [TrialSpec({})])
    report, summary = ParsedReport(search.report_html), search.format_summary()
    train_command = build_train_command(inputs, search.result)
    for text in (report.text, summary, format_run_description(search.result, inputs.space)):
        assert "closed set (4 classes, 48 held-out photos in 2 folds)" in text
        assert "nothing to compare" in text
        assert "balanced accuracy" in text
        assert "test classes" not in text
        assert "episode" not in text.replace(train_command, "").partition("Next:")[0]
        assert "-shot" not in text
    test_score = search.result["best"]["test"]
    assert report.find_row("Winner, ") == [
        f"{test_score['balanced_accuracy']:.2f}%",
        "{:.2f} to {:.2f}".format(*test_score["interval"]),
    ]
    assert "pipeline.predict" in summary
    assert "--support" not in summary
    assert "pipeline.evaluate" not in summary
    train_arguments = shlex.split(train_command)[3:]
    request = create_request("train", create_run_parser("train", None).parse_args(train_arguments))
    assert resolve_inputs(request).space.reference == search.result["best"]["config"]


def test_summary_warns_if_a_stored_run_ignored_near_duplicates(tmp_path):
    source = write_image_collection(tmp_path / "photos", [6] * 2)
    Image.open(source / "kind 0/0.png").save(source / "kind 0/0 copy.jpg", quality=95)
    inputs = create_inputs(tmp_path, source, SPACE_YAML, {"train.episodes": 0})
    search = run_search_in_process(inputs, [TrialSpec({})])
    assert "near-duplicates" not in search.format_summary()
    del search.result["best"]["config"]["eval.group_duplicates"]
    assert "near-duplicates" in search.format_summary()


def test_suggested_commands_are_accepted_by_their_parsers(small_search):
    output_directory = small_search.run.directory.path
    commands = build_next_commands(small_search.inputs, output_directory, small_search.result)
    arguments = {shlex.split(line)[2]: shlex.split(line)[3:] for line in commands.values()}
    for module in (predict, explain):
        options = module.create_argument_parser().parse_intermixed_args(arguments[module.__name__])
        assert options.model == str(output_directory / "best")
        assert options.support
    assert str(small_search.inputs.dataset.path) in arguments["pipeline.evaluate"]


def test_suggested_commands_on_a_cluster_quote_the_cluster_file(small_search, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CLUSTER_FILE", "my cluster.yaml")
    lines = small_search.format_summary().partition("Next:")[2].splitlines()
    assert [shlex.split(line)[-2:] for line in lines if line and "#" not in line] == [
        [action, "my cluster.yaml"] for action in ("ui", "fetch", "down")
    ]


def test_train_command_omits_credentials(small_search):
    request = replace(small_search.inputs.request, data="s3://id:secret@bucket/shards")
    inputs = replace(small_search.inputs, request=request)
    assert "--data s3://bucket/shards " in build_train_command(inputs, small_search.result)
