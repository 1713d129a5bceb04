"""The baseline for `pipeline.predict`: LMPNet's prediction as a plain PyTorch script.

python -m benchmarks.baselines.predict MODEL SUPPORT QUERIES
"""

import csv
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder

from benchmarks.baselines.data import build_transform
from benchmarks.baselines.model import BaselineModel
from pipeline.core.devices import select_device
from pipeline.schemas.model_metadata import read_model_metadata

_BATCH_SIZE = 16


class UnlabeledImages(Dataset[Tensor]):
    """All JPEG files under `directory`, as tensors [3, image_size, image_size]."""

    def __init__(self, directory: Path, image_size: int) -> None:
        self.paths = sorted(directory.rglob("*.jpg"))
        self._transform = build_transform("none", image_size)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image: Tensor = self._transform(Image.open(self.paths[index]).convert("RGB"))
        return image


@torch.inference_mode()
def main(model_directory: Path, support_directory: Path, query_directory: Path) -> None:
    config, device = read_model_metadata(model_directory).config, select_device()
    model = BaselineModel(config.model).eval()
    saved_state_dict = load_file(model_directory / "model.safetensors")
    for name, tensor in model.export_state_dict().items():
        tensor.copy_(saved_state_dict[name])
    model.to(device)

    support = ImageFolder(support_directory, build_transform("none", config.data.size))
    way = len(support.classes)
    images, labels = next(iter(DataLoader(support, len(support))))
    (descriptors,) = model.embed(images.to(device))
    by_class = [descriptors[labels == label].flatten(0, 1) for label in range(way)]
    prototypes = F.normalize(torch.cat([model.gates[0](d).sigmoid().T @ d for d in by_class]))

    queries, writer = UnlabeledImages(query_directory, config.data.size), csv.writer(sys.stdout)
    paths = iter(queries.paths)
    writer.writerow(["path", "label", "probability"])
    # With any start method but fork, each worker would import torch again.
    worker_count = min(2, os.cpu_count() or 1)
    loader = DataLoader(
        queries, _BATCH_SIZE, num_workers=worker_count, multiprocessing_context="fork"
    )
    for images in loader:
        (descriptors,) = model.embed(images.to(device))
        cosines = F.normalize(descriptors, dim=2) @ prototypes.T
        logits = cosines.unflatten(2, (way, -1)).amax(3).mean(1) * model.log_scales.exp()
        for probability, label in zip(*logits.softmax(1).max(1), strict=True):
            writer.writerow([next(paths), support.classes[label], f"{probability:.6f}"])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
