"""The files that VMMs map as their memory: one for each stack of layers."""

import asyncio
from collections import OrderedDict
from collections.abc import Container

from aenv_workers.storage.formats import Layers
from aenv_workers.storage.fuse import FuseFolder
from aenv_workers.storage.stack import Stack
from aenv_workers.storage.volume import Volume

_IDLE_VIEWS = 8  # kept for their page cache, which makes the next restore quick


class MemoryViews:
    def __init__(self, folder: FuseFolder) -> None:
        self._folder = folder
        self._names: OrderedDict[Volume, str] = OrderedDict()
        self._filled: dict[tuple[Layers, int], Volume] = {}

    def find(self, layers: Layers, size: int) -> Volume | None:
        return self._filled.get((layers, size))

    def add(self, volume: Volume) -> None:
        self._names[volume] = self._folder.add(volume)
        if not volume.blank:
            self._filled[_key(volume)] = volume

    def fill(self, volume: Volume, stack: Stack) -> None:
        volume.fill(stack)
        self._filled[_key(volume)] = volume

    def use(self, volume: Volume) -> str:
        """Returns its file's name."""
        self._names.move_to_end(volume)
        return self._names[volume]

    async def drop_idle(self, held: Container[Volume]) -> None:
        idle = [volume for volume in self._names if volume not in held]
        filled = [volume for volume in idle if not volume.blank]
        for volume in filled[:-_IDLE_VIEWS]:
            del self._filled[_key(volume)]
        dropped = set(idle).difference(filled[-_IDLE_VIEWS:])
        for volume, name in [(volume, self._names.pop(volume)) for volume in dropped]:
            volume.close()
            await asyncio.to_thread(self._folder.remove, name)


def _key(volume: Volume) -> tuple[Layers, int]:
    assert isinstance(volume.content, Stack)
    return volume.content.layers, volume.size
