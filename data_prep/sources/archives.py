"""Extract zip and tar archives. Only regular files and directories are created."""

import io
import logging
import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from data_prep.collection import normalize_name
from data_prep.errors import DataError
from data_prep.file_listing import is_system_file

try:
    from compression.zstd import ZstdError

    _ZSTD_ERRORS: tuple[type[Exception], ...] = (ZstdError,)
except ImportError:  # Before Python 3.14, as on some GPU images.
    _ZSTD_ERRORS = ()

_EXTRACTION_ERRORS: tuple[type[Exception], ...] = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    *_ZSTD_ERRORS,
    EOFError,  # Truncated.
    RuntimeError,  # Encrypted.
    OSError,  # A wrong checksum.
)

logger = logging.getLogger(__name__)

_ZSTD_SUFFIXES = (".tar.zst", ".tzst")
ARCHIVE_SUFFIXES = (
    *(".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz"),
    *(".tar.bz2", ".tbz2", *_ZSTD_SUFFIXES),
)
_ZIP_UTF8_FLAG = 0x800
_MIN_BYTES_FOR_DISK_CHECK = 2**20

ArchiveMember = tuple[str, int, IO[bytes]]
"""A member's name, uncompressed size and content."""


def extract_archives(
    root: Path, archives: list[str], other_files: list[str], output_directory: Path
) -> None:
    """Mirror `root` in `output_directory`, replacing each archive with a directory of its stem.

    A single archive with no other files is extracted directly into `output_directory`.

    Args:
        root: The directory that `archives` and `other_files` are relative to.
        archives: The archives to extract.
        other_files: Files to symlink, because they may contain the labels of the archived images.
        output_directory: The destination.

    Raises:
        DataError: If an archive is corrupt, has an unsafe member or exceeds the free disk space.
    """
    if len(archives) == 1 and not other_files:
        _extract_archive(root / archives[0], output_directory, "")
        return
    for archive in archives:
        suffix = next(suffix for suffix in ARCHIVE_SUFFIXES if archive.lower().endswith(suffix))
        directory = output_directory / archive[: -len(suffix)]
        _extract_archive(root / archive, directory, directory.name)
    for file in other_files:
        link = output_directory / file
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(root / file)


def _extract_archive(archive: Path, directory: Path, strip_prefix: str) -> None:
    """Extract into `directory`, omitting a top-level directory named `strip_prefix`."""
    if not _ZSTD_ERRORS and archive.name.lower().endswith(_ZSTD_SUFFIXES):
        raise DataError(
            f"{archive.name} is compressed with Zstandard, which needs Python 3.14 or later with "
            "its compression.zstd module. Extract it with `tar -xf` and pass the directory."
        )
    logger.info(f"Extracting {archive.name}")
    directory.mkdir(parents=True, exist_ok=True)
    iter_members = _iter_zip_members if archive.suffix.lower() == ".zip" else _iter_tar_members
    try:
        for name, size, content in iter_members(archive):
            if name == "/":
                continue
            member_path = Path(name)
            if member_path.anchor or ".." in member_path.parts:
                raise DataError(
                    f"{archive.name} has a member, {name}, that points outside the extraction "
                    "directory. Recreate the archive with relative paths."
                )
            if any(map(is_system_file, member_path.parts)):
                continue
            if size > _MIN_BYTES_FOR_DISK_CHECK and size > shutil.disk_usage(directory).free:
                raise DataError(
                    f"{name} in {archive.name} extracts to {size:,} bytes, which exceeds the free "
                    "disk space. Free some space, or choose another --out."
                )
            output_path = directory / member_path.as_posix().removeprefix(f"{strip_prefix}/")
            if name.endswith("/"):  # Created so that an empty class can be reported.
                if member_path.as_posix() != strip_prefix:
                    output_path.mkdir(parents=True, exist_ok=True)
                continue
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with content, output_path.open("wb") as output_file:
                shutil.copyfileobj(content, output_file)
    except _EXTRACTION_ERRORS as error:
        if getattr(error, "errno", None):  # A filesystem error, not a corrupt archive.
            raise
        raise DataError(
            f"{archive.name} is corrupt, or is not an archive ({str(error).splitlines()[0]}). "
            "Download it again, or extract it manually and pass the directory."
        ) from None


def _iter_zip_members(archive: Path) -> Iterator[ArchiveMember]:
    with zipfile.ZipFile(archive) as zip_file:
        for member in zip_file.infolist():
            name = member.filename.replace("\\", "/")
            if not member.flag_bits & _ZIP_UTF8_FLAG:  # macOS writes UTF-8 without the flag.
                name = os.fsdecode(member.orig_filename.replace("\\", "/").encode("cp437"))
            yield normalize_name(name), member.file_size, zip_file.open(member)


def _iter_tar_members(archive: Path) -> Iterator[ArchiveMember]:
    with tarfile.open(archive) as tar_file:
        for member in tar_file:
            if member.isdir():
                yield f"{normalize_name(member.name).lstrip('/')}/", 0, io.BytesIO()
            if member.isdir() or member.isdev():
                continue
            try:
                content = tar_file.extractfile(member)  # For a link, this reads its target.
            except KeyError:
                content = None
            if content is None:
                raise DataError(
                    f"{archive.name} has a link, {member.name}, whose target is not a file in the "
                    "archive. Recreate the archive with `tar --dereference`."
                )
            yield normalize_name(member.name), member.size, content
        # `tarfile` treats truncation between two members as a normal end of the archive.
        if tar_file.fileobj is not None and not tar_file.fileobj.read(1):
            raise EOFError("the end-of-archive marker is missing")
