"""The validated options of `prepare`."""

from dataclasses import dataclass

from data_prep.catalog.benchmarks import BENCHMARKS, CUSTOM, GLYPHS, suggest_dataset_name
from data_prep.errors import DataError

MAX_IMAGE_SIZE = 1024


@dataclass(frozen=True)
class PrepareOptions:
    """The options that, with the source, determine a dataset. `api.prepare` documents them.

    The values are hashed in field order into the source signature, so adding or reordering a field
    invalidates cached shards.
    """

    dataset: str | None
    size: int | None
    classes_by_split: dict[str, list[str]] | None
    """The contents of the `--splits` files."""
    seed: int
    skip_unreadable: bool
    large: bool = False
    closed_set: bool = False
    path_column: str | None = None
    label_column: str | None = None
    directory_labels: bool = False

    def __post_init__(self) -> None:
        if self.dataset and self.dataset not in (CUSTOM, GLYPHS, *BENCHMARKS):
            raise DataError(
                f"--dataset {self.dataset} is unknown. {suggest_dataset_name(self.dataset)}"
            )
        if self.closed_set and self.classes_by_split:
            raise DataError("--closed-set and --splits are mutually exclusive. Remove one of them.")
        if self.directory_labels and (self.path_column or self.label_column):
            raise DataError(
                "--directory-labels ignores tables, so it excludes --path-column and "
                "--label-column. Remove one of them."
            )
        if self.size is not None and not 1 <= self.size <= MAX_IMAGE_SIZE:
            raise DataError(f"--size must be from 1 to {MAX_IMAGE_SIZE}, got {self.size}.")
