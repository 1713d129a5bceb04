"""Export of a classifier to one ONNX file, from preprocessed pixels to calibrated probabilities."""

from __future__ import annotations

import io
import json
import logging
import math
import warnings
from contextlib import redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from data_prep.images.preprocessing import Pixels
from pipeline.core.atomic_io import write_atomically
from pipeline.core.errors import UserError
from pipeline.data.images import normalize_pixels
from pipeline.models.rejection import RejectionRule, embed_with_descriptors
from pipeline.prediction.classifier import Classifier

if TYPE_CHECKING:
    import onnx

_PROBABILITY_TOLERANCE = 1e-3
_VERIFICATION_IMAGE_COUNT = 8
_REMEDY = "Export it with --mlflow instead."


class _SingleImageClassifier(nn.Module):
    def __init__(self, classifier: Classifier, rule: RejectionRule | None) -> None:
        super().__init__()
        self.model, self.rule = classifier.model, rule
        self.adapted_state = [tensor.detach().clone() for tensor in classifier.adaptation.state]
        self.class_offsets = classifier.adaptation.class_offsets
        self.temperature = classifier.temperature

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Map uint8 [size, size, channels] to probabilities [classes] and, with a rule, a bool."""
        embedding, descriptors = embed_with_descriptors(self.model, normalize_pixels(pixels[None]))
        scores = self.model.score(self.adapted_state, embedding.as_query)[0] - self.class_offsets
        probabilities = (scores / self.temperature).softmax(0)
        if self.rule is None:
            return (probabilities,)
        return probabilities, self.rule.find_unknown(descriptors)[0]


def export_onnx(classifier: Classifier, path: Path, *, reject_unknown: bool = False) -> float:
    """Write `classifier` to `path`, after verifying that onnxruntime reproduces its output.

    Args:
        classifier: A classifier with a support set, in fp32 on the CPU.
        path: The output file.
        reject_unknown: Whether to add the output `is_unknown`, bool [n].

    Returns:
        The maximum absolute difference between onnxruntime's probabilities and PyTorch's.

    Raises:
        UserError: If the `onnx` extra is missing, tracing fails, or the difference is too large.
    """
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"ONNX export needs the `onnx` extra. Run: pip install {' '.join(missing)}")
    import onnxruntime

    options = classifier.metadata.config.model
    error_prefix = f"{options.head} on {options.backbone} cannot be exported to ONNX"
    pixels = _create_verification_images(classifier)
    classifier = classifier.without_images()
    rule = classifier.get_rejection_rule() if reject_unknown else None
    expected = classifier.classify_pixels(pixels)
    try:
        single_image_model = _trace_single_image(classifier, rule, pixels[0])
        content = _wrap_in_scan(single_image_model, classifier).SerializeToString()
        session_options = onnxruntime.SessionOptions()
        session_options.log_severity_level = 4
        session = onnxruntime.InferenceSession(content, session_options, ["CPUExecutionProvider"])
        actual, *_ = session.run(None, {"pixels": pixels})
    except Exception as error:  # The exporter and the runtime raise many exception types.
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"{error_prefix} ({reason}). {_REMEDY}") from error
    max_abs_error = float(np.abs(actual - expected).max())
    if not max_abs_error <= _PROBABILITY_TOLERANCE:
        raise UserError(
            f"{error_prefix}: its probabilities differ from PyTorch's by {max_abs_error:.2g}. "
            f"{_REMEDY}"
        )
    write_atomically(path, content)
    return max_abs_error


def _create_verification_images(classifier: Classifier) -> Pixels:
    if not classifier.has_support_images:
        # Random 4x4 color blocks. Unlike pixel noise, these differ from each other after pooling.
        size, _, channels = classifier.image_shape
        shape = (2 * _VERIFICATION_IMAGE_COUNT, 4, 4, channels)
        blocks = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        block_indices = np.arange(size) * 4 // size
        return np.ascontiguousarray(blocks[:, block_indices][:, :, block_indices])
    pixels = classifier.support.pixels
    samples = pixels[:: math.ceil(len(pixels) / _VERIFICATION_IMAGE_COUNT)]
    # A support image saturates the softmax, which would hide an error. A blend of two does not.
    return np.concatenate([samples, samples // 2 + np.roll(samples, 1, 0) // 2])


def _trace_single_image(
    classifier: Classifier, rule: RejectionRule | None, example: Pixels
) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    # On failure, the exporter prints the whole graph.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            _SingleImageClassifier(classifier, rule).eval(),
            (torch.tensor(example),),
            input_names=["image"],
            output_names=["image_probabilities", *(["image_is_unknown"] if rule else [])],
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _wrap_in_scan(single_image_model: onnx.ModelProto, classifier: Classifier) -> onnx.ModelProto:
    """Return a model that applies `single_image_model` to each image of a batch.

    The networks compute chunk sizes from the batch size, which tracing would make constant.
    Queries are independent of each other, so a `Scan` is correct for every method.
    """
    from onnx import TensorProto, helper

    body, classes = single_image_model.graph, classifier.classes
    image_shape = classifier.image_shape
    for node in body.node:
        del node.metadata_props[:]  # These are stack traces, which contain local paths.
    outputs = [
        helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["n", len(classes)]),
        helper.make_tensor_value_info("is_unknown", TensorProto.BOOL, ["n"]),
    ][: len(body.output)]
    output_names = [output.name for output in outputs]
    graph = helper.make_graph(
        [helper.make_node("Scan", ["pixels"], output_names, body=body, num_scan_inputs=1)],
        "classifier",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["n", *image_shape])],
        outputs,
    )
    model = helper.make_model(
        graph,
        ir_version=single_image_model.ir_version,
        opset_imports=single_image_model.opset_import,
        functions=single_image_model.functions,
        producer_name="fewshot-search",
    )
    properties = {"classes": classes, "preprocessing": classifier.metadata.preprocessing}
    helper.set_model_props(model, {name: json.dumps(value) for name, value in properties.items()})
    return model
