"""Killing the VMMs of a keeper that was itself killed.

The kernel does that for QEMU, but Firecracker's jailer cancels the arrangement when it changes
its uid. So one shell for the whole node waits for the keeper's end of a pipe to close.
"""

from contextlib import AbstractContextManager
from pathlib import Path

from aenv_workers.system.tools import waiting_shell

PID_FILE = "pid"
"""In a VM's folder: the pid, and its start time, as pids are reused."""

_SCRIPT = f"""
read _
for file in */{PID_FILE}; do
    read pid started < "$file" && read stat < "/proc/$pid/stat" && set -- ${{stat##*) }} &&
        [ "${{20}}" = "$started" ] && kill -KILL "$pid"
done
"""


def watchdog(vms: Path) -> AbstractContextManager[int]:
    return waiting_shell(_SCRIPT, cwd=vms, env={}, start_new_session=True)
