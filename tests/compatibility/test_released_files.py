"""Files and user code from earlier releases still work. See README.md in this directory.

Use only commands, documented Python names and third-party libraries here.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import data_prep
from pipeline import load_model
from tests.compatibility.workspace import ARCHIVE_DIRECTORY, extract_archive

pytestmark = pytest.mark.integration

# These allow for another CPU type's rounding. README.md has the measured errors.
PROBABILITY_TOLERANCE = 1e-4
WEIGHT_TOLERANCE = 1e-3
ACCURACY_TOLERANCE = 0.5


@pytest.fixture(params=sorted(ARCHIVE_DIRECTORY.glob("*.tar.xz")), ids=lambda path: path.name)
def workspace(request, tmp_path):
    return extract_archive(request.param, tmp_path / "workspace")


@pytest.fixture
def expected(workspace):
    return workspace.read_json("expected/values.json")


@pytest.fixture
def mlflow_client(workspace, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    return MlflowClient(workspace.tracking_uri)


def assert_contains(actual, expected, tolerance=0.0, location="value"):
    """Compare JSON values. `actual` may have more keys, and floats may differ by `tolerance`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location} has no key {key!r}"
            assert_contains(actual[key], value, tolerance, f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=0, abs=tolerance), location
    else:
        assert actual == expected, location


def assert_same_weights(actual_model: Path, expected_model: Path):
    actual_weights = load_file(actual_model / "model.safetensors")
    expected_weights = load_file(expected_model / "model.safetensors")
    assert actual_weights.keys() == expected_weights.keys()
    for key, weights in expected_weights.items():
        np.testing.assert_allclose(
            actual_weights[key], weights, rtol=WEIGHT_TOLERANCE, atol=WEIGHT_TOLERANCE, err_msg=key
        )


def get_modification_times(directory: Path, pattern: str) -> dict[Path, int]:
    times = {path: path.stat().st_mtime_ns for path in directory.glob(pattern)}
    assert times, f"no file in {directory} matches {pattern}"
    return times


def get_mlflow_runs(client, run_directory: Path) -> dict:
    """Return the MLflow runs of the plan in `run_directory` by `plan.key`, which must be unique."""
    plan = json.loads((run_directory / "plan.json").read_bytes())
    experiment = client.get_experiment_by_name(plan["dataset"]["name"])
    runs = client.search_runs([experiment.experiment_id], f"tags.`plan.id` = '{plan['id']}'")
    runs_by_key = {run.data.tags["plan.key"]: run for run in runs}
    assert len(runs_by_key) == len(runs)
    return runs_by_key


def repeat_command(workspace, run: dict, *options: str) -> dict:
    """Run `run`'s command, require that it creates no run directory, and return result.json."""
    directories = set(workspace.directory.glob("runs/*"))
    workspace.run_python(*run["command"], *options)
    assert set(workspace.directory.glob("runs/*")) == directories
    return workspace.read_json(f"{run['directory']}/result.json")


def resume_run(workspace, expected, mlflow_client, name: str) -> dict:
    """Resume run `name`, compare it with the uninterrupted run, and return result.json."""
    directory = workspace.directory / expected["runs"][name]["directory"]
    earlier_runs = get_mlflow_runs(mlflow_client, directory)
    assert earlier_runs["parent"].info.status == "RUNNING"

    result = repeat_command(workspace, expected["runs"][name])

    assert_same_weights(directory / "best", workspace.directory / "expected" / name / "best")
    uninterrupted = workspace.read_json(f"expected/{name}/result.json")
    for key in ("protocol", "dataset", "test_looks"):
        assert_contains(result[key], uninterrupted[key], location=key)
    assert_contains(result["best"]["config"], uninterrupted["best"]["config"])
    for split in ("validation", "test"):
        accuracy = uninterrupted["best"][split]["accuracy"]
        assert result["best"][split]["accuracy"] == pytest.approx(accuracy, abs=ACCURACY_TOLERANCE)
    runs = get_mlflow_runs(mlflow_client, directory)
    assert {key: (run.info.run_id, run.info.status) for key, run in runs.items()} == {
        key: (run.info.run_id, "FINISHED") for key, run in earlier_runs.items()
    }
    return result


