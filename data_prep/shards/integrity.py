"""Detect truncated and modified shards.

After a shard's checksum passes, a verification record in the cache stores its stat signature. The
shard is not read again while the signature is unchanged.
"""

import time
import zlib
from contextlib import suppress
from pathlib import Path

from data_prep.cache import get_cache_directory, get_stat_signature
from data_prep.errors import DataError
from data_prep.shards.manifest import REBUILD_HINT, Shard

# Two writes within this interval may leave a file with the same timestamps.
TIMESTAMP_RESOLUTION_SECONDS = 0.02


def compute_crc32(path: Path) -> int:
    """Return the file's CRC-32, which detects accidental corruption but not tampering."""
    crc32 = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**18):
            crc32 = zlib.crc32(block, crc32)
    return crc32


def verify_shard(directory: Path, shard: Shard) -> None:
    """Check the shard's file size, and its checksum unless it has a current verification record.

    Raises:
        DataError: If the file is missing, or its size or checksum is wrong.
    """
    path = directory / shard.file
    if not path.is_file():
        raise DataError(
            f"{path} is missing: it was deleted, or the dataset was replaced after it was opened. "
            f"{REBUILD_HINT}"
        )
    stat = path.stat()
    if stat.st_size != shard.byte_count:
        raise DataError(
            f"{path} is truncated or modified: it has {stat.st_size:,} bytes, "
            f"not {shard.byte_count:,}. {REBUILD_HINT}"
        )
    record_path, record = _make_verification_record(path, shard)
    with suppress(OSError):
        if record_path.read_bytes() == record:
            return
    is_timestamp_reliable = time.time() - stat.st_ctime > TIMESTAMP_RESOLUTION_SECONDS
    if compute_crc32(path) != shard.crc32:
        raise DataError(f"{path} was modified: its checksum does not match. {REBUILD_HINT}")
    if is_timestamp_reliable:
        _write_verification_record(record_path, record)


def mark_verified(directory: Path, shard: Shard) -> None:
    """Write the verification record of a shard whose checksum this process has just computed."""
    _write_verification_record(*_make_verification_record(directory / shard.file, shard))


def _make_verification_record(path: Path, shard: Shard) -> tuple[Path, bytes]:
    """Return the record's path in the cache, and its content for the file's current state."""
    stat = path.stat()
    record_path = get_cache_directory() / "verified" / f"{stat.st_dev}-{stat.st_ino}"
    return record_path, f"{shard.file} {shard.crc32} {get_stat_signature(path)}".encode()


def _write_verification_record(record_path: Path, record: bytes) -> None:
    with suppress(OSError):  # With a read-only cache, every open recomputes the checksums.
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.write_bytes(record)
