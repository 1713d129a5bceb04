"""Adding a run's best model to MLflow's model registry."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus
from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from pipeline.prediction.model_paths import MLFLOW_MODEL_SUBDIRECTORY
from pipeline.schemas.result import get_metric_value
from pipeline.tracking.champion import CHAMPION_ALIAS, PromotionDecision, compare_with_champion
from pipeline.tracking.model_download import download_version
from pipeline.tracking.model_names import (
    ModelName,
    choose_name,
    get_default_name,
    parse_collection_number,
)
from pipeline.tracking.registry_lock import RegistryLock
from pipeline.tracking.run_state import ModelRegistration, compute_content_digest
from pipeline.tracking.served_model import write_mlflow_model
from pipeline.tracking.validation_scores import ValidationScores

logger = logging.getLogger(__name__)

_SCORES_FILE = "validation.json"
_DIGEST_TAG = "model.sha256"
_DECISION_TAG = "champion.verdict"
_DATASET_TAG = "dataset.name"
_MAX_SEARCH_RESULTS = 1000


def register_model(client: MlflowClient, run_id: str, model: ModelRegistration) -> None:
    """Register `model` as a new version, and move the champion alias to it if it qualifies.

    Calling this again with the same run and the same weights changes nothing.
    """
    digest = compute_content_digest(sorted(model.directory.glob("*.safetensors")))
    versions = client.search_model_versions(f"run_id = '{run_id}'")
    version = next((v for v in versions if v.tags.get(_DIGEST_TAG) == digest), None)
    if version and _DECISION_TAG in version.tags:
        return
    start_time = client.get_run(run_id).info.start_time / 1000
    scores = ValidationScores.from_result(model.result, model.dataset, start_time)
    if version is None:
        # The upload can take minutes, so no lock is held during it.
        logged_model = _upload_model(client, run_id, model, digest, scores)
        version = _create_version(client, logged_model, get_default_name(model.result), scores)
    message = _update_champion(client, version, scores)
    client.set_model_version_tag(version.name, version.version, _DECISION_TAG, message)
    logger.info(f"Registered models:/{version.name}/{version.version}. {message}")


def _create_version(
    client: MlflowClient,
    logged_model: LoggedModel,
    default_name: ModelName,
    scores: ValidationScores,
) -> ModelVersion:
    """Add `logged_model` to the registered model of its collection and task."""
    name = _open_registered_model(client, default_name, scores)
    while True:
        with RegistryLock(client, name):
            # A model without versions is free, so another collection may have taken it meanwhile.
            locked_name, name = name, _open_registered_model(client, default_name, scores)
            if name == locked_name:
                return client.create_model_version(
                    name,
                    logged_model.model_uri,
                    logged_model.source_run_id,
                    logged_model.tags,
                    description=logged_model.tags.get("contaminated"),
                    model_id=logged_model.model_id,
                )


def _open_registered_model(
    client: MlflowClient, default_name: ModelName, scores: ValidationScores
) -> str:
    """Return the name of the registered model of this collection and task, creating it if new."""
    dataset = default_name.dataset
    models = client.search_registered_models(f"name LIKE '{dataset}%'", _MAX_SEARCH_RESULTS)
    is_same_collection = {}
    for model in models:
        number = parse_collection_number(model.name, dataset)
        if number and number > 1 and model.tags.get(_DATASET_TAG) != dataset:
            # The model of a directory whose own name ends in a number.
            is_same_collection[model.name] = False
        elif number and (stored_scores := _read_current_scores(client, model)):
            is_same_collection[model.name] = scores.collection.matches(stored_scores.collection)
    name = choose_name(default_name, is_same_collection)
    if str(name) not in {model.name for model in models}:
        try:
            client.create_registered_model(str(name), {_DATASET_TAG: dataset})
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        _warn_about_new_name(name, is_same_collection)
    return str(name)


def _warn_about_new_name(name: ModelName, is_same_collection: dict[str, bool]) -> None:
    """Warn if the user may expect the model under a name that already exists."""
    if name.number > 1:
        logger.warning(
            f"The registry has another collection named {name.dataset}, with other images or "
            f"classes. This one is models:/{name}@{CHAMPION_ALIAS}."
        )
    closed_set_name = str(name._replace(task_suffix=""))
    if "way-" in name.task_suffix and is_same_collection.get(closed_set_name):
        logger.warning(
            f"This run held out classes, so it is models:/{name}@{CHAMPION_ALIAS}. To update the "
            f"closed-set model models:/{closed_set_name}@{CHAMPION_ALIAS}, pass --set eval.folds=4."
        )


def _upload_model(
    client: MlflowClient,
    run_id: str,
    model: ModelRegistration,
    digest: str,
    scores: ValidationScores,
) -> LoggedModel:
    best = model.result["best"]
    tags = {
        _DIGEST_TAG: digest,
        "space": model.result["space"],
        "validation_accuracy": f"{get_metric_value(best['validation']):.2f}",
    }
    if best["contaminated"]:
        tags["contaminated"] = best["contaminated"]
    experiment_id = client.get_run(run_id).info.experiment_id
    logged_model = client.create_logged_model(experiment_id, "winner", run_id, tags)
    model_id = logged_model.model_id
    with tempfile.TemporaryDirectory() as temp_directory:
        package = Path(temp_directory, "package")
        write_mlflow_model(model.directory, package, run_id=run_id, model_id=model_id)
        (package / _SCORES_FILE).write_text(json.dumps(scores.to_json()))
        client.log_model_artifacts(model_id, str(package))
    client.finalize_logged_model(model_id, LoggedModelStatus.READY)
    client.log_outputs(run_id, [LoggedModelOutput(model_id, step=0)])
    return logged_model


def _update_champion(client: MlflowClient, version: ModelVersion, scores: ValidationScores) -> str:
    """Move the alias to `version` if it qualifies, and return a sentence on the outcome."""
    name = version.name
    while True:
        with RegistryLock(client, name) as lock:
            champion_version = client.get_registered_model(name).aliases.get(CHAMPION_ALIAS)
            decision = _decide_promotion(client, version, scores, champion_version)
            if not lock.is_held():
                continue  # The champion may have changed during the comparison.
            if not decision.is_promoted:
                return f"Version {champion_version} stays {CHAMPION_ALIAS}: {decision.reason}."
            client.set_registered_model_alias(name, CHAMPION_ALIAS, version.version)
            return f"It is now models:/{name}@{CHAMPION_ALIAS}: {decision.reason}."


def _decide_promotion(
    client: MlflowClient,
    version: ModelVersion,
    scores: ValidationScores,
    champion_version: str | None,
) -> PromotionDecision:
    if champion_version is None or str(champion_version) == str(version.version):
        return PromotionDecision(True, "no champion existed")
    if champion_scores := _read_scores(client, version.name, champion_version):
        return compare_with_champion(scores, champion_scores)
    if _DIGEST_TAG in client.get_model_version(version.name, champion_version).tags:
        return PromotionDecision(True, f"the files of version {champion_version} are missing")
    return PromotionDecision(False, f"it has no {_SCORES_FILE} to compare with")


def _read_current_scores(client: MlflowClient, model: RegisteredModel) -> ValidationScores | None:
    """Return the scores of the champion or, without one, of the latest version."""
    latest_version = max((int(version.version) for version in model.latest_versions), default=None)
    version = model.aliases.get(CHAMPION_ALIAS, latest_version)
    return _read_scores(client, model.name, str(version)) if version else None


def _read_scores(client: MlflowClient, name: str, version: str) -> ValidationScores | None:
    """Return the scores in a model version, or None if it has none."""

    def read_json(file: str) -> Any:
        with tempfile.TemporaryDirectory() as temp_directory:
            path = download_version(client, name, version, Path(temp_directory), file)
            return json.loads(path.read_bytes())

    try:
        metadata = read_json(f"{MLFLOW_MODEL_SUBDIRECTORY}/model.json")
        return ValidationScores.from_json(read_json(_SCORES_FILE), metadata["train_classes"])
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
