"""What a pull or a build works with. Nothing that it touches is collected before it closes."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aenv_broker.errors import AenvError, as_aenv_error
from aenv_broker.locks import FleetLocks
from aenv_broker.models import Resources, new_id
from aenv_broker.text import printable
from aenv_workers.blockserver.calls import ExportRequest, FillRequest
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.machine.factory import BootedGuest, Machines
from aenv_workers.network.networks import Networks
from aenv_workers.store.formats import Filesystem, Image, Layers, Partition
from aenv_workers.store.pins import Pins
from aenv_workers.store.repository import filesystem_key
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.system.background import Background
from aenv_workers.system.configuration import NodeConfiguration

DEFAULT_DISK_BYTES = 10 << 30


@dataclass(frozen=True)
class ScratchDisk:
    path: Path
    seal: Callable[[], Awaitable[Layers]]
    """Returns the whole chain so far."""


class Workspace:
    def __init__(
        self,
        configuration: NodeConfiguration,
        machines: Machines,
        networks: Networks,
        blocks: BlockClient,
        store: SnapshotStore,
        locks: FleetLocks,
        background: Background,
        report: Callable[[str], None],
        log: Callable[[bytes], None] = lambda _: None,
        note: Callable[[str], None] | None = None,
    ) -> None:
        """`note` takes the lines of progress, if they are not to go to `log`."""
        self.settings = configuration.settings
        self.scratch = configuration.layout.work / new_id("scratch")
        self.pins: Pins = store.pin()
        self.repository = store.repository
        self.log = log
        """Adds a command's output to the log that the caller streams."""
        self.using_network = networks.required_by_build
        self._machines, self._blocks, self._store = machines, blocks, store
        self._locks, self._background = locks, background
        self._report = report
        self._note = note or (lambda line: log(f"{line}\n".encode()))

    async def __aenter__(self) -> "Workspace":
        self.scratch.mkdir(mode=0o700, parents=True)
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self.pins:
            await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)

    def say(self, line: str) -> None:
        """One line of progress, which goes to the log too."""
        self._report(line := printable(line))
        self._note(line)

    async def find(self, key: str) -> Filesystem | None:
        """What `once` stored under that key."""
        repository = self._store.repository
        return await self.pins.load(partial(repository.get, Filesystem, filesystem_key(key)))

    async def once(
        self, key: str, make: Callable[[], Awaitable[Filesystem]], *, afresh: bool = False
    ) -> Filesystem:
        """What is stored under `key`, else what `make` returns, once it is uploaded.

        In the whole fleet only one caller makes it, and the others wait for that one. If `make`
        raises or dies, nothing is stored. `afresh` ignores and replaces what is stored.
        """
        waiting = partial(self._report, "waiting for another caller that makes the same")
        async with self._locks.hold(f"filesystem {key}", waiting):
            if not afresh and (found := await self.find(key)):
                return found
            made = await make()
            self.pins.add(made.layers)
            await self._store.publish(filesystem_key(key), made)
            return made

    @asynccontextmanager
    async def disk(self, layers: Layers, size: int) -> AsyncIterator[ScratchDisk]:
        """A writable file, which can be neither truncated nor mapped."""
        holder = new_id("scratch")
        faults: list[AenvError] = []

        def give_up(cause: AenvError) -> None:
            faults.append(cause)
            self._background.start(self._blocks.release(holder))  # which fails what waits on it

        async def seal() -> Layers:
            self.pins.add(sealed := await self._blocks.seal(holder))
            return sealed

        self._blocks.on_fault(holder, give_up)
        try:
            request = ExportRequest(holder=holder, size=size, as_file=True)
            path = await self._blocks.export_disk(request)
            await self._blocks.fill(FillRequest(holder=holder, disk=layers))
            yield ScratchDisk(path, seal)
        except Exception as error:
            if faults:
                raise faults[0] from as_aenv_error(error)
            raise
        finally:
            await self._background.finish(self._blocks.release(holder))

    def guest(
        self, image: Image, resources: Resources, drives: Sequence[Partition]
    ) -> AbstractAsyncContextManager[BootedGuest]:
        return self._machines.booted(image, resources, self.pins, drives)
