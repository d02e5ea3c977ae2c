"""What a pull or a build works with. Nothing that it touches is collected before it closes."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aenv_broker.errors import AenvError, as_aenv_error
from aenv_broker.models import Resources, new_id
from aenv_broker.text import printable
from aenv_workers.sandboxes.host import Host
from aenv_workers.storage.block_calls import ExportRequest
from aenv_workers.storage.formats import Filesystem, Image, Layers
from aenv_workers.storage.pins import Pins
from aenv_workers.storage.repository import filesystem_key
from aenv_workers.templates.base import DEFAULT_DISK_BYTES
from aenv_workers.templates.booting import BootedGuest, booted, using_network

_GIB = 1 << 30


@dataclass(frozen=True)
class ScratchDisk:
    path: Path
    seal: Callable[[], Awaitable[Layers]]
    """Returns the whole stack so far."""


class Workshop:
    def __init__(
        self,
        host: Host,
        report: Callable[[str], None],
        log: Callable[[bytes], None] = lambda _: None,
        note: Callable[[str], None] | None = None,
    ) -> None:
        """`note` takes the lines of progress, if they are not to go to `log`."""
        self.settings = host.settings
        self.scratch = host.layout.work / new_id("scratch")
        self.pins: Pins = host.store.pin()
        self.log = log
        """Adds a command's output to the log that the caller streams."""
        self._host = host
        self._report = report
        self._note = note or (lambda line: log(f"{line}\n".encode()))

    async def __aenter__(self) -> "Workshop":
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
        repository = self._host.store.repository
        return await self.pins.load(partial(repository.get, Filesystem, filesystem_key(key)))

    async def once(
        self, key: str, make: Callable[[], Awaitable[Filesystem]], *, afresh: bool = False
    ) -> Filesystem:
        """What is stored under `key`, else what `make` returns, once it is uploaded.

        In the whole fleet only one caller makes it, and the others wait for that one. If `make`
        raises or dies, nothing is stored. `afresh` ignores and replaces what is stored.
        """
        waiting = partial(self._report, "waiting for another caller that makes the same")
        async with self._host.locks.hold(f"filesystem {key}", waiting):
            if not afresh and (found := await self.find(key)):
                return found
            made = await make()
            self.pins.add(made.layers)
            await self._host.store.publish(filesystem_key(key), made)
            return made

    @asynccontextmanager
    async def disk(self, layers: Layers, size: int) -> AsyncIterator[ScratchDisk]:
        """A writable file, which can be neither truncated nor mapped."""
        host, holder = self._host, new_id("scratch")
        faults: list[AenvError] = []

        def starve(cause: AenvError) -> None:
            faults.append(cause)
            host.background.start(host.exports.release(holder))  # which fails what waits on it

        async def seal() -> Layers:
            self.pins.add(sealed := await host.exports.seal(holder))
            return sealed

        host.exports.on_fault(holder, starve)
        try:
            request = ExportRequest(holder=holder, layers=layers, size=size, as_file=True)
            yield ScratchDisk(await host.exports.disk(request), seal)
        except Exception as error:
            if faults:
                raise faults[0] from as_aenv_error(error)
            raise
        finally:
            await host.background.finish(host.exports.release(holder))

    @asynccontextmanager
    async def guest(self, image: Image, resources: Resources) -> AsyncIterator[BootedGuest]:
        async with booted(self._host, image, resources, self.pins) as guest:
            yield guest

    def using_network(self) -> AbstractAsyncContextManager[None]:
        return using_network(self._host)


def default_disk_bytes(filesystem: Filesystem) -> int:
    """10 GiB, or enough more to leave half of that free."""
    return max(DEFAULT_DISK_BYTES, -(-filesystem.size // _GIB) * _GIB + DEFAULT_DISK_BYTES // 2)
