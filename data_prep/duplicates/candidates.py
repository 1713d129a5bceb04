"""Propose pairs of images that may be copies, each with an estimate of the transform between them.

A descriptor is the angular Fourier transform of concentric rings of a coarse feature map. Its
magnitudes do not change under rotation or mirroring, and its phases give the angle. Crops are
covered by describing the query at many centers and scales.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_prep.duplicates.features import (
    COARSE_SIZE,
    Floats,
    Indices,
    get_pixel_centers,
    normalize_rows,
)

Descriptors = NDArray[np.complex64]
"""[..., rings * harmonics], of unit length."""

_RING_RADII = np.array([0.14, 0.28, 0.42, 0.56, 0.7])
_HARMONIC_COUNT = 9
_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)
_SHIFTS = (0, -0.1, 0.1, -0.2, 0.2)
# [crops, 3]: scale, x and y. The first is the whole image.
_CROPS = np.array(list(product((1, 0.87, 0.75), _SHIFTS, _SHIFTS)), np.float32)
DESCRIPTOR_LENGTH = len(_RING_RADII) * _HARMONIC_COUNT

_SHORTLIST_LENGTH = 24
_CROPS_PER_TARGET = 3
_CANDIDATES_PER_QUERY = 4
_MIN_CROPPED_CORRELATION = 0.6
_MIN_UNCROPPED_CORRELATION = 0.85
_MAX_LEAF_SIZE = 1024
_TREE_COUNT = 3


class Candidates(NamedTuple):
    """Pairs of image indices, [pairs] each."""

    queries: Indices
    targets: Indices
    transforms: Floats
    """[pairs, 2, 3]: the affine map from (x, y, 1) in the target to (x, y) in the query."""


def compute_descriptors(features: Floats, crop_count: int = 1) -> Descriptors:
    """Describe coarse feature maps [n, size, size] at `crop_count` crops: [n, crops, length]."""
    values = features.reshape(len(features), -1) @ _make_ring_operator(crop_count)
    return normalize_rows(values.reshape(len(features), crop_count, -1)).view(np.complex64)


def propose_cropped_pairs(
    query_features: Floats, queries: Indices, descriptors: Descriptors, targets: Indices
) -> Candidates:
    """Find the few `targets` that best match a crop of each query, at any angle.

    Args:
        query_features: The coarse feature maps of `queries`.
        queries: Image indices.
        descriptors: The descriptors of all images, [images, length].
        targets: Image indices. They may include the queries.
    """
    crops = compute_descriptors(query_features, len(_CROPS))
    invariants = _compute_invariants(descriptors[targets])
    similarities = _compute_invariants(crops) @ invariants.T  # [queries, crops, targets]
    best_similarities = similarities.max(1)
    # Bursts and exported copies usually have consecutive file names.
    best_similarities[np.abs(queries[:, None] - targets) <= 2] = 2
    shortlist = _select_largest(best_similarities, _SHORTLIST_LENGTH)
    rows = np.arange(len(queries))[:, None]
    crop_indices = _select_largest(similarities[rows, :, shortlist], _CROPS_PER_TARGET)
    correlations = _correlate_rotations(
        crops[rows[..., None], crop_indices], descriptors[targets[shortlist]][:, :, None]
    ).reshape(*shortlist.shape, -1)
    best_correlations = correlations.max(-1)
    best_correlations[queries[:, None] == targets[shortlist]] = -2
    best = _select_largest(best_correlations, _CANDIDATES_PER_QUERY)
    query_rows, ranks = np.nonzero(best_correlations[rows, best] > _MIN_CROPPED_CORRELATION)
    selected = query_rows, best[query_rows, ranks]
    crop_ranks, rotations = np.divmod(correlations[selected].argmax(-1), 2 * len(_ANGLES))
    transforms = _make_transforms(crop_indices[*selected, crop_ranks], rotations)
    return Candidates(queries[query_rows], targets[shortlist[selected]], transforms)


def propose_uncropped_pairs(descriptors: Descriptors) -> Iterator[Candidates]:
    """Yield the nearest neighbors among all images that match closely, in O(n log n) time."""
    invariants = _compute_invariants(descriptors)
    rng = np.random.default_rng(0)
    image_count = len(descriptors)
    pair_keys = []
    for _ in range(1 if image_count <= _MAX_LEAF_SIZE else _TREE_COUNT):
        for leaf in _partition_randomly(invariants, np.arange(image_count), rng):
            similarities = invariants[leaf] @ invariants[leaf].T
            np.fill_diagonal(similarities, -2)
            for _ in range(3):
                nearest = np.arange(len(leaf)), similarities.argmax(1)
                pairs = np.sort([leaf, leaf[nearest[1]]], 0)
                is_close = similarities[nearest] > _MIN_UNCROPPED_CORRELATION
                pair_keys.append((pairs[0] * image_count + pairs[1])[is_close])
                similarities[nearest] = -2
    unique_keys = np.unique(np.concatenate(pair_keys))
    for start in range(0, len(unique_keys), 256):
        queries, targets = np.divmod(unique_keys[start : start + 256], image_count)
        yield orient_pairs(descriptors, queries, targets, _MIN_UNCROPPED_CORRELATION)


def orient_pairs(
    descriptors: Descriptors, queries: Indices, targets: Indices, min_correlation: float = -1
) -> Candidates:
    """Find the best rotation and mirroring of each pair, and drop those under `min_correlation`."""
    correlations = _correlate_rotations(descriptors[queries], descriptors[targets])
    is_close = correlations.max(1) >= min_correlation
    rotations = correlations[is_close].argmax(1)
    transforms = _make_transforms(np.zeros_like(rotations), rotations)
    return Candidates(queries[is_close], targets[is_close], transforms)


def correlate_pairs(descriptors: Descriptors, queries: Indices, targets: Indices) -> Floats:
    """Return each pair's correlation at its best rotation. `queries` and `targets` broadcast."""
    return np.asarray(_correlate_rotations(descriptors[queries], descriptors[targets]).max(1))


