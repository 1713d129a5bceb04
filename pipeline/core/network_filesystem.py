"""Mutual exclusion between hosts that share a filesystem.

SQLite and `FileLock` rely on the kernel's locks. Under NFS's `nolock`, Lustre's `localflock` or
sshfs, those exclude only the processes of one host, and two hosts can corrupt a database.
"""

import _thread
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)

LEASE_SECONDS = 60
"""A killed holder's lease is taken over after this long. All hosts must use the same value."""
_MOUNT_TABLE_PATH = Path("/proc/self/mounts")
_NETWORK_TYPE_PATTERN = re.compile(
    r"nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|afs|pvfs2|fuse(\..+)?"
)


def is_on_network_filesystem(path: Path) -> bool:
    """Return whether `path`, which need not exist, is on a filesystem that hosts can share."""
    table = _MOUNT_TABLE_PATH.read_text(errors="replace") if _MOUNT_TABLE_PATH.exists() else ""
    # A later entry hides an earlier one at the same mount point.
    types = {
        Path(mount_point.replace(r"\040", " ")): filesystem_type
        for _, mount_point, filesystem_type, *_ in map(str.split, table.splitlines())
    }
    path = path.resolve()
    path_type = next((types[parent] for parent in (path, *path.parents) if parent in types), "")
    return bool(_NETWORK_TYPE_PATTERN.fullmatch(path_type))


@contextmanager
def lock_across_hosts(lease_path: Path, timeout_seconds: float = -1) -> Iterator[None]:
    """Hold a lease that needs only atomic file creation. This does nothing on a local filesystem.

    If another host takes the lease, as after a long suspension, the main thread is interrupted.

    Raises:
        filelock.Timeout: Another process held the lease for all of `timeout_seconds`.
    """
    if not is_on_network_filesystem(lease_path):
        yield
        return
    # Imported here, because ready-made GPU images can have a filelock without leases.
    from filelock import LeaseCompromise, SoftFileLease

    def handle_compromise(compromise: LeaseCompromise) -> None:
        logger.error(f"This process no longer holds {lease_path}, and stops writing.")
        _thread.interrupt_main()

    lease = SoftFileLease(lease_path, lease_duration=LEASE_SECONDS, on_compromise=handle_compromise)
    with lease.acquire(timeout_seconds):
        yield
