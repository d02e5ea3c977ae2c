"""Copying what an agent has left to the machine that runs Harbor."""

import asyncio
import shutil
import stat
import tempfile
from pathlib import Path

from harbor.environments.tar_transfer import copy_via_tar

from aenv_broker.errors import local_file_errors
from aenv_client import Sandbox

_LEAST_BYTES, _MOST_BYTES = 1 << 30, 16 << 30
_COPIES = 4  # three are made on the way, and other trials need room too


async def download(
    box: Sandbox, source: str, target: Path, service: str | None, *, may_be_link: bool
) -> list[str]:
    """Returns what was left out. Harbor works among these files, so links that lead out are."""
    if not may_be_link and stat.S_ISLNK(
        (await box.stat(source, user="root", service=service)).mode
    ):
        return ["it is a link"]  # which root could follow to a file that the agent cannot read
    with (
        local_file_errors(f"cannot copy {source}"),
        tempfile.TemporaryDirectory(prefix="aenv-", ignore_cleanup_errors=True) as folder,
    ):
        # A sparse file costs an agent nothing, and filling this disk would earn it a retry.
        most = min(max(shutil.disk_usage(folder).free // _COPIES, _LEAST_BYTES), _MOST_BYTES)
        copy = Path(folder, (target := target.absolute()).name)
        await box.download(source, copy, user="root", service=service, max_bytes=most)
        refusals: list[str] = await asyncio.to_thread(copy_via_tar, copy, target.parent)
        return refusals
