"""Format the text summary of a prepared dataset."""

from collections import defaultdict

from data_prep.errors import format_truncated_list
from data_prep.shards.manifest import MANIFEST_FILENAME, Manifest

_MAX_EXAMPLES = 3
_MAX_CLASS_NAMES = 30


def format_summary(manifest: Manifest) -> str:
    """Return the dataset's notes and warnings, and the class and image counts of each split."""
    color_mode = "grayscale" if manifest.channels == 1 else "color"
    way = manifest.default_task[0]
    fingerprint = manifest.fingerprint[:12]
    lines = [
        f"{manifest.name}: {manifest.size} px, {color_mode}, fingerprint {fingerprint}",
        f"Classes: {format_class_names(manifest)}",
        *manifest.notes,
        *_format_warnings(manifest),
        *(
            f"The {name} split has too few classes for {way}-way tasks."
            for name, split in manifest.splits.items()
            if len(split.classes) < way and not manifest.closed_set
        ),
        f"{'split':<6}{'classes':>9}{'images':>10}",
    ]
    for name, split in manifest.splits.items():
        lines.append(f"{name:<6}{len(split.classes):>9}{sum(split.classes.values()):>10}")
    return "\n".join(lines)


def format_class_names(manifest: Manifest) -> str:
    """List the classes with their image counts: all of a small dataset, or the first few."""
    counts = sorted(item for split in manifest.splits.values() for item in split.classes.items())
    limit = _MAX_CLASS_NAMES if len(counts) <= _MAX_CLASS_NAMES else _MAX_CLASS_NAMES // 5
    return format_truncated_list((f"{name} ({count:,})" for name, count in counts), limit)


def _format_warnings(manifest: Manifest) -> list[str]:
    """Return one line for each kind of problem: skipped files, duplicates and small classes."""
    examples_by_title: dict[str, list[str]] = defaultdict(list)
    for skipped in manifest.skipped:
        examples_by_title["Skipped files"].append(f"{skipped['path']} ({skipped['reason']})")
    for duplicate in manifest.duplicates:
        is_same_split = duplicate["split"] == duplicate["same_as_split"]
        scope = "within a split" if is_same_split else "across splits"
        action = "removed" if duplicate["removed"] else "kept"
        title = f"Identical images {scope}, duplicates {action}"
        examples_by_title[title].append(f"{duplicate['path']} = {duplicate['same_as']}")
    _, shot, query = manifest.default_task
    min_images, purpose = shot + query, f"{shot} shots and {query} queries"
    if manifest.closed_set:
        min_images, purpose = 2, "holding out an image"
    for split in manifest.splits.values():
        for name, count in split.classes.items():
            if count < min_images:
                examples_by_title[f"Classes too small for {purpose}"].append(f"{name} ({count})")
    return [
        f"{title}: {format_truncated_list(examples, _MAX_EXAMPLES)}"
        + (f" (see {MANIFEST_FILENAME})." if len(examples) > _MAX_EXAMPLES else ".")
        for title, examples in examples_by_title.items()
    ]
