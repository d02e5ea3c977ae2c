"""Killing the VMMs of a keeper that was itself killed.

The kernel does that for QEMU, but Firecracker's jailer cancels the arrangement when it changes
its uid. So one shell for the whole node waits for the keeper's end of a pipe to close.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PID_FILE = "pid"
"""In a VM's folder for as long as that pid is its VMM's."""

_SCRIPT = f'read _; for file in */{PID_FILE}; do read pid < "$file" && kill -KILL "$pid"; done'
_EXIT_SECONDS = 30


@contextmanager
def watchdog(vms: Path) -> Iterator[None]:
    shell = subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT],
        cwd=vms,
        env={},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        shell.communicate(timeout=_EXIT_SECONDS)
