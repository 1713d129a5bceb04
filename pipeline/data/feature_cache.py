"""A frozen timm backbone's features, computed once per image and machine.

Each network has a directory of immutable chunks. A chunk is a .npy file of records: the digest
of an image's pixels, and the raw bytes [h, w, c] of its feature map at each layer. So datasets
share the features of the images that they have in common.
"""

from __future__ import annotations

import hashlib
import io
import uuid
import zlib
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor, nn

from data_prep.cache import compute_digest, get_cache_directory
from data_prep.progress import track_progress
from fsl_models.backbones.base import Backbone
from fsl_models.backbones.timm_concatenation import ConcatenatedBackbone, concatenate_outputs
from fsl_models.backbones.timm_model import CacheableBackbone
from fsl_models.interface import FewShotModel
from fsl_models.options import ModelOptions
from fsl_models.registry import resolve_pooling
from pipeline.core.atomic_io import write_atomically
from pipeline.data.episodes import Indices
from pipeline.data.images import load_images, to_device

if TYPE_CHECKING:
    from data_prep import Split

FORMAT_VERSION = 2
_DIGEST_DTYPE = np.dtype("S32")
_BATCH_SIZES = {"cpu": 8, "cuda": 128}
# A chunk ends at either limit, which bounds the memory and the work that an interruption loses.
_MAX_CHUNK_BYTES, _MAX_CHUNK_BATCHES = 256_000_000, 128


def uses_feature_cache(model: FewShotModel) -> bool:
    """Return whether the backbone's output is cached. Built-in backbones are too cheap for it."""
    backbone = model.backbone
    is_trainable = any(parameter.requires_grad for parameter in backbone.parameters())
    is_cacheable = isinstance(backbone, CacheableBackbone | ConcatenatedBackbone)
    return is_cacheable and not is_trainable and not model.mirror


class FeatureKind(NamedTuple):
    """Configurations of the same kind share their stored features."""

    backbone: str
    input_size: int
    pooling: str


def get_feature_kind(options: ModelOptions) -> FeatureKind:
    """Return the kind of feature that a model with `options` reads. It has one network."""
    return FeatureKind(options.backbone, options.input_size, resolve_pooling(options))


class FeatureCache:
    """The stored features of the images with `digests`, for a model with `uses_feature_cache`.

    A concatenation reads the features of its members, so it needs no computation of its own.
    """

    def __init__(self, model: FewShotModel, digests: NDArray[np.bytes_]) -> None:
        backbone = model.backbone
        members = backbone.members if isinstance(backbone, ConcatenatedBackbone) else [backbone]
        self._caches = [_NetworkCache(member, model.layers, digests) for member in members]

    @property
    def missing_rows(self) -> Indices:
        """The indices of the images whose features are not all stored."""
        return np.unique(np.concatenate([cache.missing_rows for cache in self._caches]))

    def compute_missing_features(self, split: Split) -> None:
        """Complete the cache from `split`, which has these images. Other processes wait."""
        for cache in self._caches:
            cache.compute_missing_features(split)

    def load_feature_maps(self, rows: Indices, device: torch.device) -> list[Tensor]:
        """Return the backbone's output [n, c, h, w] for each layer, the earliest first."""
        outputs = [cache.load_feature_maps(rows, device) for cache in self._caches]
        return concatenate_outputs(outputs) if len(outputs) > 1 else outputs[0]


