"""A logged search, read back through MLflow's client and in headless Chromium."""

import math
import re
import shutil
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from pipeline.reporting import formatting
from pipeline.schemas.trial import TrialState
from pipeline.tracking.tracker import Tracker
from tests.pipeline.mlflow_store import find_free_port, read_runs, run_server
from tests.pipeline.reporting.searches import MARKUP, copy_as_benchmark
from tests.pipeline.tracking.helpers import log_search, use_store
from tests.requirements import require_program
from tests.support import run_module

pytestmark = pytest.mark.integration

LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def read_runs_by_key(directory):
    return {run.data.tags["plan.key"]: run for run in read_runs(directory)[1]}


@pytest.fixture(scope="module")
def store(search, empty_database, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mlflow")
    shutil.copy(empty_database, directory)
    with use_store(directory):
        url = log_search(search)
    client, runs = read_runs(directory)[0], read_runs_by_key(directory)
    return SimpleNamespace(directory=directory, url=url, client=client, runs=runs)


def test_contaminated_runs_are_named_and_tagged(search, project):
    result, trials = copy_as_benchmark(search, "miniimagenet", "timm/resnet18")
    run = replace(search.run, plan=replace(search.run.plan, dataset=result["dataset"]))
    log_search(search._replace(run=run, trials=trials, result=result))

    runs, expected = read_runs_by_key(project), {"parent", str(result["best"]["number"])}
    assert {key for key, run in runs.items() if "contaminated" in run.info.run_name} == expected
    assert {key for key, run in runs.items() if "contaminated" in run.data.tags} == expected


def test_runs_have_descriptive_names_statuses_and_the_dataset(store, search):
    names = {key: run.info.run_name for key, run in store.runs.items()}
    winner, gain = search.result["best"]["number"], search.result["difference"]["mean"]
    assert names["parent"].startswith(f"space search (out): {gain:+.2f}, ")
    assert names["0"] == "trial 0 (reference) prototypes=4 layers=1 lr=1e-07"
    assert names[str(winner)].startswith(f"trial {winner} (winner) prototypes=4 layers=2")
    assert names["3"].startswith("trial 3 (stopped)") and names["4"].startswith("trial 4 (failed)")
    assert [store.runs[key].info.status for key in "034"] == ["FINISHED", "FINISHED", "FAILED"]
    for run in store.runs.values():
        (dataset_input,) = run.inputs.dataset_inputs
        assert dataset_input.dataset.digest == search.inputs.dataset.fingerprint[:32]


def test_metrics_match_the_result_and_a_failed_trial_sorts_last(store, search):
    result, parent = search.result, store.runs["parent"]
    assert parent.data.metrics["test_gain"] == round(result["difference"]["mean"], 2)
    one_shot_accuracy = result["best"]["other_shot"]["accuracy"]
    assert parent.data.metrics["test_accuracy_1shot"] == round(one_shot_accuracy, 2)
    sorted_runs = store.client.search_runs(
        [parent.info.experiment_id], "tags.trial != ''", order_by=["metrics.score DESC"]
    )
    *scores, failed_score = [run.data.metrics["score"] for run in sorted_runs]
    assert scores == sorted((round(trial.score, 2) for trial in search.trials[:4]), reverse=True)
    assert math.isnan(failed_score)


def test_closed_set_is_described_in_images_and_folds(closed_set_search, project):
    log_search(closed_set_search)
    client, parent = read_runs(project)[0], read_runs_by_key(project)["parent"]
    assert "32 photos in 4 folds" in parent.info.run_name
    description = parent.data.tags["mlflow.note.content"]
    assert "16 held-out photos in 4 folds" in description
    assert not re.search(r"episode|-shot|-way", description)
    score = closed_set_search.result["best"]["test"]
    for metric in ("accuracy", "balanced_accuracy"):
        assert parent.data.metrics[f"test_{metric}"] == round(score[metric], 2)
    (view,) = client.get_experiment(parent.info.experiment_id).tags.values()
    assert "test_balanced_accuracy" in view


@pytest.mark.parametrize(
    ("error", "parent_status"), [(KeyboardInterrupt(), "KILLED"), (OSError("no space"), "FAILED")]
)
def test_an_exception_leaves_no_run_running(search, project, error, parent_status):
    running_trial = replace(search.trials[0], state=TrialState.RUNNING)
    with pytest.raises(type(error)), Tracker(search.run) as tracker:
        tracker.log_trial(running_trial)
        raise error
    statuses = {key: run.info.status for key, run in read_runs_by_key(project).items()}
    assert statuses == {"parent": parent_status, "0": "KILLED"}


def test_ui_rejects_a_missing_store_and_a_port_in_use(store, tmp_path):
    process = run_module("pipeline.ui", "--port", find_free_port(), cwd=tmp_path, status=2)
    assert "mlflow.db does not exist" in process.stderr and not any(tmp_path.iterdir())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = run_module(
            "pipeline.ui", "--quiet", "--port", port, cwd=store.directory, status=2
        )
    assert f"port {port} is in use" in process.stderr and process.stdout == ""


def test_printed_url_shows_the_trials_and_the_report(store, search):
    chromium, port, result = require_program("chromium"), find_free_port(), search.result
    expect.set_options(timeout=60_000)
    with run_server("pipeline.ui", port=port, cwd=store.directory) as ui, sync_playwright() as api:
        url = next(line.strip() for line in ui.stdout if "http://" in line)
        assert url == store.url.replace(":5000/", f":{port}/")
        browser = api.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.goto(url)
        ranked_runs = sorted(store.runs.values(), key=lambda run: run.data.metrics["rank"])
        names = [run.info.run_name for run in ranked_runs]
        assert "search" in names[0] and "(winner)" in names[1] and "(failed)" in names[-1]
        for row_index, name in enumerate(names):
            expect(page.locator(f"[row-index='{row_index}']").get_by_text(name)).to_be_visible()
        for key in result["searched"]:
            expect(page.get_by_role("columnheader", name=key).first).to_be_in_viewport(ratio=0.99)

        headline = formatting.format_headline(result)
        page.get_by_role("link", name=names[0]).click()
        expect(page.get_by_text(headline)).to_be_visible()
        expect(page.get_by_text(f"Ran space on {result['dataset']['name']}")).to_be_visible()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("report.html", exact=True).click()
        report = page.frame_locator("iframe")
        expect(report.get_by_role("heading", name=headline)).to_be_visible()
        decoded_count = report.locator("img").evaluate_all(
            "images => Promise.all(images.map(image => image.decode())).then(all => all.length)"
        )
        assert decoded_count == search.report_html.count("<img ") > 0

        page.goto(url.partition("/runs?")[0] + f"/runs/{store.runs['4'].info.run_id}")
        expect(page.get_by_text(f"Failed: {MARKUP}", exact=True)).to_be_visible()
