"""A disk cache of adapted states.

Without it, each run of `pipeline.predict` would embed the whole support set again.
"""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

import fsl_models
from data_prep.cache import get_cache_directory
from pipeline.core.atomic_io import write_atomically
from pipeline.evaluation import shot_correction
from pipeline.models import rejection
from pipeline.prediction.adaptation import Adaptation
from pipeline.prediction.classifier import Classifier

MIN_SECONDS_TO_CACHE = 0.5
_MAX_ENTRIES = 8


def load_or_compute_adaptation(classifier: Classifier, model_directory: Path) -> None:
    """Set `classifier.adaptation` from the cache, or compute it and cache it if that was slow.

    Args:
        classifier: A classifier with a support set.
        model_directory: The directory that its weights were loaded from.
    """
    if not classifier.has_support_images:
        return  # The model directory has the adapted state.
    options = classifier.metadata.config.model
    if any(fsl_models.get_plugin_module(name) for name in (options.head, options.backbone)):
        return  # The cache key does not cover a plug-in's source code.
    key = _compute_cache_key(classifier, model_directory)
    path = get_cache_directory() / "tasks" / f"{key}.safetensors"
    with suppress(OSError, SafetensorError):
        tensors = safetensors.torch.load_file(path, str(classifier.device))
        state = [tensors[str(index)] for index in range(sum(map(str.isdecimal, tensors)))]
        class_offsets = tensors["class_offsets"].cpu()
        classifier.adaptation = Adaptation(state, class_offsets, rejection.decode_rule(tensors))
        return
    start_time = time.monotonic()
    adaptation = classifier.adaptation
    if time.monotonic() - start_time < MIN_SECONDS_TO_CACHE:
        return
    # Use the memory layout that later runs will load, because layout affects rounding.
    state = [tensor.clone(memory_format=torch.contiguous_format) for tensor in adaptation.state]
    classifier.adaptation = adaptation._replace(state=state)
    with suppress(OSError):  # The cache is optional, and may be read-only.
        _write_entry(path, classifier.adaptation)


def _write_entry(path: Path, adaptation: Adaptation) -> None:
    """Write `adaptation`, and evict all but the newest `_MAX_ENTRIES` entries."""
    tensors = {str(index): tensor for index, tensor in enumerate(adaptation.state)}
    tensors["class_offsets"] = adaptation.class_offsets
    tensors |= rejection.encode_rule(adaptation.rejection_rule)
    write_atomically(path, safetensors.torch.save(tensors))
    entries = sorted(path.parent.iterdir(), key=lambda entry: entry.stat().st_mtime, reverse=True)
    for entry in entries[_MAX_ENTRIES:]:
        entry.unlink()


def _compute_cache_key(classifier: Classifier, model_directory: Path) -> str:
    """Hash the inputs of adaptation: weights, configuration, code, device and support set."""
    support, uses_bf16 = classifier.support, classifier.model.backbone.bf16
    settings = (torch.__version__, classifier.device.type, uses_bf16, support.pixels.shape)
    digest = hashlib.sha256(repr((settings, support.rejection_threshold)).encode())
    source_paths = [
        *Path(fsl_models.__file__).parent.rglob("*.py"),
        *Path(__file__).parent.glob("*.py"),
        *(Path(str(module.__file__)) for module in (rejection, shot_correction)),
    ]
    for path in [*sorted(model_directory.glob("model.*")), *sorted(source_paths)]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    digest.update(support.labels.tobytes())
    digest.update(support.pixels.tobytes())
    return digest.hexdigest()[:32]
