"""Read Parquet files in the Hugging Face layout: encoded images, and integer or string labels.

PyArrow is imported inside the functions, because detecting any source imports this module.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_prep.collection import (
    ImageCollection,
    ImageRecord,
    Spool,
    find_split_in_path,
    format_numeric_label,
    normalize_name,
)
from data_prep.errors import DataError, format_truncated_list
from data_prep.file_listing import filter_by_suffix
from data_prep.sources.tables.table import LABEL_COLUMNS

if TYPE_CHECKING:
    from pyarrow import DataType

logger = logging.getLogger(__name__)


def select_parquet_files(files: list[str]) -> list[str]:
    """Return the Parquet files among `files`."""
    return filter_by_suffix(files, ".parquet")


def read_parquet_files(root: Path, files: list[str], spool: Spool) -> ImageCollection:
    """Read each of `files`, which are relative to `root`, and copy its images into `spool`.

    Raises:
        DataError: If a file is corrupt, or lacks an image column or a label column.
    """
    from pyarrow import ArrowException

    collection = ImageCollection([])
    for file in files:
        logger.info(f"Reading {file}")
        split = find_split_in_path(file)
        try:
            for row, (image, label) in enumerate(_iter_rows(root / file)):
                path = f"{file}#{row:06d}" + (f" {image['path']}" if image.get("path") else "")
                if label is None:
                    collection.skipped.append({"path": path, "reason": "no label"})
                elif image.get("bytes") is None and image.get("path"):
                    external_file = str((root / file).parent / image["path"])
                    collection.items.append(ImageRecord(label, path, external_file, split))
                else:
                    content = spool.add(image.get("bytes") or b"")
                    collection.items.append(ImageRecord(label, path, content, split))
        except ArrowException as error:
            raise DataError(
                f"Cannot read {file} as Parquet ({error}). Download it again."
            ) from None
    return collection


def _iter_rows(path: Path) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Yield each row's image, as a dict with `bytes` or `path`, and its class name or None."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as parquet_file:
        schema = parquet_file.schema_arrow
        image_columns = [field.name for field in schema if _is_image_type(field.type)]
        if "image" in image_columns:
            image_columns = ["image"]
        label_columns = [
            name for accepted in LABEL_COLUMNS for name in schema.names if name.lower() == accepted
        ]
        if len(image_columns) != 1 or not label_columns:
            raise DataError(
                f"{path.name} has the columns {format_truncated_list(schema.names, 10)}. It needs "
                "an `image` column of encoded images, and a `label` column."
            )
        image_column, label_column = image_columns[0], label_columns[0]
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        class_names = features.get(label_column, {}).get("names", [])
        for batch in parquet_file.iter_batches(64, columns=[image_column, label_column]):
            for row in batch.to_pylist():
                image = row[image_column]
                image = image if isinstance(image, dict) else {"bytes": image}
                yield image, _to_class_name(row[label_column], class_names, path)


def _is_image_type(data_type: "DataType") -> bool:
    from pyarrow import types

    if types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return bool(types.is_binary(data_type) or types.is_large_binary(data_type))


def _to_class_name(label: object, class_names: list[str], path: Path) -> str | None:
    if label in (None, "", -1):  # Hugging Face writes -1 for an unlabeled image.
        return None
    if isinstance(label, int):
        has_name = 0 <= label < len(class_names)
        return normalize_name(class_names[label]) if has_name else format_numeric_label(label)
    if isinstance(label, str):
        return normalize_name(label)
    raise DataError(f"Each label in {path.name} must be one string or integer, got {label}.")
