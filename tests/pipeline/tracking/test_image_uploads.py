"""No image reaches a remote store without `--upload-images`."""

import base64
import re
from dataclasses import replace

import numpy as np
import pytest
from mlflow import MlflowClient

from pipeline import load_model
from pipeline.cli import create_request, create_run_parser
from pipeline.tracking.artifacts import is_local_destination
from tests.pipeline.mlflow_store import find_free_port, run_server
from tests.pipeline.tracking.helpers import log_search, use_store

pytestmark = pytest.mark.integration

THUMBNAIL_PATTERN = re.compile(r"data:image/jpeg;base64,([^\"]+)")


def find_files_with_images(directory, search):
    """Return the names of the files that contain a dataset image or a thumbnail in any form."""
    split = search.inputs.dataset.split("train")
    images = split.take(np.arange(len(split)))
    thumbnails = THUMBNAIL_PATTERN.findall(search.report_html)
    assert thumbnails
    needles = [image.tobytes() for image in (*images, *images.transpose(0, 3, 1, 2))]
    needles += [text.encode() for text in thumbnails] + list(map(base64.b64decode, thumbnails))
    needles += [path.read_bytes() for path in search.run.directory.path.parent.rglob("*.png")]
    contents = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return sorted(
        path.name for path, content in contents.items() if any(n in content for n in needles)
    )


def pass_upload_images(search):
    arguments = create_run_parser("search", None).parse_args(["--space=x", "--upload-images"])
    upload_images = create_request("search", arguments).upload_images
    request = replace(search.inputs.request, upload_images=upload_images)
    return search._replace(run=replace(search.run, inputs=replace(search.inputs, request=request)))


def test_server_stores_images_only_on_request(closed_set_search, project, tmp_path, monkeypatch):
    search, port = closed_set_search, find_free_port()
    photos = search.inputs.request.data
    expected = load_model(search.run.directory.best_model_directory).probabilities(photos)
    with (
        run_server("mlflow", "server", "--workers", 1, port=port, cwd=project),
        use_store(tmp_path),
    ):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        log_search(search)
        (report,) = project.glob("mlartifacts/*/*/artifacts/report.html")
        assert "Most confused classes" in report.read_text()
        assert find_files_with_images(project, search) == []
        logged_models = list(project.glob("mlartifacts/**/best"))
        assert len(logged_models) == 2
        for model in ("models:/photos@champion", *logged_models):
            np.testing.assert_allclose(load_model(model).probabilities(photos), expected, atol=1e-5)

        log_search(pass_upload_images(search))
        expected_names = ["report.html", "support.safetensors", "support.safetensors"]
        assert find_files_with_images(project, search) == expected_names

        log_search(search)
        assert find_files_with_images(project, search) == []
        assert len(MlflowClient().search_model_versions()) == 1


def test_local_store_has_images_in_artifacts_but_not_in_the_registry(closed_set_search, project):
    log_search(closed_set_search)
    assert "support.safetensors" in find_files_with_images(project, closed_set_search)
    (registry_directory,) = project.glob("mlruns/*/models")
    assert find_files_with_images(registry_directory, closed_set_search) == []


@pytest.mark.parametrize(
    ("tracking_uri", "artifact_uri", "expected"),
    [
        ("sqlite:///mlflow.db", "/project/mlruns/1", True),
        ("sqlite:///mlflow.db", "file:///project/mlruns/1", True),
        ("sqlite:///mlflow.db", "s3://bucket/mlruns/1", False),
        ("sqlite:///mlflow.db", "file://host/share/1", False),
        ("postgresql://host/mlflow", "/shared/mlruns/1", False),
        ("http://127.0.0.1:5000", "/shared/mlruns/1", False),
        ("databricks", "dbfs:/databricks/mlflow-tracking/1", False),
    ],
)
def test_only_local_files_are_a_local_destination(
    tracking_uri, artifact_uri, expected, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    assert is_local_destination(artifact_uri) is expected