def _partition_randomly(
    vectors: Floats, indices: Indices, rng: np.random.Generator
) -> Iterator[Indices]:
    """Yield the leaves of a random projection tree over `vectors[indices]`."""
    if len(indices) <= _MAX_LEAF_SIZE:
        yield indices
        return
    direction = rng.standard_normal((vectors.shape[1],), np.float32)
    for half in np.array_split(indices[np.argsort(vectors[indices] @ direction)], 2):
        yield from _partition_randomly(vectors, half, rng)


def _compute_invariants(descriptors: Descriptors) -> Floats:
    """Return unit vectors of the magnitudes, less the spectrum that all images have in common."""
    magnitudes: Floats = np.sqrt(np.abs(descriptors)).astype(np.float32, copy=False)
    typical = _get_typical_spectrum()
    return normalize_rows(magnitudes - (magnitudes @ typical)[..., None] * typical)


@cache
def _get_typical_spectrum() -> Floats:
    """Return the unit vector of `_compute_invariants`' magnitudes for smoothed white noise."""
    power = np.square(_make_ring_operator(1)).sum(0).reshape(-1, 2).sum(1)
    return normalize_rows(power**0.25)


def _correlate_rotations(queries: Descriptors, targets: Descriptors) -> Floats:
    """Return the correlation at each angle, without and then with mirroring: [..., 2 * angles]."""
    products = np.concatenate([queries * targets.conj(), queries * targets], -1).view(np.float32)
    correlations = products.reshape(-1, 2 * DESCRIPTOR_LENGTH) @ _make_rotation_operator()
    return np.asarray(correlations).reshape(*products.shape[:-1], 2 * len(_ANGLES))


def _make_transforms(crop_indices: Indices, rotations: Indices) -> Floats:
    """Convert indices into `_CROPS` and into the result of `_correlate_rotations` to [n, 2, 3]."""
    scale, x, y = _CROPS[crop_indices].T
    is_mirrored, angle_indices = np.divmod(rotations, len(_ANGLES))
    cos, sin = scale * np.cos(_ANGLES[angle_indices]), scale * np.sin(_ANGLES[angle_indices])
    sign = 1 - 2 * is_mirrored
    return np.array([[cos, -sin * sign, x], [sin, cos * sign, y]], np.float32).transpose(2, 0, 1)


def _select_largest(values: Floats, count: int) -> Indices:
    """Return the indices of up to `count` largest values along the last axis, in any order."""
    count = min(count, values.shape[-1])
    return np.argpartition(values, -count)[..., -count:]


@cache
def _make_rotation_operator() -> Floats:
    phases = np.tile(np.arange(_HARMONIC_COUNT), len(_RING_RADII))[:, None] * _ANGLES
    operator = np.stack([np.cos(phases), -np.sin(phases)], 1)
    return operator.reshape(-1, len(_ANGLES)).astype(np.float32)


@cache
def _make_ring_operator(crop_count: int) -> Floats:
    """Return the matrix from a flat feature map to interleaved real and imaginary coefficients."""
    angles = _ANGLES[::2]
    scale, x, y = _CROPS[:crop_count].T[..., None, None]
    radii = scale * _RING_RADII[:, None]

    def get_linear_weights(coordinates: NDArray[np.float64]) -> Floats:
        distances = np.abs(coordinates[..., None] - get_pixel_centers(COARSE_SIZE))
        return np.maximum(0, 1 - distances * COARSE_SIZE / 2).astype(np.float32)

    y_weights = get_linear_weights(y + radii * np.sin(angles))  # [crops, rings, angles, size]
    x_weights = get_linear_weights(x + radii * np.cos(angles))
    samples = y_weights[..., :, None] * x_weights[..., None, :]
    phases = np.arange(_HARMONIC_COUNT)[:, None] * angles
    basis = np.stack([np.cos(phases), -np.sin(phases)], 1)
    basis[0] /= np.sqrt(2)  # Every other harmonic also stands for its negative frequency.
    ring_bases = np.sqrt(_RING_RADII)[:, None, None] * basis.reshape(-1, len(angles))
    operator = ring_bases.astype(np.float32) @ samples.reshape(*samples.shape[:3], -1)
    return np.ascontiguousarray(operator.reshape(-1, COARSE_SIZE**2).T)