@pytest.mark.parametrize("name", ["patterns", "collection"])
def test_same_images_give_same_splits_and_fingerprint(workspace, name):
    """A run refuses to resume on a dataset with another fingerprint."""
    workspace.run_python("-m", "data_prep", f"images/{name}", "--out", "new-shards")

    released = workspace.read_json(f"shards/{name}/manifest.json")
    keys = ("fingerprint", "name", "size", "channels", "kind", "closed_set", "preprocessing")
    assert_contains(workspace.read_json("new-shards/manifest.json"), {k: released[k] for k in keys})
    rows = np.arange(sum(released["splits"]["train"]["classes"].values()))
    released_images, new_images = (
        data_prep.load(workspace.directory / path).split("train").take(rows)
        for path in (f"shards/{name}", "new-shards")
    )
    np.testing.assert_array_equal(released_images, new_images)


def test_saved_registered_and_exported_models_predict_same_probabilities(
    workspace, expected, monkeypatch, subtests
):
    monkeypatch.chdir(workspace.directory)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", workspace.tracking_uri)
    monkeypatch.syspath_prepend(Path(__file__).parent / "user_code")
    for name, model in expected["models"].items():
        with subtests.test(model=name):
            classifier = load_model(name, device="cpu")
            if model["support"]:
                classifier = classifier.with_support(model["support"])
            assert list(classifier.classes) == model["classes"]
            # In log space and relative to the range, since some models are nearly uniform and
            # others are saturated.
            log_probabilities = np.log(model["probabilities"])
            np.testing.assert_allclose(
                np.log(classifier.probabilities("images/queries")),
                log_probabilities,
                rtol=0,
                atol=PROBABILITY_TOLERANCE * np.ptp(log_probabilities) + 2e-6,
            )


@pytest.mark.parametrize(
    "packages",
    [
        "pipeline data_prep fsl_models search_spaces",
        "pipeline",
    ],
)
def test_exported_model_loads_through_mlflow_after_importing(workspace, expected, packages):
    predictions = workspace.run_script("serve.py", "exported/mlflow", *packages.split())
    assert_contains(predictions, expected["served"], PROBABILITY_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("predict", PROBABILITY_TOLERANCE), ("evaluate", ACCURACY_TOLERANCE)]
)
def test_command_prints_same_json(workspace, expected, name, tolerance):
    output = json.loads(workspace.run_python(*expected[name]["command"]))
    assert_contains(output, expected[name]["output"], tolerance)


def test_finished_training_is_found_in_default_directory(workspace, expected, mlflow_client):
    run = expected["runs"]["finished_training"]
    directory = workspace.directory / run["directory"]
    earlier_result = workspace.read_json(f"{run['directory']}/result.json")
    weight_files = get_modification_times(directory, "*/*.safetensors")
    version_count = len(mlflow_client.search_model_versions())

    assert_contains(repeat_command(workspace, run), earlier_result)

    assert get_modification_times(directory, "*/*.safetensors") == weight_files
    assert get_mlflow_runs(mlflow_client, directory)["parent"].info.status == "FINISHED"
    assert len(mlflow_client.search_model_versions()) == version_count


