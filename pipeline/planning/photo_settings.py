"""The image size, test-time flip and reference that a short training on photos benefits from."""

from dataclasses import replace

from fsl_models import get_head_entry, get_plugin_module
from pipeline.planning.inputs import ResolvedInputs
from pipeline.schemas.config import CROP_SIZE_KEYS, SCHEMA, Config, list_component_names
from pipeline.schemas.resources import ResourceAllocation
from search_spaces import ConfigValues, validate_space

PHOTO_KEYS = ("data.size", "model.mirror")
"""The `auto` keys that `apply_photo_settings` can set."""

# Below each number of CPU core-seconds, more steps at this size beat fewer at a larger one.
_SIZES_BY_CORE_SECONDS = ((1500, 48), (15_000, 56), (60_000, 64))
_MIN_SIZE = _SIZES_BY_CORE_SECONDS[0][1]


def apply_photo_settings(
    inputs: ResolvedInputs, allocation: ResourceAllocation, time_budget: float
) -> ResolvedInputs:
    """Adapt `inputs` to a training from scratch on photos, whose length the planner chooses.

    Args:
        inputs: The run's inputs, at the dataset's default size.
        allocation: The hardware.
        time_budget: The seconds that the command may take.
    """
    space, requested_space = inputs.space, inputs.requested_space
    config = Config.from_values(space.reference)
    if (
        config.train.episodes is not None
        or config.eval.is_closed_set
        or config.model.uses_timm_backbone
        or space.enumerate_values("train.augment") != ["photo"]
    ):
        return inputs
    heads = space.enumerate_values("model.head")
    values: ConfigValues = {
        "model.mirror": not any(get_head_entry(h).adapts_backbone for h in heads)
    }
    # An explicit crop size was chosen for the default image size. A plug-in may need that size.
    has_explicit_crops = any(requested_space.reference[key] for key in CROP_SIZE_KEYS)
    has_plugin = any(map(get_plugin_module, list_component_names(space)))
    core_seconds = time_budget * allocation.cpu_count
    sizes = [size for limit, size in _SIZES_BY_CORE_SECONDS if core_seconds < limit]
    if allocation.gpu_count or has_explicit_crops or has_plugin or not sizes:
        return inputs.with_auto_values(values)
    inputs = inputs.with_auto_values(values | {"data.size": min(config.data.size, *sizes)})
    # A deeper backbone would leave smaller images too few descriptors.
    if inputs.dataset.size < _MIN_SIZE:
        return inputs
    space = replace(inputs.space, reference=inputs.space.reference | space.small_budget_reference)
    validate_space(space, SCHEMA)
    return replace(inputs, space=space)
