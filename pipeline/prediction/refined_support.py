"""Refining a support set's classes with unlabelled images, and calibrating the result.

Refinement moves the classes toward each other, which changes the scale of the scores. Without
labels, the best estimate of the accuracy is the calibrated confidence of the unrefined classes. So
the new temperature gives that mean confidence to images that are held out from the refinement.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from data_prep.images.preprocessing import Pixels
from fsl_models.interface import AdaptedState, Embedding
from fsl_models.refinement import UnlabelledSums, apply_unlabelled_sums, sum_unlabelled
from pipeline.core.devices import disable_tf32
from pipeline.core.errors import UserError
from pipeline.evaluation.shot_correction import compute_remaining_bias
from pipeline.evaluation.temperature_scaling import Scores, match_confidence
from pipeline.models.adapted_support import AdaptedSupport
from pipeline.prediction.adaptation import Adaptation
from pipeline.prediction.pixel_embedder import PixelEmbedder, concatenate_batches
from pipeline.schemas.support_set import SupportSet

_MAX_PROBE_COUNT = 256
_FOLD_COUNT = 8


@torch.no_grad()
@disable_tf32()
def refine_support(
    embedder: PixelEmbedder,
    support: SupportSet,
    adaptation: Adaptation,
    temperature: float,
    pixel_batches: Iterable[Pixels],
    method: str,
) -> AdaptedSupport:
    """Return the refined state, with its class offsets and its temperature.

    Args:
        embedder: The model.
        support: The labelled images.
        adaptation: The result of adapting to `support`.
        temperature: The calibration of `adaptation`.
        pixel_batches: The unlabelled images, [n, size, size, channels] each, consumed lazily.
        method: As for `refine_state`.

    Raises:
        UserError: If there is no unlabelled image.
    """
    model, (state, offsets, rule) = embedder.model, adaptation
    features = concatenate_batches(
        [e.as_support for e, _ in embedder.embed_support(support.pixels)]
    )
    labels = torch.tensor(support.labels, device=embedder.device)

    def sum_batches(batches: Iterable[Embedding]) -> UnlabelledSums:
        return sum_unlabelled(model, state, batches, method, offsets.to(embedder.device))

    def refine_with_sums(sums: UnlabelledSums) -> AdaptedState:
        return apply_unlabelled_sums(model, state, features, labels, sums, method)

    def score_batch(state: AdaptedState, offsets: Tensor, batch: Embedding) -> Scores:
        return (model.score(state, batch.as_query).float().cpu() - offsets).numpy()

    probes = _ProbeSample()
    batches = (e for pixels in pixel_batches for e, _ in embedder.embed_batches(pixels))
    sums = sum_batches(probes.sample_stream(batches))
    if not probes.image_count:
        raise UserError("no unlabelled image could be read. Pass at least one.")
    refined_offsets = offsets * compute_remaining_bias(support.shot_counts, probes.image_count)
    unrefined_scores, held_out_scores = [], []
    for fold in probes.iter_folds():
        fold_state = refine_with_sums(sums.subtract(sum_batches([fold])))
        held_out_scores.append(score_batch(fold_state, refined_offsets, fold))
        unrefined_scores.append(score_batch(state, offsets, fold))
    refined_temperature = match_confidence(
        np.concatenate(held_out_scores), np.concatenate(unrefined_scores), temperature
    )
    refined = AdaptedSupport.from_state(
        model, support, refine_with_sums(sums), refined_offsets, rule
    )
    return refined._replace(temperature=refined_temperature)


class _ProbeSample:
    """Up to `_MAX_PROBE_COUNT` evenly spaced images of a stream, which may be sorted by class."""

    def __init__(self) -> None:
        self.image_count = 0
        self._stride = 1
        self._probes: list[Embedding] = []

    def sample_stream(self, batches: Iterable[Embedding]) -> Iterator[Embedding]:
        """Yield `batches` unchanged, and copy the sampled images."""
        for batch in batches:
            for index in range(len(batch.as_query[0])):
                if self.image_count % self._stride == 0:
                    parts = ([layer[index, None].clone() for layer in part] for part in batch)
                    self._probes.append(Embedding(*parts))
                if len(self._probes) > _MAX_PROBE_COUNT:
                    self._probes, self._stride = self._probes[::2], 2 * self._stride
                self.image_count += 1
            yield batch

    def iter_folds(self) -> Iterator[Embedding]:
        """Yield the sample as up to `_FOLD_COUNT` batches."""
        for offset in range(min(_FOLD_COUNT, len(self._probes))):
            parts = zip(*self._probes[offset::_FOLD_COUNT], strict=True)
            yield Embedding(*(concatenate_batches(list(part)) for part in parts))
