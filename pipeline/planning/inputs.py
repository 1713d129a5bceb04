"""Loading the space and the dataset. Nothing here imports torch, so that errors appear at once."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import data_prep
from data_prep.cache import compute_digest
from pipeline.core.errors import UserError
from pipeline.planning.auto_config import get_image_size, resolve_auto_values
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.plan import read_requested_space
from pipeline.schemas.request import DEMO_DATASET, RunRequest
from pipeline.schemas.run_directory import PLAN_FILE
from search_spaces import ConfigValues, Space, apply_overrides, load_space, validate_space

if TYPE_CHECKING:
    from data_prep import Dataset


@dataclass(frozen=True)
class ResolvedInputs:
    """A request whose space and dataset are loaded, and valid together."""

    request: RunRequest
    requested_space: Space
    """As the space file and the overrides state it."""
    space: Space
    """With the `auto` values that depend only on the data resolved."""
    dataset: Dataset
    stored_dataset: Dataset
    """At the size of its shards."""

    @property
    def validation_digest(self) -> str:
        """Identifies the images that select a model, independently of `data.size`."""
        dataset = self.stored_dataset
        record = dataset.manifest.splits["train" if dataset.closed_set else "val"]
        return compute_digest(record.classes, record.pixels_sha256)

    def with_auto_values(self, values: ConfigValues) -> ResolvedInputs:
        """Resolve the inputs again, with `values` for the keys that were requested as `auto`."""
        return _resolve_space(self.request, self.requested_space, self.stored_dataset, values)


def resolve_inputs(request: RunRequest) -> ResolvedInputs:
    """Load and validate the request's space and dataset, preparing shards if necessary."""
    requested_space = open_space(
        request.space, request.overrides, reference_only=not request.is_search
    )
    # Imported after the space is validated, because it imports NumPy.
    from pipeline.planning import validation

    validation.validate_backbone_kinds(requested_space)
    stored_dataset = open_dataset(request.data or DEMO_DATASET, requested_space)
    return _resolve_space(request, requested_space, stored_dataset, {})


def _resolve_space(
    request: RunRequest, requested_space: Space, stored_dataset: Dataset, auto_values: ConfigValues
) -> ResolvedInputs:
    from pipeline.planning import validation

    space = requested_space.with_auto_values(auto_values)
    reference = Config.from_values(space.reference)
    dataset = stored_dataset.resized(get_image_size(reference, stored_dataset))
    if dataset.closed_set:
        validation.validate_closed_set(reference, dataset)
    space = resolve_auto_values(space, dataset)
    validate_space(space, SCHEMA)
    validation.validate_selection(space)
    if not dataset.closed_set:
        validation.validate_episode_shapes(space, dataset)
    validation.validate_crop_sizes(space, dataset)
    return ResolvedInputs(request, requested_space, space, dataset, stored_dataset)


def open_space(name_or_path: str, overrides: list[str], *, reference_only: bool = False) -> Space:
    """Load what `--space` names. A plan.json gives the space as it was when that run started."""
    path = Path(name_or_path)
    if path.name == PLAN_FILE and path.is_file():
        space = read_requested_space(path)
        return apply_overrides(space, SCHEMA, overrides, reference_only=reference_only)
    return load_space(name_or_path, SCHEMA, overrides, reference_only=reference_only)


def open_dataset(source: str, space: Space) -> Dataset:
    """Load what `--data` names, with the image size and the protocol that `space` needs."""
    config = Config.from_values(space.reference)
    large, folds = config.model.uses_timm_backbone, config.eval.folds
    dataset = data_prep.load(source, large=large, closed_set=config.eval.is_closed_set)
    if large and folds is None and not dataset.closed_set and _has_too_few_images(config, dataset):
        dataset = data_prep.load(source, large=large, closed_set=True)
    if folds and not dataset.closed_set:
        raise UserError(
            f"eval.folds={folds} selects the closed-set protocol, but the shards of {dataset.name} "
            "are split by class. Pass the raw images, or prepare them with --closed-set."
        )
    if folds == 0 and dataset.closed_set:
        raise UserError(
            f"{dataset.name} has too few classes to hold some out for validation and test. Remove "
            "eval.folds=0, or define the splits with `python -m data_prep SOURCE --splits DIR`."
        )
    return dataset


def _has_too_few_images(config: Config, dataset: Dataset) -> bool:
    """Return whether the median class cannot fill the default episode, and no other is set."""
    _, shot, query = dataset.default_task
    has_explicit_task = any(config.eval.episode_shape)
    return not has_explicit_task and median(dataset.split("train").counts.tolist()) < shot + query
