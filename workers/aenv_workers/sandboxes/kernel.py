"""The kernel and the agent that this node boots guests with."""

import asyncio
from pathlib import Path

from aenv_broker.settings import GuestSettings
from aenv_workers.background import Background
from aenv_workers.images.boot_files import ensure_boot_files
from aenv_workers.shared_work import SharedWork
from aenv_workers.vmm.protocol import BootFiles


class Kernel:
    def __init__(self, cache: Path, settings: GuestSettings, background: Background) -> None:
        self._cache = cache
        self._settings = settings
        self._files: BootFiles | None = None
        self._making: SharedWork[BootFiles] = SharedWork(background)

    async def files(self) -> BootFiles:
        """They are made on first use."""
        self._files = self._files or await self._making.join(
            "", lambda: asyncio.to_thread(ensure_boot_files, self._cache, self._settings)
        )
        return self._files
