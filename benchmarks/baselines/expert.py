"""The expert baseline: standard PyTorch with the known techniques for small networks on a GPU.

The images stay on the device, where they are sampled and augmented in batches. The model uses bf16
autocast, channels-last, cuDNN autotuning, fused AdamW and `torch.compile` with CUDA graphs.
"""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data_prep
from benchmarks.baselines.data import get_pretraining_area_range
from benchmarks.baselines.model import BaselineModel, build_classifier, make_query_labels
from benchmarks.timing import Workload
from pipeline.data.images import load_entire_split
from pipeline.schemas.config import Config
from pipeline.schemas.options import EpisodeShape

# The first call compiles, the second records the CUDA graph, and the third replays it.
_COMPILATION_CALLS = 3
_EMBEDDING_BATCH_SIZE = 256


class DeviceDataset(nn.Module):
    """A split's pixels and labels. They are buffers, which a CUDA graph reads without copying."""

    pixels: Tensor
    labels: Tensor
    class_starts: Tensor
    is_padding: Tensor

    def __init__(self, split: data_prep.Split, device: torch.device) -> None:
        super().__init__()
        self.class_count = len(split.classes)
        counts = torch.tensor(split.counts, device=device)
        positions = torch.arange(int(split.counts.max()), device=device)
        self.register_buffer("pixels", load_entire_split(split, device))
        torch._dynamo.mark_static_address(self.pixels)
        self.register_buffer("labels", torch.repeat_interleave(counts))
        self.register_buffer("class_starts", counts.cumsum(0) - counts)
        self.register_buffer("is_padding", positions >= counts[:, None])

    def sample_episode(self, shape: EpisodeShape) -> Tensor:
        """Return distinct row indices [way * (shot + query)], grouped by class."""
        device = self.pixels.device
        classes = torch.rand(self.class_count, device=device).topk(shape.way).indices
        is_padding = self.is_padding[classes]
        sort_keys = torch.rand(is_padding.shape, device=device).masked_fill(is_padding, -1)
        offsets = sort_keys.topk(shape.shot + shape.query).indices
        return (self.class_starts[classes, None] + offsets).flatten()

    def load_images(self, rows: Tensor) -> Tensor:
        """Return images [n, c, h, w] in [-1, 1]."""
        return self.pixels[rows].permute(0, 3, 1, 2).float() / 127.5 - 1


def augment_photos(
    images: Tensor, crop_size: int, area_range: tuple[float, float] = (0.5, 1.0)
) -> Tensor:
    """Map images [n, c, h, w] to flipped, color-jittered crops [n, c, crop_size, crop_size]."""
    count, channels = images.shape[:2]

    def sample_uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(count, device=images.device)

    scale, aspect = sample_uniform(*area_range).sqrt(), sample_uniform(-0.14, 0.14).exp()
    width, height = (scale * aspect).clamp(max=1), (scale / aspect).clamp(max=1)
    flip, zeros = torch.where(sample_uniform(0, 1) < 0.5, -1.0, 1.0), torch.zeros_like(scale)
    x_shift, y_shift = (1 - width) * sample_uniform(-1, 1), (1 - height) * sample_uniform(-1, 1)
    affine = torch.stack([width * flip, zeros, x_shift, zeros, height, y_shift], 1).view(-1, 2, 3)
    grid = F.affine_grid(affine, [count, channels, crop_size, crop_size], align_corners=False)
    crops = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    saturation, contrast, brightness = [
        sample_uniform(0.7, 1.3).view(-1, 1, 1, 1) for _ in range(3)
    ]
    gray = crops.mean(1, keepdim=True)
    crops = contrast * (gray + saturation * (crops - gray)) + (brightness - 1)
    return crops.clamp(-1, 1).contiguous(memory_format=torch.channels_last)


def _load_dataset(
    config: Config, image_directory: Path, split_name: str, device: torch.device
) -> DeviceDataset:
    dataset = data_prep.load(image_directory).resized(config.data.size)
    return DeviceDataset(dataset.split(split_name), device)


