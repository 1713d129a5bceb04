"""The definition of each benchmark. Class splits are in `splits/NAME.txt`, with their sources."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

GLYPHS = "glyphs"
CUSTOM = "custom"


@dataclass(frozen=True)
class Download:
    """One file to download, with its checksum as `ALGORITHM:HEX`."""

    url: str
    checksum: str


@dataclass(frozen=True)
class Benchmark:
    """A published few-shot dataset.

    Copies spell class names differently, so classes are identified by a *class key*, such as a
    WordNet id or a class number.
    """

    name: str
    image_count: int
    get_class_key: Callable[[str], str | None]
    """Maps a label to its class key, or to None if it contains none."""
    required_files: str
    """Tells the user which files to download manually."""
    downloads: tuple[Download, ...] = ()
    images_per_class: int | None = None
    """None if the classes differ in size."""
    size: int = 84
    """The standard image size in pixels."""
    kind: Literal["photo", "drawing"] = "photo"
    has_rotated_classes: bool = False
    """Whether each rotation by a multiple of 90 degrees is a separate class."""
    get_class_name: Callable[[str], str] | None = None
    """Maps a class key to the stored class name. By default the copy's label is kept."""
    signature_pattern: str = ""
    """A regex that some label or path must match, for class keys too generic to identify a copy."""
    exclude_pattern: str = ""
    """A regex for the paths of extra images that some copies include."""

    @cached_property
    def split_by_class_key(self) -> dict[str, str]:
        """The published split of each class."""
        splits = {}
        for line in _read_data_lines(f"{self.name}.txt"):
            split, *tokens = line.split()
            for token in tokens:
                splits.update(dict.fromkeys(_expand_key_range(token), split))
        return splits


def _read_data_lines(filename: str) -> list[str]:
    """Return the lines of a file in `splits/`, without comments."""
    text = (Path(__file__).parent / "splits" / filename).read_text(encoding="utf-8")
    return [line for line in text.splitlines() if not line.startswith("#")]


def _expand_key_range(token: str) -> list[str]:
    """Expand `3-5` to class numbers and `Greek:1-24` to Omniglot keys. Other tokens are keys."""
    match = re.fullmatch(r"(?:(.+):)?(\d+)-(\d+)", token)
    if not match:
        return [token]
    alphabet, numbers = match[1], range(int(match[2]), int(match[3]) + 1)
    return [f"{alphabet}/character{number:02d}" if alphabet else str(number) for number in numbers]


def _parse_wordnet_id(label: str) -> str | None:
    wordnet_ids = re.findall(r"(?<![a-z])n\d{8}(?!\d)", label.lower())
    return wordnet_ids[-1] if wordnet_ids else None


def _parse_class_number(label: str) -> str | None:
    match = re.match(r"(\d+)(\D|$)", label.rpartition("/")[2])
    return str(int(match[1])) if match else None


def _parse_omniglot_character(label: str) -> str | None:
    match = re.search(r"([^/]+)[/.]character(\d+)(/rot\d+)?$", label)
    return f"{match[1]}/character{int(match[2]):02d}" if match else None


def _parse_cifar_label(label: str) -> str:
    return label.rpartition("/")[2].lower().replace(" ", "_")


@cache
def _load_car_names() -> list[str]:
    return _read_data_lines("stanford_cars_names.txt")


