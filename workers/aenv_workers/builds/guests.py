"""A build's microVMs, kept between steps for as long as their disks are still of use."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from aenv_broker.errors import FileError, InvalidRequest, NotAFolder, NotFound
from aenv_broker.models import Resources
from aenv_tasks.data_port import ListFolder, ReadFile
from aenv_workers.builds.workspace import Workspace
from aenv_workers.guest.disk import GuestDisk
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink
from aenv_workers.machine.factory import BootedGuest
from aenv_workers.store.formats import Filesystem, Image, Layers, Partition

_MAX_GUESTS = 2  # the one being built on, and the one being copied from
_MAX_MOUNTS = 64


@dataclass(eq=False)
class Guest:
    booted: BootedGuest
    layers: Layers
    disk_bytes: int
    undo: AsyncExitStack
    state_at_boot: object = None
    disk_is_closed: bool = False
    is_tainted: bool = False
    """It differs from a fresh boot of its disk, so no other step may run in it."""

    @property
    def link(self) -> GuestLink:
        return self.booted.link

    async def change(self, work: Callable[[GuestLink], Awaitable[None]]) -> None:
        """Do one step's work, and leave the disk written out, ready to be sealed."""
        if self.disk_is_closed:
            await GuestDisk(self.link).reopen()
        await work(self.link)
        await GuestDisk(self.link).close()
        self.disk_is_closed = True
        self.is_tainted = await _state_off_disk(self.link) != self.state_at_boot

    async def seal(self) -> Filesystem:
        self.layers = await self.booted.seal(root_only=True)
        return Filesystem(layers=self.layers, size=self.disk_bytes)


class Guests:
    def __init__(self, workspace: Workspace, resources: Resources) -> None:
        self._workspace = workspace
        self._resources = resources
        self._idle: list[Guest] = []  # the longest unused first

    @asynccontextmanager
    async def use(self, image: Image, drives: Sequence[Partition] = ()) -> AsyncIterator[Guest]:
        """One whose disk holds just that image. After an error it is never used again."""
        for tainted in [guest for guest in self._idle if guest.is_tainted]:
            self._idle.remove(tainted)
            await tainted.undo.aclose()
        if drives:  # they are fixed at a boot
            await self.dismiss(image)
        guest = self._take(image) or await self._boot(image, drives)
        try:
            yield guest
        except BaseException:
            await guest.undo.aclose()
            raise
        guest.is_tainted |= bool(drives)
        self._idle.append(guest)  # even if tainted: it holds its new layer until that is stored

    async def dismiss(self, image: Image) -> None:
        if guest := self._take(image):
            await guest.undo.aclose()

    async def aclose(self) -> None:
        async with AsyncExitStack() as undo:
            while self._idle:
                undo.push_async_callback(self._idle.pop().undo.aclose)

    def _take(self, image: Image) -> Guest | None:
        for guest in self._idle:
            if (guest.layers, guest.disk_bytes) == (image.filesystem.layers, image.disk_bytes):
                self._idle.remove(guest)
                return guest
        return None

    async def _boot(self, image: Image, drives: Sequence[Partition]) -> Guest:
        if len(self._idle) == _MAX_GUESTS:
            await self._idle.pop(0).undo.aclose()
        async with AsyncExitStack() as undo:
            booting = self._workspace.guest(image, self._resources, drives)
            booted = await undo.enter_async_context(booting)
            state = await _state_off_disk(booted.link)
            return Guest(booted, image.filesystem.layers, image.disk_bytes, undo.pop_all(), state)


async def _state_off_disk(link: GuestLink) -> object:
    """What a step can leave behind that its layer would not hold: mounts, and files in memory."""
    files = GuestFiles(link, "root")
    try:
        table = await files.read(ReadFile(sandbox="build", path=b"/proc/mounts", offset=0))
        mounts = [line.split()[1:3] for line in table.splitlines()[:_MAX_MOUNTS]]
        in_memory = [mount[0] for mount in mounts if mount[1:] == [b"tmpfs"]]
        return mounts, [await _content(files, path) for path in in_memory]
    except (NotFound, FileError, InvalidRequest):
        return object()  # which equals nothing


async def _content(files: GuestFiles, path: bytes) -> object:
    try:
        return (await files.list_folder(ListFolder.checked(sandbox="build", path=path))).entries
    except NotAFolder:
        return await files.read(ReadFile(sandbox="build", path=path, offset=0))
