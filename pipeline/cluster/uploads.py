"""Determine which of the client's files a search needs on the head, and their paths there."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from data_prep.cache import compute_digest
from data_prep.catalog.benchmarks import BENCHMARKS
from data_prep.shards.manifest import MANIFEST_FILENAME
from pipeline.core.source_files import find_plugin_sources, list_source_files
from pipeline.planning.inputs import open_dataset
from pipeline.schemas.config import list_component_names
from pipeline.schemas.request import DEMO_DATASET
from search_spaces import Space, list_shipped_spaces

logger = logging.getLogger(__name__)

_REMOTE_INPUTS_DIRECTORY = PurePosixPath("fewshot-search", "inputs")


@dataclass(frozen=True)
class Upload:
    """Files to copy from one directory on the client to one on the head."""

    description: str
    """What the progress message calls the files."""
    local_directory: Path
    relative_paths: list[str]
    remote_directory: PurePosixPath
    """Relative to the head's home directory. It is named by a digest of the files' content, so a
    later upload never modifies the inputs of a running search."""


def _create_upload(
    description: str,
    local_directory: Path,
    hashed_paths: list[str],
    unhashed_paths: Sequence[str] = (),
) -> Upload:
    """Create an `Upload`. One of `hashed_paths` must contain the checksums of `unhashed_paths`."""
    checksums = {
        path: hashlib.sha256((local_directory / path).read_bytes()).hexdigest()
        for path in hashed_paths
    }
    remote_directory = _REMOTE_INPUTS_DIRECTORY / compute_digest(checksums)[:16]
    return Upload(description, local_directory, [*hashed_paths, *unhashed_paths], remote_directory)


def plan_space_upload(name_or_path: str) -> tuple[str, list[Upload]]:
    """Return the value of `--space` on the head, and its uploads: none for a built-in space."""
    if name_or_path in list_shipped_spaces():
        return name_or_path, []
    path = Path(name_or_path)
    upload = _create_upload(name_or_path, path.parent, [path.name])
    return str(upload.remote_directory / path.name), [upload]


def plan_dataset_upload(source: str, space: Space) -> tuple[str, list[Upload]]:
    """Return the value of `--data` on the head, and its uploads.

    A dataset on the client is prepared there for the reference configuration of `space`, and only
    its shards are uploaded. A dataset name, a URI, or an absolute path that does not exist on the
    client is passed unchanged for the head to open.
    """
    path = Path(source.removeprefix("file://")).expanduser()
    if not path.exists() and path.is_absolute():
        logger.info(f"{source} does not exist on this machine, so it is opened on the head.")
        return source, []
    if not path.exists() and ("://" in source or source.lower() in (*BENCHMARKS, DEMO_DATASET)):
        return source, []
    dataset = open_dataset(source, space)
    shard_paths = [shard.file for shard in dataset.manifest.shards]
    upload = _create_upload(
        f"the shards of {dataset.name}", dataset.path, [MANIFEST_FILENAME], shard_paths
    )
    return str(upload.remote_directory), [upload]


def plan_plugin_uploads(space: Space) -> list[Upload]:
    """Return the uploads of the plug-ins of `space`, one for each directory that contains any."""
    sources = sorted(find_plugin_sources(list_component_names(space)))
    uploads = []
    for directory in dict.fromkeys(source.parent for source in sources):
        sibling_sources = [source for source in sources if source.parent == directory]
        relative_paths = sorted(list_source_files(sibling_sources))
        description = ", ".join(source.name for source in sibling_sources)
        uploads.append(_create_upload(description, directory, relative_paths))
    return uploads
