"""Registering trained models, and loading them by their URIs."""

import shutil
import time

import pytest
from PIL import Image

import data_prep
from pipeline import UserError, load_model
from pipeline.planning.inputs import resolve_inputs
from pipeline.schemas.request import RunRequest
from pipeline.tracking.store import open_existing_store
from pipeline.workflows.train import run_training_workflow
from tests.compatibility.workspace import ARCHIVE_DIRECTORY, extract_archive
from tests.pipeline.tracking.helpers import use_store
from tests.support import QUICK_OVERRIDES, format_overrides, write_image_collection

pytestmark = pytest.mark.integration


def run_training(data, output_directory, **overrides):
    """Train for two episodes, and return the run's validation score."""
    values = QUICK_OVERRIDES | {"model.backbone": "conv4_pooled", "train.episodes": 2} | overrides
    request = RunRequest(
        command="train",
        start_time=time.time(),
        space="protonet",
        data=str(data),
        output_directory=output_directory,
        overrides=format_overrides(values),
        device="cpu",
    )
    return run_training_workflow(resolve_inputs(request)).result["best"]["validation"]


def get_champions():
    models = open_existing_store().search_registered_models()
    return {model.name: int(model.aliases["champion"]) for model in models}


def test_unrelated_directories_with_one_name_get_two_models(project, info_log):
    first = write_image_collection(project / "A/images", [6, 6, 6])
    second = shutil.copytree(first, project / "B/images")
    for path in second.rglob("*.png"):
        Image.open(path).rotate(90).save(path)
    run_training(first, project / "first")
    run_training(second, project / "second")
    assert get_champions() == {"images": 1, "images-2": 1}
    assert "This one is models:/images-2@champion" in info_log.text

    (second / "kind 2").rename(second / "bolt")
    run_training(second, project / "third")
    assert get_champions() == {"images": 1, "images-2": 2}
    assert load_model("models:/images@champion").classes == ["kind 0", "kind 1", "kind 2"]
    assert load_model("models:/images-2@champion").classes == ["bolt", "kind 0", "kind 1"]


def test_champion_follows_a_growing_collection(project):
    for version, class_sizes in enumerate(([6, 6], [6, 9], [6, 9, 6]), 1):
        shutil.rmtree(project / "my_photos", ignore_errors=True)
        photos = write_image_collection(project / "my_photos", class_sizes)
        run_training(photos, project / f"run-{version}")
        assert get_champions() == {"my_photos": version}
    assert len(load_model("models:/my_photos@champion").classes) == 3


def test_better_model_wins_at_any_stored_size(project, info_log):
    photos = write_image_collection(project / "my_photos", [12] * 4, contrast=10)
    shards = [data_prep.prepare(photos, project / f"{size}px", size=size) for size in (16, 32)]
    datasets = [*shards, shards[0]]
    scores = [
        run_training(d.path, project / f"run-{i}")["accuracy"] for i, d in enumerate(datasets)
    ]
    assert scores[0] != scores[1]
    assert get_champions() == {"my_photos": scores.index(max(scores)) + 1}
    assert "on 24 selection images" in info_log.text and "images have changed" not in info_log.text


def test_models_from_release_0_1_keep_their_collection(tmp_path):
    directory = extract_archive(ARCHIVE_DIRECTORY / "0.1.0.tar.xz", tmp_path / "old").directory
    collection = directory / "images/collection"
    with use_store(directory):
        run_training(
            write_image_collection(tmp_path / "collection", [6, 6]), tmp_path / "unrelated"
        )
        assert get_champions().items() >= {"collection": 1, "collection-2": 1}.items()
        (tmp_path / "collection/kind 0").rename(collection / "added")
        run_training(collection, tmp_path / "extended")
        assert "added" in load_model("models:/collection@champion").classes


def test_registration_is_idempotent_and_survives_deleted_files(project, info_log):
    photos = write_image_collection(project / "photos", [6, 6])
    run_training(photos, project / "first")
    client = open_existing_store()
    (version,) = client.search_model_versions()
    client.delete_tag(version.run_id, "plan.digest")
    run_training(photos, project / "first")
    assert len(client.search_model_versions()) == 1
    assert not [path for path in project.glob("mlruns/**/*") if path.suffix in (".pkl", ".pt")]
    for uri in ("models:/other@champion", "models:/photos@best", "models:/photos/9"):
        with pytest.raises(UserError, match="Choose from models:/photos@champion"):
            load_model(uri)

    shutil.rmtree(project / "mlruns")
    run_training(photos, project / "second")
    assert get_champions() == {"photos": 2} and "files of version 1 are missing" in info_log.text
