"""The archive that `fetch` downloads, with a real MLflow store."""

import io
import shutil
from pathlib import Path

import pytest

from pipeline.cluster.result_archive import extract_result_archive, write_result_archive
from pipeline.core.errors import UserError
from pipeline.tracking.relocation import relocate_store
from pipeline.tracking.store import MlflowClient


def test_head_without_results_is_reported(home_directory):
    (home_directory / "runs/search").mkdir(parents=True)
    with pytest.raises(UserError, match="no results yet"):
        write_result_archive(home_directory, io.BytesIO())


@pytest.mark.integration
def test_extracted_mlflow_store_works_without_the_head(home_directory):
    head_directory = home_directory / "head"
    (head_directory / "runs/search").mkdir(parents=True)
    for name in ("runs/search/result.json", "runs/search/.lock", "ray_bootstrap_key.pem"):
        (head_directory / name).write_text(name)
    head_store = MlflowClient(f"sqlite:///{head_directory}/mlflow.db")
    experiment_id = head_store.create_experiment("data", str(head_directory / "mlruns/1"))
    run_id = head_store.create_run(experiment_id).info.run_id
    head_store.log_artifact(run_id, head_directory / "runs/search/result.json")
    stream = io.BytesIO()
    write_result_archive(head_directory, stream)
    shutil.rmtree(head_directory)

    output_directory = home_directory / "Ann's runs"
    extract_result_archive(io.BytesIO(stream.getvalue()), output_directory)
    relocate_store(output_directory / "mlflow.db")
    assert {path.name for path in output_directory.iterdir()} == {"mlflow.db", "mlruns", "runs"}
    assert [path.name for path in (output_directory / "runs/search").iterdir()] == ["result.json"]
    fetched_store = MlflowClient(f"sqlite:///{output_directory}/mlflow.db")
    artifact_path = fetched_store.download_artifacts(run_id, "result.json", str(home_directory))
    assert Path(artifact_path).read_text() == "runs/search/result.json"
    artifact_location = fetched_store.get_experiment(experiment_id).artifact_location
    assert artifact_location == str(output_directory / "mlruns/1")