def _to_alphanumeric(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


@cache
def _load_alphanumeric_car_names() -> list[str]:
    return list(map(_to_alphanumeric, _load_car_names()))


def _parse_car_class(label: str) -> str | None:
    # A directory cannot be named `Ram C/V`, so punctuation is ignored.
    alphanumeric_label = _to_alphanumeric(label)
    for number, name in enumerate(_load_alphanumeric_car_names(), 1):
        if alphanumeric_label.endswith(name):
            return str(number)
    return _parse_class_number(label) if label.rpartition("/")[2].isdecimal() else None


_OMNIGLOT_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark(
            "omniglot",
            image_count=32_460,
            images_per_class=20,
            get_class_key=_parse_omniglot_character,
            size=28,
            kind="drawing",
            has_rotated_classes=True,
            get_class_name=str,
            exclude_pattern=r"images_background_small\d/",
            required_files="images_background.zip and images_evaluation.zip from "
            "Brenden Lake's repository",
            downloads=(
                Download(
                    f"{_OMNIGLOT_URL}/images_background.zip", "md5:68d2efa1b9178cc56df9314c21c6e718"
                ),
                Download(
                    f"{_OMNIGLOT_URL}/images_evaluation.zip", "md5:6b91aef0f799c5bb55b94e3f2daec811"
                ),
            ),
        ),
        Benchmark(
            "miniimagenet",
            image_count=60_000,
            images_per_class=600,
            get_class_key=_parse_wordnet_id,
            required_files="the three mini-imagenet-cache-*.pkl files, or the images with Ravi and "
            "Larochelle's train.csv, val.csv and test.csv (under ImageNet's terms)",
        ),
        Benchmark(
            "tieredimagenet",
            image_count=779_165,
            get_class_key=_parse_wordnet_id,
            required_files="tiered-imagenet.tar from Mengye Ren's few-shot-ssl-public "
            "repository, or the ILSVRC-2012 training images (under ImageNet's terms)",
        ),
        Benchmark(
            "stanford_dogs",
            image_count=20_580,
            get_class_key=_parse_wordnet_id,
            required_files="images.tar from the Stanford Dogs page",
            downloads=(
                Download(
                    "http://vision.stanford.edu/aditya86/ImageNetDogs/images.tar",
                    "sha256:a443fc2f9a851aa1a7b8e4fa4af94b8459fce2c9f5a2f4dd4669cf9673a4ec58",
                ),
            ),
        ),
        Benchmark(
            "stanford_cars",
            image_count=16_185,
            get_class_key=_parse_car_class,
            get_class_name=lambda number: _load_car_names()[int(number) - 1],
            signature_pattern="(?i)sedan",
            required_files="cars_train.tgz, cars_test.tgz, car_devkit.tgz and "
            "cars_test_annos_withlabels.mat, or car_ims.tgz and cars_annos.mat, from a mirror "
            "(the publisher's links are dead)",
        ),
        # Both CUB editions have the same classes. Only 2010 has Flickr ids in its file names,
        # so it must be tested first.
        Benchmark(
            "cub200_2010",
            image_count=6_033,
            get_class_key=_parse_class_number,
            signature_pattern=r"(?i)(albatross|warbler)_\d{4}_\d{7,}\.",
            required_files="images.tgz from Caltech's CUB-200 (2010) page",
        ),
        Benchmark(
            "cub200_2011",
            image_count=11_788,
            get_class_key=_parse_class_number,
            signature_pattern="(?i)albatross|warbler",
            exclude_pattern=r"_rgb\.jpg$|segmentations/",
            required_files="CUB_200_2011.tgz from Caltech's CUB-200-2011 page",
            downloads=(
                Download(
                    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
                    "md5:97eceeb196236b17998738112f37df78",
                ),
            ),
        ),
        Benchmark(
            "cifar_fs",
            image_count=60_000,
            images_per_class=600,
            get_class_key=_parse_cifar_label,
            size=32,
            required_files="cifar-100-python.tar.gz from Alex Krizhevsky's CIFAR page",
            downloads=(
                Download(
                    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
                    "md5:eb9058c3a382ffc7106e4002c42a8d85",
                ),
            ),
        ),
    )
}


def suggest_dataset_name(name: str) -> str:
    """Return a sentence that suggests the catalog name closest to `name`, or lists them all."""
    names = [GLYPHS, *BENCHMARKS]
    matches = get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"The known names are {', '.join(names)}."
