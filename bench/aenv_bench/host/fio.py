"""fio, in the place of a VMM."""

import json
import os
import subprocess
from pathlib import Path

from aenv_workers.system.tools import find_tool


def run_fio(
    file: Path, pattern: str, block: int, depth: int, seconds: float, *options: str
) -> dict[str, float]:
    """With O_DIRECT, over one pass or `seconds`, whichever ends first."""
    command = [
        *(find_tool("fio", package="fio"), "--name=job", "--output-format=json", "--direct=1"),
        *(f"--filename={file}".replace(":", r"\:"), "--allow_file_create=0", "--fallocate=none"),
        *(f"--rw={pattern}", f"--bs={block}", f"--runtime={int(seconds * 1000)}ms"),
        *(f"--ioengine={'libaio' if depth > 1 else 'psync'}", f"--iodepth={depth}", *options),
    ]
    (report,) = json.loads(subprocess.check_output(command, timeout=seconds + 120))["jobs"]
    return dict(report["read" if pattern.endswith("read") else "write"])


def evict(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