def _prepare_model(model: nn.Module, device: torch.device) -> None:
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _compile_function(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """On a CPU, which only checks that this baseline runs, trace without generating code."""
    if device.type == "cuda":
        return torch.compile(function, mode="reduce-overhead", fullgraph=True)
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def _compile_training_step(
    model: nn.Module, compute_loss: Callable[[], Tensor], device: torch.device
) -> Callable[[], None]:
    _prepare_model(model, device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    compiled_loss = _compile_function(compute_loss, device)

    def run_step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        compiled_loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(_COMPILATION_CALLS):
        run_step()
    return run_step


def create_training_workload(
    config: Config, image_directory: Path, device: torch.device
) -> Workload:
    """Return a compiled workload whose step trains on one episode."""
    shape, crop_size = config.train.episode_shape, config.train.size
    dataset = _load_dataset(config, image_directory, "train", device)
    model = BaselineModel(config.model)

    def compute_loss() -> Tensor:
        images = augment_photos(dataset.load_images(dataset.sample_episode(shape)), crop_size)
        with torch.autocast(device.type, torch.bfloat16):
            log_probabilities = model(images, shape.way, shape.shot)
        return F.nll_loss(log_probabilities, make_query_labels(shape.way, shape.query, device))

    return Workload(_compile_training_step(model, compute_loss, device))


def create_pretraining_workload(
    config: Config, image_directory: Path, device: torch.device
) -> Workload:
    """Return a compiled workload whose step trains a classifier on `pretrain.batch` images."""
    crop_size, batch_size = config.pretrain.size, config.pretrain.batch
    area_range = get_pretraining_area_range(crop_size, config.data.size)
    dataset = _load_dataset(config, image_directory, "train", device)
    model = build_classifier(config.model.backbone, dataset.class_count)

    def compute_loss() -> Tensor:
        rows = torch.randint(len(dataset.labels), [batch_size], device=device)
        images = augment_photos(dataset.load_images(rows), crop_size, area_range)
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(images)
        return F.cross_entropy(logits.float(), dataset.labels[rows], label_smoothing=0.1)

    return Workload(_compile_training_step(model, compute_loss, device), items_per_step=batch_size)


def create_test_workload(config: Config, image_directory: Path, device: torch.device) -> Workload:
    """Return a workload whose step embeds each test image once, then classifies all episodes."""
    shape = config.eval.episode_shape
    dataset = _load_dataset(config, image_directory, "test", device)
    model = BaselineModel(config.model).eval().requires_grad_(False)
    _prepare_model(model, device)
    row_batches = torch.arange(len(dataset.labels), device=device).split(_EMBEDDING_BATCH_SIZE)

    def embed_split() -> list[Tensor]:
        with torch.autocast(device.type, torch.bfloat16):
            batches = [model.embed(dataset.load_images(rows)) for rows in row_batches]
        return [torch.cat(layer) for layer in zip(*batches, strict=True)]

    descriptors = embed_split()
    for tensor in descriptors:
        # Otherwise the CUDA graph would copy this input on every call.
        torch._dynamo.mark_static_address(tensor)

    def count_correct() -> Tensor:
        rows = dataset.sample_episode(shape)
        with torch.autocast(device.type, torch.bfloat16):
            scores = model.classify([layer[rows] for layer in descriptors], shape.way, shape.shot)
        return (scores.argmax(1) == make_query_labels(shape.way, shape.query, device)).sum()

    compiled_count = _compile_function(count_correct, device)

    @torch.no_grad()
    def run_test(episode_count: int = config.eval.test_episodes) -> float:
        for cached, computed in zip(descriptors, embed_split(), strict=True):
            cached.copy_(computed)
        correct_count = torch.zeros((), dtype=torch.int64, device=device)
        for _ in range(episode_count):
            torch.compiler.cudagraph_mark_step_begin()
            correct_count += compiled_count()
        return correct_count.item() / (episode_count * shape.way * shape.query)

    run_test(_COMPILATION_CALLS)
    return Workload(run_test, items_per_step=config.eval.test_episodes, needs_warmup=False)
