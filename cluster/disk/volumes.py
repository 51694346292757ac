"""Which machine's disk a file is really on."""

import contextlib
import os
import re
import socket
from pathlib import Path

import psutil

# Each has one server. A distributed file system, such as Ceph, outlives any one of its machines.
_SERVED = "nfs", "nfs4", "cifs", "smb3", "smbfs", "fuse.sshfs"


def server_of(path: Path) -> str:
    """The address, or else the name, of the machine that shares it with this one. Else empty."""
    real = Path(os.path.realpath(path))
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if not mount or mount.fstype not in _SERVED:
        return ""
    found = re.search(r"(?:^|,)addr=([^,]+)", mount.opts)
    found = found or re.match(r"(?://)?(?:[^@/]*@)?([^:/]+)", mount.device)
    return found[1] if found else mount.device


def own_names() -> set[str]:
    """By which another machine may have mounted this one's disk."""
    entries = (entry for own in psutil.net_if_addrs().values() for entry in own)
    return {socket.gethostname(), *(entry.address.partition("%")[0] for entry in entries)}


def machine_id() -> str:
    """Containers on one machine have the same."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()
