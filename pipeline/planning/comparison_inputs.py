"""Loading and validating a comparison's spaces and datasets, before anything is trained."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import data_prep
from pipeline.core.errors import RunError, UserError
from pipeline.planning.inputs import ResolvedInputs, open_space, resolve_inputs
from pipeline.schemas.comparison import CellDirectory, ComparisonDirectory, ComparisonRequest
from pipeline.schemas.config import SCHEMA, Config
from pipeline.schemas.request import RunRequest
from search_spaces import Space, SpaceError, format_value
from search_spaces.loading import parse_overrides

if TYPE_CHECKING:
    from data_prep import Dataset, Split

# With the test split, these determine the test episodes.
_EPISODE_KEYS = ("eval.way", "eval.shot", "eval.query", "eval.seed", "eval.group_duplicates")


@dataclass(frozen=True)
class Cell:
    """One space at one shot."""

    inputs: ResolvedInputs
    """The inputs of its search, without a time limit or a trial count."""
    directory: CellDirectory

    @property
    def reference_config(self) -> Config:
        return Config.from_values(self.inputs.space.reference)

    @property
    def label(self) -> str:
        return f"{self.inputs.space.name}, {self.reference_config.eval.shot}-shot"


@dataclass(frozen=True)
class ComparisonInputs:
    """A comparison whose cells can all be tested on the same episodes."""

    request: ComparisonRequest
    directory: ComparisonDirectory
    cells: list[Cell]
    """Ordered by space, and then by shot."""
    other_datasets: list[Dataset]
    """Those of `--test-data`, at the size of their shards."""

    @property
    def dataset(self) -> Dataset:
        """The dataset of `--data`, at the size of its shards."""
        return self.cells[0].inputs.stored_dataset


def get_test_split(dataset: Dataset) -> Split:
    """Return the split to test on. A dataset with too few classes to be split has only `train`."""
    return dataset.split("train" if dataset.closed_set else "test")


@contextmanager
def prefix_errors(label: str) -> Iterator[None]:
    """Start the message of an error in the context with `label`, which names what it concerns."""
    try:
        yield
    except (UserError, SpaceError) as error:
        raise UserError(f"{label}: {error}") from error
    except RunError as error:
        raise RunError(f"{label}: {error}") from error


def open_comparison_spaces(request: ComparisonRequest) -> list[Space]:
    """Load the request's spaces, and check everything that needs no dataset.

    Raises:
        UserError: If two spaces have the same name, or the shots are given twice.
    """
    if request.shots and "eval.shot" in parse_overrides(request.overrides, SCHEMA):
        raise UserError("--shots and --set eval.shot both give the shot. Remove one of them.")
    if request.shots and len(set(request.shots)) < len(request.shots):
        raise UserError(f"--shots lists a value twice: {request.shots}. Keep one.")
    spaces = [open_space(source, request.overrides) for source in request.spaces]
    sources_by_directory: dict[str, str] = {}
    for source, space in zip(request.spaces, spaces, strict=True):
        # Some filesystems ignore case.
        name = CellDirectory(Path(), space.name, 1).relative_path.parts[0].casefold()
        if name in sources_by_directory:
            raise UserError(
                f"--spaces has {sources_by_directory[name]} and {source}, which would share the "
                f"directory {name}. Remove one, or rename its file."
            )
        sources_by_directory[name] = source
    return spaces


def resolve_comparison_inputs(request: ComparisonRequest) -> ComparisonInputs:
    """Load every cell's space and all datasets, preparing shards if necessary.

    Raises:
        UserError: If an input is invalid, or the spaces cannot be tested on the same episodes.
    """
    spaces = open_comparison_spaces(request)
    shots: Sequence[int | None] = request.shots or (None,)
    all_inputs = []
    for source, space in zip(request.spaces, spaces, strict=True):
        with prefix_errors(space.name):
            all_inputs.append([_resolve_search(request, source, shot) for shot in shots])
    for space_inputs in all_inputs[1:]:
        _check_same_episodes(all_inputs[0][0], space_inputs[0])
    path = request.output_directory or Path("runs", f"compare-{all_inputs[0][0].dataset.name}")
    cells = [_create_cell(inputs, path) for space_inputs in all_inputs for inputs in space_inputs]
    large = any(cell.reference_config.model.uses_timm_backbone for cell in cells)
    other_datasets = [data_prep.load(source, large=large) for source in request.test_data]
    comparison = ComparisonInputs(request, ComparisonDirectory(path), cells, other_datasets)
    _validate_other_datasets(comparison)
    return comparison


def _resolve_search(request: ComparisonRequest, source: str, shot: int | None) -> ResolvedInputs:
    inputs = resolve_inputs(
        RunRequest(
            command="search",
            start_time=time.time(),
            space=source,
            data=request.data,
            overrides=[*request.overrides, *([f"eval.shot={shot}"] if shot else [])],
            device=request.device,
            upload_images=request.upload_images,
            # The comparison retrains only the winner, and from the start of its pre-training.
            final_seeds=0,
            gpus_per_trial=request.gpus_per_trial,
            cpus_per_trial=request.cpus_per_trial,
        )
    )
    if inputs.dataset.closed_set:
        raise UserError(
            f"{inputs.dataset.name} uses the closed-set protocol, and a comparison needs held-out "
            "test classes. Pass a dataset that is split by class, or compare the methods as the "
            "grid of one pipeline.search."
        )
    return inputs


def _create_cell(inputs: ResolvedInputs, comparison_path: Path) -> Cell:
    shot = inputs.space.reference["eval.shot"]
    directory = CellDirectory(comparison_path, inputs.space.name, shot)
    request = replace(inputs.request, output_directory=directory.search.path)
    return Cell(replace(inputs, request=request), directory)


def _check_same_episodes(baseline: ResolvedInputs, other: ResolvedInputs) -> None:
    prefix = f"{baseline.space.name} and {other.space.name} would be tested on different episodes"
    for key in _EPISODE_KEYS:
        values = [format_value(inputs.space.reference[key]) for inputs in (baseline, other)]
        if values[0] != values[1]:
            raise UserError(
                f"{prefix}: {key} is {' and '.join(values)}. Add --set {key}={values[0]}."
            )
    first, second = (
        (split.classes, split.counts.tolist(), split.groups.tolist())
        for split in (baseline.dataset.split("test"), other.dataset.split("test"))
    )
    if first != second:
        raise UserError(
            f"{prefix}, because each prepares its own shards. Run `python -m data_prep SOURCE "
            "--out DIR` once, and pass DIR as --data."
        )


def _validate_other_datasets(comparison: ComparisonInputs) -> None:
    # Imported after the spaces are validated, because it imports NumPy.
    from pipeline.data.episodes import check_split_size

    names = [comparison.dataset.name]
    for dataset in comparison.other_datasets:
        if dataset.name in names:
            raise UserError(
                f"--data and --test-data have two datasets named {dataset.name}. Remove one, or "
                "rename its source directory."
            )
        names.append(dataset.name)
        for cell in comparison.cells:
            options, image_size = cell.reference_config.eval, cell.inputs.dataset.size
            if dataset.size < image_size:
                raise UserError(
                    f"--test-data {dataset.name} is stored at {dataset.size} px, and "
                    f"{cell.inputs.space.name} uses up to {image_size} px. Add --set "
                    f"data.size={dataset.size}, or prepare larger shards."
                )
            with prefix_errors(f"--test-data {dataset.name}"):
                check_split_size(
                    get_test_split(dataset),
                    options.episode_shape,
                    way_option="--set eval.way=",
                    query_option="--set eval.query=",
                    group_duplicates=options.group_duplicates,
                )
