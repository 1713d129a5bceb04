"""Verify candidate pairs: align the two images, and test whether their fine detail agrees."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_prep.duplicates.candidates import Candidates
from data_prep.duplicates.features import (
    THUMBNAIL_SIZE,
    Floats,
    Indices,
    Thumbnails,
    compute_coarse_features,
    compute_fine_features,
    get_pixel_centers,
)

_GRID_RADIUS = 0.85
_REGION_SIGMA = 0.09
_MIN_COARSE_CORRELATION = 0.8
# The score that a pair needs, by its amount of detail. Distinct images with little detail, such as
# straight scratches, can be aligned closely, and so can distinct drawings of one shape.
_PHOTO_THRESHOLDS = ((0.04, 0.12, 0.2, 0.35), (4.0, 1.5, 1.15, 0.9))
_DRAWING_THRESHOLDS = ((0.12, 0.2, 0.3, 0.7), (5.0, 2.6, 2.2, 1.9))


class Matches(NamedTuple):
    """Pairs of images that show the same scene."""

    pairs: Indices
    """[matches, 2]."""
    scores: Floats
    """[matches]: the Fisher transform (arctanh) of the correlation of the aligned fine features."""


class PairScores(NamedTuple):
    """How well the images of each pair agree once they are aligned, [pairs] each."""

    scores: Floats
    """As `Matches.scores`."""
    is_match: NDArray[np.bool_]
    """Whether the score is too high for distinct images that have no background in common."""
    local_differences: Floats
    """The largest mean squared difference of the fine features in any small region."""


class _Alignment(NamedTuple):
    transforms: Floats
    correlations: Floats
    detail: Floats
    """[pairs]: the amount of detail that the correlation is based on."""
    residuals: Floats
    """[pairs, m]: the difference of the aligned features at each point of the grid."""


def verify_candidates(candidates: Candidates, thumbnails: Thumbnails) -> Matches:
    """Return the candidates whose score is too high for distinct images."""
    pairs, coarse = _align_coarse_features(candidates, thumbnails)
    is_promising = coarse.correlations > _MIN_COARSE_CORRELATION
    pairs = pairs[is_promising]
    scores, is_match, _ = _score_fine_features(thumbnails, pairs, coarse.transforms[is_promising])
    return Matches(pairs[is_match], scores[is_match])


def score_candidates(candidates: Candidates, thumbnails: Thumbnails) -> PairScores:
    """Return the scores of every candidate, including those that do not match."""
    pairs, coarse = _align_coarse_features(candidates, thumbnails)
    return _score_fine_features(thumbnails, pairs, coarse.transforms)


def _align_coarse_features(
    candidates: Candidates, thumbnails: Thumbnails
) -> tuple[Indices, _Alignment]:
    pairs = np.stack([candidates.queries, candidates.targets], 1)
    features = _compute_pair_features(compute_coarse_features, thumbnails, pairs)
    return pairs, _refine_transforms(*features, candidates.transforms, 4)


def _score_fine_features(thumbnails: Thumbnails, pairs: Indices, transforms: Floats) -> PairScores:
    """Score `pairs` [pairs, 2], starting from their coarse `transforms`."""
    features = _compute_pair_features(compute_fine_features, thumbnails, pairs)
    _, correlations, detail, residuals = _refine_transforms(*features, transforms, 3)
    scores = np.arctanh(correlations.clip(0, 0.9999))
    thresholds = np.where(
        _detect_drawings(thumbnails[pairs.ravel()]).reshape(-1, 2).any(1),
        np.interp(detail, *_DRAWING_THRESHOLDS),
        np.interp(detail, *_PHOTO_THRESHOLDS),
    )
    local_differences = (np.square(residuals) @ _make_region_operator()).max(1)
    return PairScores(scores, scores > thresholds, local_differences)


def _compute_pair_features(
    compute_features: Callable[[Thumbnails], Floats], thumbnails: Thumbnails, pairs: Indices
) -> tuple[Floats, Floats]:
    indices, inverse = np.unique(pairs, return_inverse=True)
    features = compute_features(thumbnails[indices])
    return features[inverse[:, 0]], features[inverse[:, 1]]


def _detect_drawings(thumbnails: Thumbnails) -> NDArray[np.bool_]:
    """Return whether each image is mostly one gray level, with shapes of much higher contrast."""
    pixel_indices, _ = _make_grid(THUMBNAIL_SIZE)
    values = thumbnails.reshape(-1, THUMBNAIL_SIZE**2)[:, pixel_indices].astype(np.float32)
    deviations = np.abs(values - np.median(values, 1, keepdims=True))
    is_background = deviations < 0.04 * deviations.max(1, keepdims=True)
    return np.asarray(is_background.mean(1) > 0.45)


def _refine_transforms(
    queries: Floats, targets: Floats, transforms: Floats, step_count: int
) -> _Alignment:
    """Refine affine `transforms` by inverse compositional Gauss-Newton steps.

    Args:
        queries: Feature maps [pairs, size, size].
        targets: Feature maps of the same shape.
        transforms: Initial maps [pairs, 2, 3] from target to query coordinates.
        step_count: The number of steps.
    """
    size = targets.shape[-1]
    pixel_indices, points = _make_grid(size)
    flat_targets = targets.reshape(len(targets), size * size)

    def read_targets(offset: int) -> Floats:
        return flat_targets.take(pixel_indices + offset, 1)

    template = read_targets(0)
    gradients = np.stack([read_targets(step) - read_targets(-step) for step in (1, size)], 1)
    jacobian = (gradients[:, :, None] * (points * (size / 4))).reshape(-1, 6, len(pixel_indices))
    hessian = jacobian @ jacobian.mT
    inverse_hessian = np.linalg.inv(hessian + np.eye(6, dtype=np.float32) * size)
    for _ in range(step_count):
        warped, is_valid = _sample_bilinear(queries, transforms @ points)
        residuals = (warped - template) * is_valid
        step = (inverse_hessian @ (jacobian @ residuals[..., None])).reshape(-1, 2, 3)
        transforms = transforms - transforms[..., :2] @ step
    warped, is_valid = _sample_bilinear(queries, transforms @ points)
    warped, template = warped * is_valid, template * is_valid
    norms = np.sqrt(np.vecdot(warped, warped) * np.vecdot(template, template))
    # The smaller eigenvalue of the structure tensor is near zero for parallel lines.
    gradients *= is_valid[:, None]
    detail = np.linalg.eigvalsh(gradients @ gradients.mT)[:, 0] / len(pixel_indices)
    correlations = np.vecdot(warped, template) / (norms + 1e-6)
    return _Alignment(transforms, correlations, detail, warped - template)


def _sample_bilinear(maps: Floats, points: Floats) -> tuple[Floats, Floats]:
    """Read `maps` [n, size, size] at `points` [n, 2, m]. Also return 1 for points in the disk."""
    size = maps.shape[-1]
    is_valid = (np.square(points).sum(1) < 0.95**2).astype(np.float32)
    positions = np.clip(points * (size / 2) + (size - 1) / 2, 0, size - 1.001)
    corners = np.floor(positions)
    x_fraction, y_fraction = (positions - corners).swapaxes(0, 1)
    indices = (corners[:, 1] * size + corners[:, 0]).astype(np.intp)
    indices += np.arange(len(maps))[:, None] * size**2
    values = maps.ravel()
    top, bottom = values.take(indices), values[size:].take(indices)
    top += (values[1:].take(indices) - top) * x_fraction
    bottom += (values[size + 1 :].take(indices) - bottom) * x_fraction
    return top + (bottom - top) * y_fraction, is_valid


@cache
def _make_grid(size: int) -> tuple[Indices, Floats]:
    """Return the flat indices and the coordinates [3, m] of a checkerboard of central pixels."""
    centers = get_pixel_centers(size)
    rows, columns = np.indices((size, size)).reshape(2, -1)
    x, y = centers[columns], centers[rows]
    indices = np.flatnonzero((np.hypot(x, y) < _GRID_RADIUS) & ((rows + columns) % 2 == 0))
    return indices, np.stack([x[indices], y[indices], np.ones_like(x[indices])])


@cache
def _make_region_operator() -> Floats:
    """Return Gaussian weights [m, regions] that average the fine grid over overlapping regions."""
    points = _make_grid(THUMBNAIL_SIZE)[1][:2]
    centers = _make_grid(THUMBNAIL_SIZE // 3)[1][:2]
    squared_distances = np.square(points[:, :, None] - centers[:, None]).sum(0)
    weights = np.exp(-0.5 * squared_distances / _REGION_SIGMA**2)
    return np.asarray(weights / weights.sum(0), np.float32)
