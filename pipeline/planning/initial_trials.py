"""The trials with which a search starts, before the sampler chooses."""

from dataclasses import replace
from typing import Any

from pipeline.planning.auto_config import has_nothing_to_train
from search_spaces import Space


def list_initial_params(space: Space) -> list[dict[str, Any]]:
    """Return the Optuna params of the first trials, starting with the reference.

    If nothing is trained, the features matter most and a trial costs almost nothing. So the
    reference's head is then tried on each backbone and input size, which sampling could miss.
    """
    all_values = [space.reference]
    if has_nothing_to_train(space):
        all_values = space.enumerate_boundary_configs(["model.backbone", "model.input_size"])
    return [replace(space, reference=values).get_reference_params() for values in all_values]
