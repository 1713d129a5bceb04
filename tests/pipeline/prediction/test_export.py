import base64
import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import data_prep
from fsl_models import BACKBONES, HEADS
from pipeline import UserError, load_model
from pipeline.prediction.onnx_export import export_onnx
from pipeline.workflows.export import export_model
from tests.pipeline.mlflow_store import find_free_port, run_server
from tests.pipeline.prediction.models import (
    assert_no_support_image,
    assert_same_probabilities,
    save_test_model,
    save_timm_model,
)
from tests.support import run_module

pytestmark = pytest.mark.integration


def assert_onnx_matches_model(onnx_path, model, support, queries):
    """Run the file as docs/predict.md describes, using only its own metadata."""
    session = onnxruntime.InferenceSession(onnx_path, providers=["CPUExecutionProvider"])
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    paths = sorted(queries.glob("*/*"))
    pixels = np.stack([data_prep.read_image(path, metadata["preprocessing"]) for path in paths])
    classifier = load_model(model, device="cpu", precision="fp32").with_support(support)
    assert metadata["classes"] == classifier.classes
    assert_no_support_image(onnx_path, classifier.support)
    (probabilities,) = session.run(None, {"pixels": pixels})
    assert_same_probabilities(probabilities, classifier.probabilities(paths))
    assert np.array_equal(session.run(None, {"pixels": pixels[:1]})[0], probabilities[:1])


def test_onnx_file_matches_predict(model, support, queries, tmp_path):
    export_model(model, tmp_path / "model.onnx", "onnx", support=support)
    assert_onnx_matches_model(tmp_path / "model.onnx", model, support, queries)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


def test_model_without_images_exports(model_without_images, model, queries, tmp_path):
    export_model(model_without_images, tmp_path / "model.onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    classifier = load_model(model_without_images, device="cpu", precision="fp32")
    pixels = load_model(model).with_support(queries).support.pixels
    (probabilities,) = session.run(None, {"pixels": pixels})
    assert_same_probabilities(probabilities, classifier.probabilities(queries))

    export_model(model_without_images, tmp_path / "served", "mlflow")
    expected = load_model(model_without_images).predict(queries)
    assert load_model(tmp_path / "served").predict(queries) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [{"model.head": head, "model.layers": 1} for head in HEADS]
    + [{"model.backbone": name} for name in BACKBONES]
    + [{"model.layers": 3, "model.grid": 3, "model.projection": 16}]
    + [{"model.mirror": True, "model.image_centring": 0.5}],
    ids=lambda values: "-".join(map(str, values.values())),
)
def test_every_method_exports_to_onnx(values, blobs, support, queries, tmp_path):
    model = save_test_model(blobs, tmp_path / "model", values)
    export_model(model, tmp_path / "model.onnx", "onnx", support=support)
    assert_onnx_matches_model(tmp_path / "model.onnx", model, support, queries)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm_backbones_export_to_onnx(name, blobs, support, queries, tmp_path):
    model = save_timm_model(blobs, tmp_path / "model", name)
    export_model(model, tmp_path / "model.onnx", "onnx", support=support)
    assert_onnx_matches_model(tmp_path / "model.onnx", model, support, queries)


def test_untraceable_method_raises_and_writes_no_file(model, support, tmp_path):
    classifier = load_model(model, device="cpu", precision="fp32").with_support(support)
    score = classifier.model.score

    def score_with_data_dependent_branch(state, queries):
        return score(state, queries) * (1 if queries[0].sum() > 0 else 2)

    classifier.model.score = score_with_data_dependent_branch
    with pytest.raises(UserError, match=r"lmpnet on conv4 cannot be exported.*--mlflow"):
        export_onnx(classifier, tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


def test_export_does_not_overwrite(model, support, tmp_path):
    (tmp_path / "model.onnx").write_text("existing")
    arguments = [model, "--support", support, "--onnx", "model.onnx"]
    process = run_module("pipeline.export", *arguments, cwd=tmp_path, status=2)
    assert "would be overwritten" in process.stderr
    assert (tmp_path / "model.onnx").read_text() == "existing"


def request_predictions(port, body):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=60) as response:
        return json.load(response)["predictions"]


def create_record(content, **fields):
    return {"image": base64.b64encode(content).decode(), **fields}


def test_served_model_matches_predict(model, classifier, support, queries, tmp_path, monkeypatch):
    export_model(model, tmp_path / "served", "mlflow", support=support)
    assert load_model(tmp_path / "served").classes == classifier.classes
    assert_no_support_image(tmp_path / "served", classifier.support)
    paths, port = sorted(queries.glob("*/*")), find_free_port()
    query_records = [create_record(path.read_bytes()) for path in paths]
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MLFLOW_ALLOW_PICKLE_DESERIALIZATION", "false")
    command = ["mlflow", "models", "serve", "-m", "served", "--env-manager", "local"]
    with run_server(*command, port=port, cwd=tmp_path):
        rows = request_predictions(
            port, {"dataframe_records": query_records, "params": {"top_k": 2}}
        )
        for row, expected in zip(rows, classifier.predict(paths, top_k=2), strict=True):
            assert row["label"] == expected.label
            top = {entry["label"]: entry["probability"] for entry in row["top"]}
            assert top == pytest.approx(expected.top, abs=1e-4)

        new_support = {"x": support / "test_kind_0/0.png", "y": support / "test_kind_2/0.png"}
        support_records = [
            create_record(path.read_bytes(), label=name) for name, path in new_support.items()
        ]
        rows = request_predictions(port, {"dataframe_records": support_records + query_records})
        predictions = classifier.with_support(new_support).predict(paths)
        assert [row["label"] for row in rows] == [prediction.label for prediction in predictions]

        # The server must not interpret a request's bytes as a local path.
        with pytest.raises(urllib.error.HTTPError) as error:
            request_predictions(port, {"dataframe_records": [create_record(bytes(paths[0]))]})
        assert error.value.code == 400
        assert b"not an image" in error.value.read()
