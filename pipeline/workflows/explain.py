"""The body of `pipeline.explain`. Input is validated before torch is imported."""

import itertools
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from data_prep import read_image
from data_prep.errors import format_truncated_list
from pipeline.core.errors import UserError
from pipeline.prediction.image_inputs import find_images
from pipeline.schemas.adapted_support import SupportSummary
from pipeline.schemas.model_metadata import read_model_metadata
from pipeline.workflows.model_loading import (
    load_for_command,
    resolve_model_directory,
    resolve_support,
)

logger = logging.getLogger(__name__)

_MAX_STEM_LENGTH = 50


def explain_images(
    model: str,
    images: Sequence[str],
    output_directory: Path,
    *,
    support: str | None = None,
    label: str | None = None,
    device: str | None = None,
) -> None:
    """Write one figure per image and per explained class, and print their paths.

    See docs/explain.md for the options.

    Raises:
        UserError: If the input is invalid.
    """
    model_directory = resolve_model_directory(model)
    preprocessing = read_model_metadata(model_directory).preprocessing
    paths = find_images(images)
    support_set = resolve_support(model_directory, support)
    if isinstance(support_set, SupportSummary):
        raise UserError(
            f"{model} stores an adapted state without its support images, which explanations "
            "show. Pass the best/ directory of its run as MODEL, or pass --support."
        )
    if label is not None and label not in support_set.classes:
        raise UserError(
            f"the support set has no class {label!r}. Choose --label from "
            f"{format_truncated_list(support_set.classes)}."
        )
    queries = [read_image(path, preprocessing) for path in paths]
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot write to {output_directory} ({error.strerror}). Pass another --out."
        ) from error

    classifier = load_for_command(model_directory, support_set, device=device, precision="fp32")
    from pipeline.explanation.explainer import Explainer

    explainer = Explainer(classifier)
    explained_classes, logged_omissions = set(), set()
    for path, pixels in zip(paths, queries, strict=True):
        explanation = explainer.explain_image(pixels, Path(path).name, label)
        figure_path = _save_figure(explanation.figure, output_directory, Path(path).stem)
        _print_escaped(f"{figure_path}: {path} {explanation.summary}")
        for omission in explanation.omissions:
            if omission not in logged_omissions:
                logged_omissions.add(omission)
                logger.info(omission)
        if (class_name := explanation.class_name) not in explained_classes:
            explained_classes.add(class_name)
            if figure := explainer.draw_prototypes(class_name):
                figure_path = _save_figure(figure, output_directory, f"prototypes-{class_name}")
                _print_escaped(f"{figure_path}: the prototypes of {class_name}")


def _save_figure(figure: Image.Image, directory: Path, name: str) -> Path:
    """Write a PNG named after `name`, with a numeric suffix if that file exists."""
    stem = re.sub(r"[^\w.-]+", "_", name).lstrip(".-")[:_MAX_STEM_LENGTH] or "image"
    candidates = (directory / f"{stem}{f'-{n}' if n > 1 else ''}.png" for n in itertools.count(1))
    path = next(candidate for candidate in candidates if not candidate.exists())
    with path.open("xb") as file:
        figure.save(file, "PNG", compress_level=3)
    return path


def _print_escaped(line: str) -> None:
    """Print `line`, escaping the control characters that a file name can contain."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), flush=True)
