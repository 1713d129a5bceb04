"""The body of `pipeline.export`. Input is validated before torch is imported."""

import logging
from pathlib import Path
from typing import Literal

from pipeline.core.errors import UserError
from pipeline.prediction.model_paths import check_output_path
from pipeline.tracking.environment import configure_mlflow_environment
from pipeline.workflows.model_loading import (
    load_for_command,
    resolve_model_directory,
    resolve_support,
)

logger = logging.getLogger(__name__)


def export_model(
    model: str,
    output_path: Path,
    output_format: Literal["onnx", "mlflow"],
    *,
    support: str | None = None,
    reject_unknown: bool = False,
) -> None:
    """Adapt `model` to `support` or to its stored support set, and write it to `output_path`.

    The output has the adapted state, and no support image. `reject_unknown` adds the output
    `is_unknown` to an ONNX file.

    Raises:
        UserError: If `output_path` exists, the input is invalid, or the model cannot be exported.
    """
    if reject_unknown and output_format != "onnx":
        raise UserError(
            "--reject-unknown applies only to --onnx. Remove it, and send an MLflow model "
            '"params": {"reject_unknown": true} in each request.'
        )
    check_output_path(output_path)
    model_directory = resolve_model_directory(model)
    support_set = resolve_support(model_directory, support)

    precision = "fp32" if output_format == "onnx" else None
    classifier = load_for_command(model_directory, support_set, device="cpu", precision=precision)
    logger.info(classifier.calibration)
    if output_format == "onnx":
        from pipeline.prediction.onnx_export import export_onnx

        max_abs_error = export_onnx(classifier, output_path, reject_unknown=reject_unknown)
        logger.info(f"onnxruntime's probabilities are within {max_abs_error:.0e} of PyTorch's.")
    else:
        configure_mlflow_environment()
        from pipeline.tracking.served_model import export_mlflow

        serve_command = export_mlflow(classifier.without_images(), output_path)
        logger.info(f"Serve it with: {serve_command}")
