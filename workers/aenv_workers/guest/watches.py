"""Watches on a guest's folders. All their state is in the guest, so it outlives this node."""

from aenv_broker.errors import GuestError, IllegalState, NotFound
from aenv_tasks import data_port
from aenv_tasks.data_port import ChangeKind, Changes
from aenv_workers.guest.accounts import call_as
from aenv_workers.guest.files import as_text, require_success
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.listings import MAX_PATH_BYTES, is_name
from aenv_workers.guest.protocol import MAX_DATA_BYTES, WAIT_MS, Failure, Field, Op, Poll, Reply

# By inotify's masks. Those from 0x400 to 0x800 are about the watched folder itself.
_KINDS: dict[int, ChangeKind] = {
    0x2: "written",
    0x4: "attributes",
    0x40: "moved_from",
    0x80: "moved_to",
    0x100: "created",
    0x200: "removed",
    0x400: "removed",
    0x800: "moved_from",
    0x4000: "overflow",
}


class GuestWatches:
    def __init__(self, link: GuestLink) -> None:
        self._link = link

    async def start(self, request: data_port.StartWatch, user: str) -> None:
        lease_ms = max(1, round(request.lease_seconds * 1000))
        fields = (request.watch, user, as_text(request.path), request.recursive, lease_ms)
        reply = await call_as(self._link, user, Op.WATCH, *fields)
        if reply.error == Failure.TOO_MANY_WATCHES:
            raise IllegalState("the sandbox has too many watches, or this one too many folders")
        require_success(reply, request.path)

    async def read(self, request: data_port.ReadChanges) -> Changes:
        poll, wait_ms = Poll(), WAIT_MS if request.wait else 0
        reply = await self._call(Op.READ_CHANGES, request.watch, request.offset, wait_ms)
        root, end = reply.data(MAX_PATH_BYTES), reply.number() % (1 << 63)
        reply.require_at_most(MAX_DATA_BYTES)
        changes: list[tuple[ChangeKind, bytes]] = []
        while reply.remaining:
            mask, path = reply.number(), reply.data(MAX_PATH_BYTES)
            if path and not all(map(is_name, path.split(b"/"))):
                raise GuestError(f"the guest reported {path!r}, which is not under the folder")
            kinds = [kind for bit, kind in _KINDS.items() if mask & bit]
            changes += [(kind, path) for kind in kinds[:2]]  # truncating a set-id file is two
        await poll.pace(fruitful=bool(changes) or not request.wait)
        return Changes(root=root, changes=changes, end=end)

    async def stop(self, request: data_port.WatchRequest) -> None:
        await self._call(Op.UNWATCH, request.watch)

    async def _call(self, operation: Op, watch: str, *fields: Field) -> Reply:
        reply = await self._link.call(operation, watch, *fields)
        if reply.error == Failure.NO_WATCHER:
            raise NotFound(f"the guest has no watch {watch!r}: was it closed, or left unread?")
        return reply.or_raise(f"refused {operation.name}")
