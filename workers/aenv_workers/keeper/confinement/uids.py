"""A uid for each VMM, which no other on the host has."""

import fcntl
import os
import secrets
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_broker.errors import VmmError
from aenv_workers.system.files import open_fd

UIDS = range(0x7000_0000, 0x7100_0000)
"""Above the ranges of accounts, subordinate ids and systemd's containers."""
LOCKS = Path("/run/aenv-uids.lock")

_TRIES = 100


@contextmanager
def claim_uid() -> Iterator[int]:
    """Every node on the host locks the uid's byte of one file."""
    with open_fd(LOCKS, os.O_WRONLY | os.O_CREAT) as locks:
        for _ in range(_TRIES):
            uid = secrets.choice(UIDS)
            byte = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, uid, 1, 0)
            try:
                fcntl.fcntl(locks, fcntl.F_OFD_SETLK, byte)
            except BlockingIOError:
                continue
            yield uid
            return
    raise VmmError("found no free uid for the VM")