class _NetworkCache:
    """The part of a `FeatureCache` for one timm network."""

    def __init__(self, backbone: Backbone, layer_count: int, digests: NDArray[np.bytes_]) -> None:
        assert isinstance(backbone, CacheableBackbone)
        self._backbone, self._digests = backbone, digests
        self._fields = [f"from_end_{index}" for index in range(layer_count, 0, -1)]
        checksums = _compute_checksums(self._backbone.blocks[0])
        key = compute_digest(FORMAT_VERSION, checksums, self._backbone.get_cache_key())
        self._directory = get_cache_directory() / "features" / key[:24]
        self._read_chunks()

    @property
    def missing_rows(self) -> Indices:
        return np.flatnonzero(self._chunk_indices < 0)

    def compute_missing_features(self, split: Split) -> None:
        if not len(self.missing_rows):
            return
        self._directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self._directory / ".lock"):
            self._read_chunks()
            self._write_chunks(split, self.missing_rows)
        self._read_chunks()

    def load_feature_maps(self, rows: Indices, device: torch.device) -> list[Tensor]:
        dtype = torch.bfloat16 if self._backbone.bf16 else torch.float32
        chunk_indices, record_indices = self._chunk_indices[rows], self._record_indices[rows]
        layers = []
        for field in self._fields:
            raw = np.empty((len(rows), *self._chunks[0].dtype[field].shape), np.uint8)
            for index in np.unique(chunk_indices):
                is_in_chunk = chunk_indices == index
                raw[is_in_chunk] = self._chunks[index][field][record_indices[is_in_chunk]]
            layers.append(to_device(raw, device).view(dtype).permute(0, 3, 1, 2))
        return self._backbone.select_channels(layers)

    def _read_chunks(self) -> None:
        """Memory-map the chunks that have all layers, and locate each row's record in them."""
        self._chunks: list[NDArray[Any]] = []
        self._chunk_indices = np.full(len(self._digests), -1)
        self._record_indices = np.zeros(len(self._digests), np.int64)
        for path in sorted(self._directory.glob("*.npy")):
            chunk = np.load(path, mmap_mode="r")
            if self._fields[0] not in chunk.dtype.names:
                continue
            rows, digests = self.missing_rows, np.array(chunk["digest"])
            order = digests.argsort()
            indices = order[digests.searchsorted(self._digests[rows], sorter=order) % len(order)]
            is_found = digests[indices] == self._digests[rows]
            if is_found.any():
                self._chunk_indices[rows[is_found]] = len(self._chunks)
                self._record_indices[rows[is_found]] = indices[is_found]
                self._chunks.append(chunk)

    def _write_chunks(self, split: Split, rows: Indices) -> None:
        batch_size = _BATCH_SIZES[self._backbone.mean.device.type]
        starts = range(0, len(rows), batch_size)
        description = f"Computing the features of {len(rows):,} images, in batches"
        batches: list[NDArray[Any]] = []
        for start in track_progress(starts, len(starts), description):
            batches.append(self._compute_records(split, rows[start : start + batch_size]))
            max_batches = min(_MAX_CHUNK_BATCHES, _MAX_CHUNK_BYTES // batches[0].nbytes)
            if len(batches) >= max_batches or start == starts[-1]:
                _write_array(self._directory / f"{uuid.uuid4().hex}.npy", np.concatenate(batches))
                batches = []

    @torch.no_grad()
    def _compute_records(self, split: Split, rows: Indices) -> NDArray[Any]:
        images = load_images(split, rows, self._backbone.mean.device)
        layers = self._backbone.compute_features(images, len(self._fields))
        columns = {"digest": self._digests[rows]}
        for field, maps in zip(self._fields, layers, strict=True):
            columns[field] = maps.permute(0, 2, 3, 1).contiguous().view(torch.uint8).cpu().numpy()
        dtype = [(field, values.dtype, values.shape[1:]) for field, values in columns.items()]
        records = np.empty(len(rows), dtype)
        for field, values in columns.items():
            records[field] = values
        return records


def open_feature_cache(model: FewShotModel, split: Split) -> FeatureCache:
    """Return the cache for `split`, after computing the features that it lacks."""
    cache = FeatureCache(model, _get_image_digests(split))
    cache.compute_missing_features(split)
    return cache


def find_missing_rows(model: FewShotModel, split: Split) -> Indices:
    """Return the rows of `split` whose features `open_feature_cache` would compute."""
    return FeatureCache(model, _get_image_digests(split)).missing_rows


def find_cached_features(model: FewShotModel, pixels: NDArray[np.uint8]) -> FeatureCache | None:
    """Return the cache of `pixels` [n, size, size, channels] if it is complete. Writes nothing."""
    if not uses_feature_cache(model):
        return None
    cache = FeatureCache(model, _hash_images(pixels))
    return None if len(cache.missing_rows) else cache


@lru_cache(maxsize=8)
def _compute_checksums(network: nn.Module) -> list[int]:
    tensors = network.state_dict().values()
    return [zlib.crc32(tensor.cpu().flatten().numpy().data) for tensor in tensors]


def _get_image_digests(split: Split) -> NDArray[np.bytes_]:
    """Return a digest of each image. They are stored, because computing them reads every pixel."""
    key = compute_digest(split.digest, split.size, split.channels)
    path = get_cache_directory() / "features" / "digests" / f"{key[:24]}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _write_array(path, np.concatenate([_hash_images(view) for view in split.views]))
    stored: NDArray[np.bytes_] = np.load(path)
    return stored


def _hash_images(pixels: NDArray[np.uint8]) -> NDArray[np.bytes_]:
    digests = [hashlib.sha256(np.ascontiguousarray(image)).hexdigest() for image in pixels]
    return np.array(digests, _DIGEST_DTYPE)


def _write_array(path: Path, array: NDArray[Any]) -> None:
    content = io.BytesIO()
    np.save(content, array)
    write_atomically(path, content.getvalue())
