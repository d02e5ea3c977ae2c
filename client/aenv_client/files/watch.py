"""Changes to the files under one of a sandbox's folders."""

import os
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from aenv_broker.errors import IllegalState, NotFound
from aenv_client._transport.data_link import PinnedLink
from aenv_client._transport.session import Session
from aenv_client.files.info import absolute
from aenv_client.operation import ContextHandle, Operation
from aenv_tasks import data_port
from aenv_tasks.data_port import ChangeKind, WatchRequest


@dataclass(frozen=True, slots=True)
class FileEvent:
    kind: ChangeKind
    name: str
    """Its path from the watched folder, which is itself `.`."""
    path: str
    """Absolute."""


class Watch(ContextHandle):
    """Iterate over it with `for` or `async for` until it is closed, or `poll` it.

    It outlives snapshots, pauses and this client. As a context manager it closes on the way out.
    """

    _ignored_on_exit = NotFound, IllegalState  # its lease ends one that cannot be reached

    def __init__(self, session: Session, node: str, address: WatchRequest) -> None:
        self.id = address.watch
        self._session = session
        self._node = node
        self._link = PinnedLink(session.data, node)
        self._address = address
        self._offset = 0
        self._unseen: deque[FileEvent] = deque()
        self._closed = False

    def __repr__(self) -> str:
        return f"<Watch {self.id} in {self._address.sandbox}>"

    def __iter__(self) -> Iterator[FileEvent]:
        while self._unseen or not self._closed:
            if self._unseen:
                yield self._unseen.popleft()
            else:
                self._session.wait(self._wait()).get()

    async def __aiter__(self) -> AsyncIterator[FileEvent]:
        while self._unseen or not self._closed:
            if self._unseen:
                yield self._unseen.popleft()
            else:
                await self._session.wait(self._wait())

    def poll(self) -> Operation[list[FileEvent]]:
        """What has happened since any handle last polled, without waiting."""

        async def poll() -> list[FileEvent]:
            link, method = self._link, data_port.READ_CHANGES
            self._take(offset := self._offset, await link.call(method, self._ask()))
            if self._offset != offset:  # frees them; what this returns stays for the next call
                await link.call(method, self._ask())
            return [self._unseen.popleft() for _ in range(len(self._unseen))]

        return self._session.run(poll())

    def close(self) -> Operation[None]:
        async def close() -> None:
            self._closed = True
            await self._session.data.call(self._node, data_port.STOP_WATCH, self._address)

        return self._session.run(close())

    def _exit(self, failed: bool) -> Operation[None]:
        return self.close()

    async def _wait(self) -> None:
        offset = self._offset
        try:
            request = self._ask(wait=True)
            page = await self._link.call_patiently(data_port.READ_CHANGES, request, repeatable=True)
        except NotFound:
            if not self._closed:
                raise
        else:
            self._take(offset, page)

    def _ask(self, *, wait: bool = False) -> data_port.ReadChanges:
        return data_port.ReadChanges(**self._address.model_dump(), offset=self._offset, wait=wait)

    def _take(self, offset: int, page: data_port.Changes) -> None:
        if offset == self._offset:  # else another read has had them meanwhile
            self._offset = page.end
            self._unseen.extend(
                FileEvent(kind, os.fsdecode(name) or ".", absolute(page.root, name))
                for kind, name in page.changes
            )
