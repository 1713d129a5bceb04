"""Convert raw image datasets to Arrow shards split by class, and read them without copying."""

from importlib import import_module
from typing import TYPE_CHECKING

from data_prep.errors import DataError

if TYPE_CHECKING:
    from data_prep.api import load, prepare
    from data_prep.dataset import Dataset
    from data_prep.images.preprocessing import read_image
    from data_prep.shards.reader import Split

__all__ = ["DataError", "Dataset", "Split", "load", "prepare", "read_image"]

# Exported name -> module. Imported on first use, so that reading shards does not import Pillow.
_LAZY_EXPORTS = {
    "Dataset": "dataset",
    "Split": "shards.reader",
    "load": "api",
    "prepare": "api",
    "read_image": "images.preprocessing",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
