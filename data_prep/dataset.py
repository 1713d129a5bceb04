"""`Dataset`, an opened and verified shard directory."""

from pathlib import Path

from data_prep.errors import DataError
from data_prep.shards.directory import read_verified_manifest
from data_prep.shards.manifest import SPLIT_NAMES
from data_prep.shards.reader import Split


class Dataset:
    """A shard directory whose files have been verified against its manifest.

    `path` is the resolved directory and `manifest` its `Manifest`. The other attributes are copies
    of manifest fields, and are documented there.

    Raises:
        DataError: If the manifest or a shard is missing or corrupt.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.manifest = manifest = read_verified_manifest(self.path)
        self.name = manifest.name
        self.fingerprint = manifest.fingerprint
        self.size = manifest.size
        self.channels = manifest.channels
        self.kind = manifest.kind
        self.default_size = manifest.default_size
        self.default_task = manifest.default_task
        self.closed_set = manifest.closed_set
        self.preprocessing: dict[str, object] = manifest.preprocessing

    def __repr__(self) -> str:
        return f"<Dataset {self.name}, {self.size} px, at {self.path}>"

    def split(self, name: str) -> Split:
        """Return the split "train", "val" or "test", without opening its shard files.

        Raises:
            DataError: If `name` is not one of these.
        """
        if name not in SPLIT_NAMES:
            raise DataError(f"The split must be one of {', '.join(SPLIT_NAMES)}, got {name!r}.")
        return Split(self.path, name, self.size, self.channels, self.manifest.splits[name])

    def resized(self, size: int) -> "Dataset":
        """Return this dataset downsampled to `size` pixels. The result is cached on disk.

        Raises:
            DataError: If `size` is not positive, or exceeds the stored size.
        """
        if size == self.size:
            return self
        if not 0 < size < self.size:
            raise DataError(
                f"{self.name} is stored at {self.size} px, and cannot be resized to {size} px. "
                f"Choose a size from 1 to {self.size}, or prepare larger shards with "
                "`python -m data_prep SOURCE --out DIR --size N`."
            )
        from data_prep.resize import resize_dataset  # Imports Pillow.

        return Dataset(resize_dataset(self.path, self.manifest, size))
