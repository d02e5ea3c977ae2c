"""The block server's part of compaction: measuring a chain's layers, and merging some into one.

The new layer has what shows of them, and zeros wherever the chain hides data of the others. So the
others with it on top read as the whole chain does.
"""

import asyncio
import os
from pathlib import Path

from aenv_broker.errors import StorageError
from aenv_workers.blockserver import calls
from aenv_workers.blockserver.chain import Chains, LayerChain
from aenv_workers.blockserver.disk import Disk
from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.store.extents import BLOCK, MAX_READ, Extents
from aenv_workers.store.formats import StagedLayer
from aenv_workers.store.overlaybd.layer import RemoteLayer
from aenv_workers.system.files import open_fd, write_fully

_PREFETCHED_BLOCKS = 4096


async def survey(chains: Chains, asked: calls.Chain) -> calls.Survey:
    def measure() -> calls.Survey:
        shown, uses = chain.data(), {}
        for name, place in _places(chain).items():
            if not isinstance((layer := chain.opened[place]).published, RemoteLayer):
                live, covered = chain.data([place]).size, (layer.data & shown).size
                uses[name] = calls.LayerUse(size=layer.size, live=live, overwritten=covered - live)
        return calls.Survey(layers=uses)

    chain = await chains.merge_once(asked.layers, asked.windows)
    return await asyncio.to_thread(measure)


async def merge(chains: Chains, request: calls.MergeRequest) -> None:
    layers, windows = request.chain.layers, request.chain.windows
    chain = await chains.merge_once(layers, windows)
    others = await chains.merge_once(tuple(n for n in layers if n not in request.layers), windows)

    def write() -> None:
        data = chain.data(list(map(_places(chain).__getitem__, request.layers)))
        _copy(chain, data, request.folder / "data")
        zeros = others.data() - chain.data()
        described = StagedLayer(data=data.to_bytes(), zeros=zeros.to_bytes(), modified_ns=0)
        (request.folder / "map").write_bytes(described.encode())

    await asyncio.to_thread(write)


def _places(chain: LayerChain) -> dict[str, int]:
    first = len(chain.opened) - len(chain.layers)
    return {name: place for place, name in enumerate(chain.layers, first)}


def _copy(chain: LayerChain, data: Extents, path: Path) -> None:
    (disk := Disk(int(chain.edges[-1]) * BLOCK, None)).fill(chain)
    buffer = memoryview(bytearray(MAX_READ))
    with open_fd(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
        for start, length in data.byte_ranges():
            for offset in range(start, start + length, MAX_READ):
                if not os.fstat(file).st_nlink:
                    raise StorageError("the worker has given up the compaction")
                piece = buffer[: start + length - offset]
                while missing := _read(disk, piece, offset):
                    first = offset // BLOCK
                    chain.prefetch(data.before(first + _PREFETCHED_BLOCKS) - data.before(first))
                    missing.fetch.result()
                write_fully(file, piece, offset)


def _read(disk: Disk, into: memoryview, offset: int) -> NotYet | None:
    try:
        disk.read_into(into, offset)
    except NotYet as missing:
        return missing
    return None
