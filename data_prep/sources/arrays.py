"""Read pickle and npz files: repackaged benchmarks, CIFAR-100, and the user's own arrays."""

import logging
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_prep.collection import (
    ImageCollection,
    ImageRecord,
    Spool,
    find_split_in_path,
    format_numeric_label,
)
from data_prep.errors import DataError, format_truncated_list
from data_prep.file_listing import filter_by_suffix
from data_prep.sources.safe_pickle import load_pickle, to_str

logger = logging.getLogger(__name__)

_IMAGE_AND_LABEL_KEYS = (
    *(("data", "labels"), ("data", "fine_labels"), ("features", "targets")),
    *(("images", "labels"), ("images", "label_specific"), ("x", "y"), ("X", "y")),
    *((f"x_{split}", f"y_{split}") for split in ("train", "val", "test")),
)
_BENCHMARK_FILENAME_PATTERNS = {
    "miniimagenet": r"mini.?imagenet",
    "tieredimagenet": r"tiered|^(train|val|test)_images(_png\.pkl|\.npz)$",
    "cifar_fs": r"cifar.?fs",
}
_PNG_AND_JPEG_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff\xe0")


def select_array_files(files: list[str]) -> list[str]:
    """Return the pickle and npz files, including CIFAR-100's, which have no extension."""
    selected = filter_by_suffix(files, ".pkl", ".pickle", ".npz")
    for prefix in (file.removesuffix("meta") for file in files if Path(file).name == "meta"):
        selected += [prefix + name for name in ("train", "test", "meta") if prefix + name in files]
    return selected


def read_array_files(root: Path, files: list[str], spool: Spool) -> ImageCollection:
    """Load each of `files`, which are relative to `root`, and copy its images into `spool`.

    Raises:
        DataError: If a file is corrupt, unsafe to load, or has an unknown layout.
    """
    collection = ImageCollection([])
    for file in files:
        path = root / file
        if re.search(r"train_phase_(val|test)", path.name):
            collection.notes.append(f"{file} was skipped: it has extra images of training classes.")
        elif not _is_auxiliary_file(path):
            logger.info(f"Reading {file}")
            split = find_split_in_path(file)
            try:
                for row, (label, image) in enumerate(_iter_labeled_images(path, collection.notes)):
                    content = spool.add(_normalize_image(image))
                    collection.items.append(ImageRecord(label, f"{file}#{row:06d}", content, split))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise DataError(
                    f"{file} has an unsupported layout: {error}. Save it as an npz file with "
                    "`images` (uint8 [n, height, width, 3]) and `labels`, or as class directories."
                ) from None
    filenames = [Path(file).name.lower() for file in files]
    for benchmark, pattern in _BENCHMARK_FILENAME_PATTERNS.items():
        if any(re.search(pattern, filename) for filename in filenames):
            collection.benchmark = benchmark
    if collection.benchmark and all(item.label.startswith("class ") for item in collection.items):
        collection.prefix_labels_with_split()
    return collection


def _is_auxiliary_file(path: Path) -> bool:
    """Return whether `path` has only labels, or is an npz copy of an adjacent pickle of PNGs."""
    if path.name.endswith("_images.npz"):
        return path.with_name(f"{path.stem}_png.pkl").exists()
    return path.name == "meta" or path.name.endswith("_labels.pkl")


def _iter_labeled_images(path: Path, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield (class name, image) for each image in the file."""
    content = _load_file(path)
    if match := re.fullmatch(r"(.+)_images(_png)?\.\w+", path.name):
        content = _merge_label_file(content, path.with_name(f"{match[1]}_labels.pkl"), notes)
    if "class_dict" in content:
        for name, rows in content["class_dict"].items():
            yield from ((to_str(name), content["image_data"][row]) for row in rows)
        return
    key_pairs = [pair for pair in _IMAGE_AND_LABEL_KEYS if set(pair) <= content.keys()]
    for image_key, label_key in key_pairs:
        labels = _to_class_names(content[label_key], _read_class_names(content, path))
        images = content[image_key]
        if len(labels) != len(images):
            raise ValueError(f"it has {len(images)} images and {len(labels)} labels")
        yield from zip(labels, images, strict=True)
    if not key_pairs:  # The last supported layout maps each class name to its images.
        if not all(np.ndim(images) == 4 for images in content.values()):
            raise ValueError(f"its keys are {format_truncated_list(content)}")
        yield from ((name, image) for name, images in content.items() for image in images)


def _load_file(path: Path) -> Any:
    if path.suffix.lower() != ".npz":
        return load_pickle(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, MemoryError) as error:
        raise DataError(f"Cannot read {path.name}: {error}. Download it again.") from None


def _merge_label_file(content: Any, label_path: Path, notes: list[str]) -> dict[str, Any]:
    """Combine images with the labels that tieredImageNet stores in a separate file."""
    if not label_path.exists():
        if isinstance(content, dict) and len(content) > 1:
            return content
        raise DataError(f"{label_path.name} is missing. Put it in the directory of its images.")
    labels: dict[str, Any] = load_pickle(label_path)
    if isinstance(content, list):
        return labels | {"images": content}
    if "label_specific" in labels:  # Ren et al. write the npz with OpenCV, which uses BGR.
        notes.append(f"The images of {label_path.name} were assumed BGR, and converted to RGB.")
        return labels | {"images": content["images"][..., ::-1]}
    notes.append(f"The images of {label_path.name} were assumed RGB: check their colors.")
    return labels | {"images": content["images"]}


def _read_class_names(content: Mapping[str, Any], path: Path) -> dict[int, str]:
    """Return the name of each class id, or {} if the file has no names."""
    if "catname2label" in content:
        return {int(class_id): to_str(name) for name, class_id in content["catname2label"].items()}
    if "label_specific_str" in content:  # Two ImageNet classes can have the same name.
        return {
            class_id: f"{format_numeric_label(class_id)} {to_str(name)}"
            for class_id, name in enumerate(content["label_specific_str"])
        }
    if "fine_labels" in content:
        return dict(enumerate(map(to_str, load_pickle(path.with_name("meta"))["fine_label_names"])))
    return {}


def _to_class_names(labels: Iterable[Any], name_by_id: Mapping[int, str]) -> list[str]:
    return [
        to_str(label)
        if isinstance(label, str | bytes)
        else name_by_id.get(label, format_numeric_label(label))
        for label in np.ravel(np.asarray(labels)).tolist()
    ]


def _normalize_image(image: Any) -> bytes | NDArray[np.uint8]:
    """Return `image` as the bytes of an encoded file, or as uint8 [height, width, channels]."""
    if isinstance(image, bytes):
        return image
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8:
        raise ValueError(f"its pixels are {pixels.dtype}, not uint8")
    if pixels.ndim == 1 or pixels.shape[1:] == (1,):
        data = pixels.tobytes()
        if pixels.size != 3 * 32 * 32 or data.startswith(_PNG_AND_JPEG_SIGNATURES):
            return data
        pixels = pixels.reshape(3, 32, 32)  # CIFAR stores each image flattened.
    pixels = np.atleast_3d(pixels)
    if pixels.shape[0] in (1, 3) and pixels.shape[-1] > 4:  # channels first
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[-1] not in (1, 3, 4):
        raise ValueError(f"an image has the shape {pixels.shape}")
    return pixels
