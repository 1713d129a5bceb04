"""Few-shot models: tensors in, log-probabilities out.

Importing this package does not import torch, so that names can be checked at once.
"""

from fsl_models.errors import ModelError
from fsl_models.options import ModelOptions
from fsl_models.plugins import TIMM_PREFIX, Hyperparameter, get_plugin_module, is_timm_name
from fsl_models.registry import (
    BACKBONES,
    HEADS,
    build_model,
    choose_refinement,
    get_backbone_entry,
    get_head_entry,
)
from fsl_models.validation import validate_model_options

__all__ = [
    "BACKBONES",
    "HEADS",
    "TIMM_PREFIX",
    "Hyperparameter",
    "ModelError",
    "ModelOptions",
    "build_model",
    "choose_refinement",
    "get_backbone_entry",
    "get_head_entry",
    "get_plugin_module",
    "is_timm_name",
    "validate_model_options",
]
