"""`Classifier`: a saved model, adapted to a support set."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data_prep.images.preprocessing import Pixels
from fsl_models import choose_refinement
from fsl_models.errors import ModelError, check_fixed_way
from fsl_models.interface import FewShotModel
from pipeline.core.devices import disable_tf32, select_device
from pipeline.core.errors import DivergedError, UserError
from pipeline.evaluation.temperature_scaling import (
    compute_probabilities,
    describe_calibration,
    interpolate_temperature,
)
from pipeline.models import rejection
from pipeline.models.adapted_support import AdaptedSupport, load_adapted_support
from pipeline.models.factory import copy_state_dict
from pipeline.models.serialization import load_network, save_model
from pipeline.prediction.adaptation import (
    Adaptation,
    compute_adaptation,
    convert_stored_state,
    explain_missing_rule,
)
from pipeline.prediction.image_inputs import (
    ImageSources,
    UnreadableHandler,
    decode_chunks,
    iter_images,
    raise_unreadable_error,
)
from pipeline.prediction.labeled_images import LabeledImages, read_support_set
from pipeline.prediction.model_paths import check_output_path
from pipeline.prediction.pixel_embedder import PixelEmbedder
from pipeline.prediction.predictions import Classification, Prediction, iter_predictions
from pipeline.prediction.refined_support import refine_support
from pipeline.schemas.adapted_support import SupportSummary
from pipeline.schemas.model_metadata import ModelMetadata, read_model_metadata
from pipeline.schemas.support_set import SupportSet, load_stored_support


class Classifier:
    """Classifies images into the classes of a support set. `pipeline.load_model` creates one.

    A closed-set model has a stored support set. Any other model needs `with_support` first. In
    a registered or exported model, the adapted state replaces the support images.

    Images are given as one or any iterable of: a file, a directory, an encoded file's bytes, a
    Pillow image, a uint8 array [height, width, channels], or a uint16 or float32 array
    [height, width]. Invalid input raises `UserError`.
    """

    def __init__(
        self,
        model: FewShotModel,
        metadata: ModelMetadata,
        support: SupportSet | AdaptedSupport | None,
    ) -> None:
        self.model = model
        self.metadata = metadata
        self._embedder = PixelEmbedder(model, metadata)
        self.device = self._embedder.device
        self._support = support

    def __repr__(self) -> str:
        options = self.metadata.config.model
        support = f"{len(self.classes)} classes" if self.has_support else "no support set"
        return f"<Classifier {options.head} on {options.backbone}, {support}>"

    def with_support(self, support: LabeledImages | SupportSet) -> Classifier:
        """Return a new classifier for the classes of `support`, with the same weights.

        Args:
            support: A directory with one subdirectory per class, an archive, a label table, or a
                mapping from class name to images. It needs at least two classes.
        """
        if not isinstance(support, SupportSet):
            support = read_support_set(support, self.metadata.preprocessing)
        try:
            head_name = self.metadata.config.model.head
            check_fixed_way(head_name, self.model.fixed_way, len(support.classes))
        except ModelError as error:
            raise UserError(str(error)) from None
        return Classifier(self.model, self.metadata, support)

    def with_unlabelled(
        self,
        images: ImageSources,
        *,
        refinement: str | None = None,
        on_unreadable: UnreadableHandler = raise_unreadable_error,
    ) -> Classifier:
        """Return a classifier whose classes are refined by unlabelled images of them.

        It has the adapted state, a temperature of its own, and no support image.

        Args:
            images: The unlabelled images, which are consumed lazily.
            refinement: `means` or `descriptors`. The default depends on the head.
            on_unreadable: As for `stream`.
        """
        try:
            method = choose_refinement(self.metadata.config.model.head, refinement)
        except ModelError as error:
            raise UserError(str(error)) from None
        chunks = decode_chunks(iter_images(images), self.metadata.preprocessing, on_unreadable)
        pixel_batches = (chunk.pixels for chunk in chunks)
        refined = refine_support(
            self._embedder, self.support, self.adaptation, self.temperature, pixel_batches, method
        )
        return Classifier(self.model, self.metadata, refined)

    def predict(
        self, images: ImageSources, *, top_k: int = 1, reject_unknown: bool = False
    ) -> list[Prediction]:
        """Return one prediction per image, in order. See `stream` for the arguments."""
        return list(self.stream(images, top_k=top_k, reject_unknown=reject_unknown))

    def stream(
        self,
        images: ImageSources,
        *,
        top_k: int = 1,
        reject_unknown: bool = False,
        on_unreadable: UnreadableHandler = raise_unreadable_error,
    ) -> Iterator[Prediction]:
        """Yield the predictions of `predict`, with a bounded number of images in memory.

        Args:
            images: The images, which are consumed lazily.
            top_k: The number of labels in each prediction's `top`.
            reject_unknown: Leave `label` empty for an image that is unlike every class. About 5%
                of the images of known classes are rejected too.
            on_unreadable: Called for each unreadable image, which is skipped if the call returns.
        """
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, got {top_k}.")
        if reject_unknown:
            self.get_rejection_rule()
        classes = self.classes
        for chunk in decode_chunks(iter_images(images), self.metadata.preprocessing, on_unreadable):
            classification = self.classify_and_reject(chunk.pixels)
            yield from iter_predictions(
                classification, chunk.paths, classes, top_k=top_k, reject_unknown=reject_unknown
            )

    def probabilities(self, images: ImageSources) -> NDArray[np.float64]:
        """Return probabilities [images, classes], with columns in the order of `classes`."""
        chunks = decode_chunks(iter_images(images), self.metadata.preprocessing)
        batches = [self.classify_pixels(chunk.pixels) for chunk in chunks]
        return np.concatenate([np.empty((0, len(self.classes))), *batches])

    def save(self, folder: str | Path) -> None:
        """Write the model and its support set to a directory, which must be new or empty."""
        directory = Path(folder).expanduser().absolute()
        check_output_path(directory)
        state_dict = copy_state_dict(self.model)
        if isinstance(self._support, AdaptedSupport):
            save_model(directory, state_dict, self.metadata, adapted_support=self._support)
        else:
            save_model(directory, state_dict, self.metadata, self._support)

    def without_images(self) -> Classifier:
        """Return an equivalent classifier that has the adapted state, but no support image."""
        return Classifier(self.model, self.metadata, self.get_adapted_support())

    def get_adapted_support(self) -> AdaptedSupport:
        """Return the adapted state in storable form, or raise UserError if it contains images."""
        if isinstance(self._support, AdaptedSupport):
            return self._support
        return AdaptedSupport.from_state(self.model, self.support, *self.adaptation)

    @property
    def has_support(self) -> bool:
        """Whether the classifier has classes to predict."""
        return self._support is not None

    @property
    def has_support_images(self) -> bool:
        """Whether `support` is available."""
        return isinstance(self._support, SupportSet)

    @property
    def support(self) -> SupportSet:
        """The support set with its images. Raises UserError unless `has_support_images`."""
        if not isinstance(self._support, SupportSet):
            raise UserError("this model has no stored support images. Call with_support() first.")
        return self._support

    @property
    def _support_summary(self) -> SupportSet | SupportSummary:
        return self._support.summary if isinstance(self._support, AdaptedSupport) else self.support

    @property
    def classes(self) -> list[str]:
        """The class names, in sorted order."""
        return list(self._support_summary.classes)

    @property
    def _refined_temperature(self) -> float | None:
        return self._support.temperature if isinstance(self._support, AdaptedSupport) else None

    @cached_property
    def temperature(self) -> float:
        """The calibration temperature for this support set's way and shot, or its refinement."""
        if self._refined_temperature is not None:
            return self._refined_temperature
        way, shot = len(self.classes), self._support_summary.median_shot
        return interpolate_temperature(self.metadata.calibration, way, shot)

    @property
    def calibration(self) -> str:
        """A description of the measured calibration error for this way and shot."""
        way, shot = len(self.classes), self._support_summary.median_shot
        description = describe_calibration(self.metadata.calibration, way, shot)
        if self._refined_temperature is None:
            return description
        return (
            "The classes are refined, and calibrated on the unlabelled images to the confidence "
            f"of the unrefined classes. For those: {description}"
        )

    @cached_property
    def adaptation(self) -> Adaptation:
        """The result of adapting to the support set, computed on first use."""
        if isinstance(self._support, AdaptedSupport):
            state = convert_stored_state(self._embedder, self._support)
            return Adaptation(state, self._support.class_offsets, self._support.rejection_rule)
        return compute_adaptation(self._embedder, self.support)

    def get_rejection_rule(self) -> rejection.RejectionRule:
        """Return the rule that `reject_unknown` applies, or raise UserError if there is none."""
        if (rule := self.adaptation.rejection_rule) is not None:
            return rule
        reason = explain_missing_rule(self._embedder, self._support_summary)
        raise UserError(f"unknown images cannot be rejected: {reason}.")

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of a preprocessed image: (size, size, channels)."""
        return self._embedder.image_shape

    def classify_pixels(self, pixels: Pixels) -> NDArray[np.float64]:
        """Return only the probabilities [n, classes] of `classify_and_reject`."""
        return self.classify_and_reject(pixels).probabilities

    @torch.no_grad()
    @disable_tf32()
    def classify_and_reject(self, pixels: Pixels) -> Classification:
        """Classify preprocessed images [n, size, size, channels], and apply the rejection rule.

        Raises:
            DivergedError: If a prediction is not finite.
        """
        state, class_offsets, rule = self.adaptation
        batches, descriptors = [], []
        for embedding, batch_descriptors in self._embedder.embed_batches(pixels):
            batches.append(self.model.score(state, embedding.as_query))
            descriptors.append(batch_descriptors)
        scores = (torch.cat(batches).float().cpu() - class_offsets).numpy()
        if not np.isfinite(scores.max(1)).all():
            raise DivergedError("the model's predictions are not finite")
        is_unknown = np.zeros(len(pixels), bool)
        if rule is not None:
            is_unknown = rule.find_unknown(torch.cat(descriptors)).numpy()
        return Classification(compute_probabilities(scores, self.temperature), is_unknown)

    def to_model_input(self, pixels: Pixels) -> Tensor:
        """Convert uint8 [n, size, size, channels] to normalized [n, channels, size, size]."""
        return self._embedder.to_model_input(pixels)


def load_classifier(
    model_directory: Path, *, device: str | None = None, precision: str | None = None
) -> Classifier:
    """Load a model directory, with its stored support set if it has one.

    See `pipeline.load_model` for the arguments.
    """
    if precision not in (None, "fp32", "bf16"):
        raise UserError(f"precision must be 'fp32' or 'bf16', got {precision!r}.")
    metadata = read_model_metadata(model_directory)
    network = load_network(model_directory, select_device(device), precision)
    support = load_stored_support(model_directory) or load_adapted_support(model_directory)
    return Classifier(network, metadata, support)
