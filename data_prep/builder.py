"""Build shards and a manifest from a collection of labeled images."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data_prep import class_splits
from data_prep.catalog.benchmarks import BENCHMARKS, GLYPHS, Benchmark
from data_prep.catalog.matching import apply_benchmark_split, detect_benchmark, list_differences
from data_prep.class_splits import SplitAssignment
from data_prep.collection import ImageCollection, ImageRecord
from data_prep.contact_sheet import write_contact_sheet
from data_prep.duplicates.groups import describe_groups, resolve_duplicates
from data_prep.duplicates.image_table import ImageTable
from data_prep.errors import DataError, format_truncated_list
from data_prep.images.conversion import choose_conversion, describe_conversion
from data_prep.images.decoder import Decoder, estimate_median_size
from data_prep.images.preprocessing import make_preprocessing_record
from data_prep.options import PrepareOptions
from data_prep.shards.manifest import SPLIT_NAMES, Manifest, SkippedFile, SplitRecord
from data_prep.shards.writer import Row, compute_source_digest, write_split

PRETRAINED_INPUT_SIZE = 224
FROM_SCRATCH_INPUT_SIZE = 84
DEFAULT_TASK = (class_splits.DEFAULT_WAY, 5, 15)  # way, shot, query


def build_shards(
    collection: ImageCollection,
    name: str,
    options: PrepareOptions,
    signature: str,
    output_directory: Path,
) -> Manifest:
    """Split `collection` by class, decode it, and write its shards and contact sheet.

    Args:
        collection: The images. Modified in place: labels are normalized and notes are added.
        name: The dataset name to use if the collection is not a benchmark.
        options: The user's options.
        signature: Stored as the manifest's `source_signature`.
        output_directory: An existing directory for the files.

    Returns:
        The manifest, which the caller writes.

    Raises:
        DataError: If the classes cannot be split, an image is unreadable, or most images of a
            class also have another label.
    """
    benchmark = BENCHMARKS.get(options.dataset) if options.dataset else detect_benchmark(collection)
    published_assignment = apply_benchmark_split(collection, benchmark) if benchmark else None
    assignment = _assign_splits(collection, options, benchmark, published_assignment)
    items_by_split = class_splits.group_by_split(collection, assignment)
    is_drawing = benchmark.kind == "drawing" if benchmark else collection.benchmark == GLYPHS
    mode = "L" if is_drawing else "RGB"
    closed_set = not items_by_split["val"]
    standard_size = benchmark.size if benchmark and (is_drawing or not options.large) else None
    size = options.size or standard_size
    if size is None:
        median_size = estimate_median_size(items_by_split["train"])
        size = min(PRETRAINED_INPUT_SIZE, median_size or PRETRAINED_INPUT_SIZE)

    create_decoder = partial(
        Decoder,
        mode,
        size,
        skip_unreadable=options.skip_unreadable,
        keep_duplicates=benchmark is not None,
        closed_set=closed_set,
    )
    has_rotations = benchmark is not None and benchmark.has_rotated_classes
    write_splits = partial(_write_splits, items_by_split, has_rotations, output_directory)
    # Nearly all datasets need the default conversion, so the first pass also writes the shards.
    decoder = create_decoder()
    split_records, pixel_digests = write_splits(decoder)
    conversion = choose_conversion(decoder.statistics)
    if conversion.fill_defaults() != decoder.conversion:
        for record in split_records.values():
            for shard in record.shards:
                (output_directory / shard.file).unlink()
        decoder = create_decoder(conversion=conversion.fill_defaults())
        split_records, pixel_digests = write_splits(decoder)

    # A complete benchmark is evaluated as published, duplicates included, and glyphs have none.
    is_published = benchmark and not list_differences(benchmark, decoder.class_counts)
    excluded: list[SkippedFile] = []
    if collection.benchmark != GLYPHS and (closed_set or not is_published):
        table = ImageTable(output_directory, split_records, size, len(mode))
        split_records, excluded = resolve_duplicates(
            table, pixel_digests, keep_conflicts=benchmark is not None
        )

    notes = collection.notes
    if benchmark:
        has_published_split = assignment == published_assignment
        name = _get_variant_name(benchmark, decoder.class_counts, has_published_split, notes)
    elif name.lower() in BENCHMARKS or (name == GLYPHS and not is_drawing):
        name += "-custom"
    if empty_classes := sorted(assignment.keys() - decoder.class_counts.keys()):
        notes.append(
            f"Classes with no images left were removed: {format_truncated_list(empty_classes)}."
        )
    notes += describe_conversion(conversion) + describe_groups(split_records)
    if decoder.upsampled_count:
        notes.append(
            f"{decoder.upsampled_count:,} images had a side under {size} px and were upsampled."
        )
    manifest = Manifest(
        name=name,
        size=size,
        channels=len(mode),
        kind="drawing" if is_drawing else "photo",
        default_size=size if standard_size else min(size, FROM_SCRATCH_INPUT_SIZE),
        default_task=DEFAULT_TASK,
        closed_set=closed_set,
        preprocessing=make_preprocessing_record(mode, size, conversion),
        source_signature=signature,
        splits=split_records,
        notes=notes,
        skipped=collection.skipped + decoder.skipped + excluded,
        duplicates=decoder.duplicates,
    )
    write_contact_sheet(output_directory, manifest)
    return manifest


def _write_splits(
    items_by_split: Mapping[str, list[ImageRecord]],
    has_rotations: bool,
    output_directory: Path,
    decoder: Decoder,
) -> tuple[dict[str, SplitRecord], NDArray[np.uint64]]:
    """Decode and write every split. Return their records, and the pixel digest of each row."""
    split_records = {}
    pixel_digests = bytearray()
    for split, items in items_by_split.items():
        with closing(decoder.decode_split(split, items)) as decoded_rows:
            rows = _add_rotated_classes(decoded_rows) if has_rotations else decoded_rows
            rows = _record_pixel_digests(rows, pixel_digests)
            split_records[split] = write_split(
                output_directory, split, rows, decoder.size, len(decoder.mode)
            )
        if items and not split_records[split].classes:
            paths = format_truncated_list(item.path for item in items)
            raise DataError(
                f"The {split} split is empty: each of its images is unreadable ({paths}). "
                "Replace them."
            )
    return split_records, np.frombuffer(pixel_digests, np.uint64)


def _assign_splits(
    collection: ImageCollection,
    options: PrepareOptions,
    benchmark: Benchmark | None,
    published_assignment: SplitAssignment | None,
) -> SplitAssignment:
    """Assign each class to a split, by the first rule that applies."""
    if options.closed_set:
        return class_splits.assign_all_to_train(collection)
    if options.classes_by_split:
        return class_splits.assign_from_lists(collection, options.classes_by_split, benchmark)
    source_assignment = class_splits.get_source_assignment(collection)
    # A benchmark copy that has another paper's three splits keeps them, unless --dataset is set.
    source_has_all_splits = set(source_assignment.values()) == set(SPLIT_NAMES)
    if published_assignment and (
        options.dataset or source_assignment == published_assignment or not source_has_all_splits
    ):
        collection.notes.append("Classes follow the published split.")
        return published_assignment
    return class_splits.assign_custom_splits(collection, source_assignment, options.seed)


def _get_variant_name(
    benchmark: Benchmark,
    class_counts: Mapping[str, int],
    has_published_split: bool,
    notes: list[str],
) -> str:
    """Return the benchmark's name, with a suffix for each way in which this copy differs from it.

    The differences are appended to `notes`.
    """
    name = benchmark.name
    if differences := list_differences(benchmark, class_counts):
        name += "-incomplete" if sum(class_counts.values()) < benchmark.image_count else "-modified"
    if not has_published_split:
        name += "-resplit"
        differences.append("its classes are split differently")
    if differences:
        notes.append(
            f"This is not the published {benchmark.name}, and scores on it are not comparable: "
            f"{'; '.join(differences)}."
        )
    return name


def _record_pixel_digests(rows: Iterable[Row], digests: bytearray) -> Iterator[Row]:
    """Yield `rows`, and append the first 8 bytes of each pixel digest to `digests`."""
    for row in rows:
        digests.extend(row.digest[:8])
        yield row


def _add_rotated_classes(rows: Iterable[Row]) -> Iterator[Row]:
    """Expand each class into four classes, rotated by 0, 90, 180 and 270 degrees."""
    for label, class_rows in groupby(rows, key=lambda row: row.label):
        originals = [row._replace(pixels=row.pixels.copy()) for row in class_rows]
        for quarter_turns in range(4):
            rotated_label = f"{label}/rot{90 * quarter_turns:03d}"
            for row in originals:
                pixels = np.rot90(row.pixels, quarter_turns)
                digest = compute_source_digest(f"{row.source_digest} {quarter_turns}".encode())
                yield Row.from_pixels(rotated_label, row.path, pixels, digest)
