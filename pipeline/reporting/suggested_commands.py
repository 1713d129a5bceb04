"""The shell commands that the summary and the report suggest after a run."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.reporting.formatting import is_closed_set
from pipeline.schemas.result import RunResult, SearchResultData, is_search_result
from search_spaces import format_value

if TYPE_CHECKING:
    from pipeline.planning.inputs import ResolvedInputs

# The `RunRequest` fields that a command which extends a search repeats.
_REPEATED_OPTIONS = ("device", "final_seeds", "gpus_per_trial", "cpus_per_trial")
_SUGGESTED_SEED_COUNT = 3


def get_cluster_file() -> str | None:
    """Return the client's `--cluster` argument if that option started this search, else None."""
    return os.environ.get("FEWSHOT_CLUSTER_FILE")


def build_train_command(inputs: ResolvedInputs, result: RunResult) -> str:
    """Return the `pipeline.train` command that reproduces the best configuration.

    Credentials are removed from `--data`, because the command is part of the shareable report.
    """
    from data_prep.shards.remote import redact_uri

    reference_values, values = inputs.requested_space.reference, result["best"]["config"]
    if values.get("eval.selection") == "nested":
        # Nothing is trained, so no other value depends on the time or the hardware.
        values = {key: values[key] for key in values if key in ("data.size", *result["searched"])}
    overrides = [
        f"{key}={format_value(value)}"
        for key, value in values.items()
        if value != reference_values[key]
    ]
    return _format_command(
        "pipeline.train",
        *("--space", inputs.request.space),
        *("--data", redact_uri(_get_data_argument(inputs))),
        *_format_set_options([*inputs.request.overrides, *overrides]),
    )


def build_next_commands(
    inputs: ResolvedInputs, output_directory: Path, result: RunResult
) -> dict[str, str]:
    """Return the commands to suggest after a run, each keyed by a description of its purpose."""
    if cluster_file := get_cluster_file():
        return _build_cluster_commands(cluster_file)
    commands = {"serve the MLflow link": _format_command("pipeline.ui")}
    commands |= _build_model_commands(inputs, str(output_directory / "best"), result)
    if is_search_result(result):
        commands |= _build_extension_commands(inputs, output_directory, result)
        commands["train the winner again"] = build_train_command(inputs, result)
    return commands


def _build_cluster_commands(cluster_file: str) -> dict[str, str]:
    return {
        "serve the MLflow link": _format_command("pipeline.cluster", "ui", cluster_file),
        "copy the model, the report and the MLflow store to this machine": _format_command(
            "pipeline.cluster", "fetch", cluster_file
        ),
        "stop the cluster; fetch first, because terminating cloud instances deletes the results": (
            shlex.join(["ray", "down", cluster_file])
        ),
    }


def _build_model_commands(
    inputs: ResolvedInputs, model_path: str, result: RunResult
) -> dict[str, str]:
    # A closed-set model is saved with its support set.
    model = [model_path] if is_closed_set(result) else [model_path, "--support", "EXAMPLES"]
    predict = _format_command("pipeline.predict", *model, "IMAGES")
    explain = _format_command("pipeline.explain", *model, "IMAGE", "--out", "explanations")
    if is_closed_set(result):
        return {
            "label new photos; --reject-unknown leaves out those of other classes": predict,
            "explain a prediction": explain,
        }
    return {
        "label new images, given EXAMPLES with one subdirectory for each class": predict,
        "explain a prediction": explain,
        "repeat the test; --way and --shot change its task": _format_command(
            "pipeline.evaluate", model_path, "--data", _get_data_argument(inputs)
        ),
    }


def _build_extension_commands(
    inputs: ResolvedInputs, output_directory: Path, result: SearchResultData
) -> dict[str, str]:
    """Return the command that adds seeds to a grid or trials to a search, if either applies."""
    request = inputs.request
    options = {
        name: value for name in _REPEATED_OPTIONS if (value := getattr(request, name)) is not None
    }
    if inputs.space.is_grid and result["final_seeds"] < 2:
        purpose = f"retrain every grid point with {_SUGGESTED_SEED_COUNT} seeds"
        options["final_seeds"] = _SUGGESTED_SEED_COUNT
    elif result["searched"] and not inputs.space.is_grid:
        purpose = "extend the search"
        options["trials"] = 2 * len(result["trials"])
    else:
        return {}
    command = _format_command(
        "pipeline.search",
        *("--space", request.space),
        *("--data", _get_data_argument(inputs)),
        *_format_set_options(request.overrides),
        *("--out", str(output_directory)),
        *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()),
    )
    return {purpose: command}


def _get_data_argument(inputs: ResolvedInputs) -> str:
    return inputs.request.data or inputs.dataset.name


def _format_set_options(overrides: Iterable[str]) -> list[str]:
    return [argument for override in overrides for argument in ("--set", override)]


def _format_command(module: str, *arguments: str) -> str:
    return shlex.join(["python", "-m", module, *arguments])
