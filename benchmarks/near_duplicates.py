"""Measure the false merges and the recall of near-duplicate detection on a directory of images.

python -m benchmarks.near_duplicates SOURCE [--size N] [--pairs FILE.png]
"""

import argparse
import io
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

import data_prep

MAX_CLASSES, MAX_ORIGINALS_PER_CLASS, COPY_COUNT = 10, 30, 3
Augmentation = Callable[[Image.Image, np.random.Generator], Image.Image]


def reencode_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Scale to between 60 and 100%, and compress as a JPEG of quality 50 to 90."""
    scale, stream = rng.uniform(0.6, 1), io.BytesIO()
    resized = image.resize((round(image.width * scale), round(image.height * scale)))
    resized.save(stream, "JPEG", quality=int(rng.integers(50, 91)))
    return Image.open(stream)


def flip_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply one of the seven flips and quarter turns."""
    return image.transpose(Image.Transpose(int(rng.integers(7))))


def rotate_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Rotate by up to 15 degrees, with black corners."""
    return image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)


def crop_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Remove up to 20% of the width and height, at a random offset."""
    margin = rng.uniform(0, 0.2)
    left, top = rng.uniform(0, margin, 2)
    box = np.array([left, top, left + 1 - margin, top + 1 - margin]) * (image.size * 2)
    return image.resize(image.size, box=tuple(box))


def degrade_image(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Change the brightness by up to 25%, blur by up to 1% of the width, and add noise."""
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.75, 1.25))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, image.width / 100))))
    noise = rng.normal(0, rng.uniform(0, 8), pixels.shape)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def apply_all_augmentations(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Apply all of the other augmentations."""
    for augment in (flip_image, crop_image, rotate_image, degrade_image, reencode_image):
        image = augment(image, rng)
    return image


AUGMENTATIONS: tuple[Augmentation, ...] = (
    reencode_image,
    flip_image,
    rotate_image,
    crop_image,
    degrade_image,
    apply_all_augmentations,
)


def measure_recall(
    source: Path, split: data_prep.Split, augment: Augmentation
) -> tuple[float, int]:
    """Export copies of some images of `split` under random names, and prepare them.

    Returns:
        The fraction of pairs of copies that share a group, and the number of groups that have
        copies of images that `split` does not group.
    """
    rng = np.random.default_rng(1)
    offsets = np.cumsum(split.counts) - split.counts
    labels = rng.permutation(len(split.classes))[:MAX_CLASSES]
    with tempfile.TemporaryDirectory() as directory:
        row_by_path = {}
        for label in labels:
            Path(directory, "copies", str(label)).mkdir(parents=True)
            rows = offsets[label] + np.arange(min(split.counts[label], MAX_ORIGINALS_PER_CLASS))
            for row, path in zip(rows, split.get_paths(rows), strict=True):
                with Image.open(source / path) as image:
                    for _ in range(COPY_COUNT):
                        name = f"{label}/{rng.bytes(8).hex()}.bmp"
                        augment(image.convert("RGB"), rng).save(Path(directory, "copies", name))
                        row_by_path[name] = row
        copies = prepare_closed_set(Path(directory, "copies"), Path(directory, "out"), split.size)
        originals = [row_by_path[path] for path in copies.get_paths(np.arange(len(copies)))]

    def count_pairs(counts: Counter[object]) -> int:
        return sum(count * (count - 1) // 2 for count in counts.values())

    grouped_pair_count = count_pairs(Counter(zip(originals, copies.groups, strict=True)))
    memberships = set(zip(copies.groups, split.groups[originals], strict=True))
    mixed_count = sum(count > 1 for count in Counter(group for group, _ in memberships).values())
    return grouped_pair_count / count_pairs(Counter(originals)), mixed_count


def prepare_closed_set(source: Path, output_directory: Path, size: int | None) -> data_prep.Split:
    """Prepare `source` as a custom closed set, and return its only split."""
    dataset = data_prep.prepare(
        source, output_directory, dataset="custom", size=size, closed_set=True
    )
    return dataset.split("train")


def write_pair_sheet(split: data_prep.Split, path: Path) -> None:
    """Write up to 120 grouped images, each next to the first image of its group."""
    rows = np.flatnonzero(split.groups != np.arange(len(split)))
    sheet = Image.new("RGB", (10 * 200, 12 * 100), "white")
    for index, row in enumerate(np.random.default_rng(0).permutation(rows)[:120]):
        pair = Image.fromarray(np.hstack(list(split.take(np.array([split.groups[row], row])))))
        sheet.paste(pair.resize((192, 96)), (index % 10 * 200, index // 10 * 100))
    sheet.save(path)


def main() -> None:
    """Print the number of merges in the source itself, and the recall for each augmentation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="class directories of images")
    parser.add_argument("--size", type=int, help="the stored image size")
    parser.add_argument("--pairs", type=Path, help="write the merged pairs to this image file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        split = prepare_closed_set(arguments.source, Path(directory), arguments.size)
        merge_count = len(split) - len(np.unique(split.groups))
        print(f"{len(split):,} images at {split.size} px, {merge_count} merges")
        if arguments.pairs:
            write_pair_sheet(split, arguments.pairs)
        for augment in AUGMENTATIONS:
            recall, mixed_count = measure_recall(arguments.source, split, augment)
            print(f"{augment.__name__:<25}recall {recall:.1%}, {mixed_count} mixed groups")


if __name__ == "__main__":
    main()