def test_finished_search_extends_from_its_plan(workspace, expected, mlflow_client):
    run = expected["runs"]["finished_search"]
    directory = workspace.directory / run["directory"]
    earlier_result = workspace.read_json(f"{run['directory']}/result.json")
    earlier_runs = get_mlflow_runs(mlflow_client, directory)
    pretrained_files = get_modification_times(directory, "pretrained/*")
    checkpoint = get_modification_times(directory, "checkpoints/trial-0-seed-0.pt")

    space_option = f"--space={run['directory']}/plan.json"
    result = repeat_command(workspace, run, space_option, "--trials=4")

    assert_contains(result["trials"][:3], earlier_result["trials"])
    assert [trial["state"] for trial in result["trials"][3:]] in (["complete"], ["stopped"])
    assert result["test_looks"] == earlier_result["test_looks"] + 1
    assert_contains(
        result["reference"]["test"], earlier_result["reference"]["test"], ACCURACY_TOLERANCE
    )
    assert get_modification_times(directory, "pretrained/*") == pretrained_files
    assert get_modification_times(directory, "checkpoints/trial-0-seed-0.pt") == checkpoint
    runs = get_mlflow_runs(mlflow_client, directory)
    assert runs.keys() == earlier_runs.keys() | {"3"}
    for key, earlier_run in earlier_runs.items():
        assert runs[key].info.run_id == earlier_run.info.run_id
    # MLflow rejects a changed parameter, and the command then still exits 0.
    assert runs["parent"].info.status == "FINISHED"
    assert len(mlflow_client.get_metric_history(runs["parent"].info.run_id, "test_accuracy")) == 2


def test_interrupted_search_resumes_and_becomes_champion(workspace, expected, mlflow_client):
    directory = workspace.directory / expected["runs"]["interrupted_search"]["directory"]
    pretrained_files = get_modification_times(directory, "pretrained/*")

    result = resume_run(workspace, expected, mlflow_client, "interrupted_search")

    assert result["best"]["number"] == 1
    start_episodes = [[start["episode"] for start in t["starts"]] for t in result["trials"]]
    assert start_episodes == [[0], [0, 10]]
    assert get_modification_times(directory, "pretrained/*") == pretrained_files
    # The alias moves only if the stored champion's validation record is still comparable.
    champion = mlflow_client.get_model_version_by_alias("patterns-3way-2shot", "champion")
    assert champion.run_id == get_mlflow_runs(mlflow_client, directory)["parent"].info.run_id
    assert int(champion.version) == 2


def test_interrupted_pretraining_resumes(workspace, expected, mlflow_client):
    """The fixture started from negated weights, so a restart would give other weights."""
    resume_run(workspace, expected, mlflow_client, "interrupted_pretraining")


def test_interrupted_closed_set_training_resumes(workspace, expected, mlflow_client):
    directory = workspace.directory / expected["runs"]["interrupted_closed_set"]["directory"]
    checkpoint_time = (directory / "checkpoints/trial-0-seed-0.pt").stat().st_mtime

    result = resume_run(workspace, expected, mlflow_client, "interrupted_closed_set")

    # Times in the archive are rounded down to seconds.
    is_restored = [report["time"] < checkpoint_time + 1 for report in result["reports"]]
    assert is_restored == [True, True, True, False, False]
    # best/ is trained again on all images, so only the losses depend on the checkpoint.
    reports = workspace.read_json("expected/interrupted_closed_set/result.json")["reports"]
    assert [report["metrics"]["train_loss"] for report in result["reports"]] == pytest.approx(
        [report["metrics"]["train_loss"] for report in reports], rel=WEIGHT_TOLERANCE
    )


def test_user_script_gives_same_results(workspace, expected):
    weight_files = get_modification_times(workspace.directory, "runs/*/*/*.safetensors")

    results = workspace.run_script("script.py", json.dumps(expected["overrides"]))

    assert_contains(results, expected["script"], PROBABILITY_TOLERANCE)
    assert get_modification_times(workspace.directory, "runs/*/*/*.safetensors") == weight_files


def test_user_plugin_trains(workspace, expected):
    run = expected["runs"]["plugin_training"]

    workspace.run_python(*run["command"])

    metrics = workspace.read_json(f"{run['directory']}/result.json")["reports"][-1]["metrics"]
    assert metrics["train_loss"] > 1000
    assert [value for name, value in metrics.items() if name.startswith("class_count")] == [3]
    weights = load_file(workspace.directory / run["directory"] / "best/model.safetensors")
    assert (weights["heads.0.channel_weights"] != 1).all()
