"""The node's own copy of its sandboxes' records, for a worker that finds Redis behind or empty.

Nothing is synced. What a reboot takes from it is made good from the saved states themselves.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from aenv_broker.models import SandboxInfo


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __iter__(self) -> Iterator[SandboxInfo]:
        for path in list(self._folder.iterdir()):
            try:
                yield SandboxInfo.model_validate_json(path.read_bytes().partition(b"\n")[0])
            except ValidationError:
                path.unlink()

    def note(self, info: SandboxInfo) -> None:
        """In place, because ext4 flushes a file that is replaced. Only the first line counts."""
        with suppress(OSError):  # on a full disk only Redis knows
            fd = os.open(self._folder / info.id, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(fd, info.model_dump_json().encode() + b"\n")
            finally:
                os.close(fd)

    def forget(self, sandbox: str) -> None:
        (self._folder / sandbox).unlink(missing_ok=True)
