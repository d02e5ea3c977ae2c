"""The requests of an export that cannot be answered at once.

A request whose data must first be fetched is parked, so that it holds up no other. So is a guest's
write for which the host's disk has no room.
"""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

from aenv_broker.errors import AenvError, DiskFull, as_aenv_error
from aenv_workers.blockserver.disk import Disk
from aenv_workers.blockserver.fetching import NotYet

# Any other failure is ours, and an I/O error would pass for the guest's.
_NO_ROOM = errno.ENOSPC, errno.EDQUOT
_TOLD_TO_THE_WRITER = *_NO_ROOM, errno.EROFS
_STALL_SECONDS = 1
_ROOM_SECONDS = 120


@dataclass(eq=False, frozen=True)
class Parked:
    """One of the two is called, once, from any thread."""

    retry: Callable[[], None]
    refuse: Callable[[], None]
    thread: int = 0
    """The id of the thread that asked for it, if that is known."""


OnFault = Callable[["Volume", Parked, AenvError], None]


class Volume:
    """Any thread may use it."""

    def __init__(self, disk: Disk, on_fault: OnFault, *, waits_for_room: bool = False) -> None:
        self.disk = disk
        self.size = disk.size
        self._on_fault = on_fault
        self._lock = threading.Lock()
        self._parked: dict[Parked, float] = {}
        """Since when."""
        self._waits_for_room = waits_for_room
        self._room: Future[None] | None = None
        self._full_since: float | None = None
        self._waited = self._counted_to = 0.0
        self._closed = False

    def read_into(self, into: memoryview, offset: int) -> None:
        """At most `MAX_READ` bytes. On `NotYet`, park the request. On `OSError`, fail it."""
        with _failing_quietly():
            self.disk.read_into(into, offset)

    def write(self, data: memoryview, offset: int) -> None:
        """It raises as `read_into` does, and is then safe to repeat."""
        with _failing_quietly(), self._awaiting_room(offset + len(data)):
            self.disk.write(data, offset)

    def discard(self, offset: int, size: int) -> None:
        """As `write`."""
        with _failing_quietly(), self._awaiting_room(offset + size):
            self.disk.discard(offset, size)

    def review_room(self, *, must_wait: bool) -> None:
        """Call it often. Writes that found no room are tried again."""
        self.disk.defer_writes(must_wait and self._waits_for_room)
        with self._lock:
            room, self._room = self._room, None
            if not (room and (since := self._full_since)):
                self._full_since = None
                return
        if time.monotonic() - since < _ROOM_SECONDS:
            room.set_result(None)
        else:
            room.set_exception(DiskFull(f"the node's disk has been full for {_ROOM_SECONDS} s"))

    def park(self, missing: NotYet, request: Parked) -> None:
        """If the data never comes, the guest is not told: its VM is ended, with the true cause."""

        def arrived(fetch: Future[None]) -> None:
            if error := fetch.exception():
                self._on_fault(self, request, as_aenv_error(error))
            elif self._unpark(lambda parked: parked is request):
                try:
                    request.retry()
                except Exception as failure:  # noqa: BLE001
                    self.park(NotYet.failed(as_aenv_error(failure)), request)

        with self._lock:
            self._count_wait()
            self._parked[request] = self._full_since or time.monotonic()
        self.abandon() if self._closed else missing.fetch.add_done_callback(arrived)

    def is_parked(self, request: Parked) -> bool:
        return request in self._parked

    def stalled(self) -> list[Parked]:
        """Those that have waited for longer than a fetch takes."""
        long_ago = time.monotonic() - _STALL_SECONDS
        with self._lock:
            return [request for request, since in self._parked.items() if since < long_ago]

    def take_wait(self) -> float:
        """For how long some request has been parked, since this was last called."""
        with self._lock:
            self._count_wait()
            waited, self._waited = self._waited, 0
        return waited

    def abandon(self, chosen: Callable[[Parked], bool] = lambda _: True) -> None:
        """Refuse parked requests. A process cannot die while it waits for one."""
        for request in self._unpark(chosen):
            request.refuse()

    def close(self) -> None:
        """From now on no request is kept waiting."""
        self._closed = True
        self.abandon()

    @contextmanager
    def _awaiting_room(self, end: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not (self._waits_for_room and error.errno in _NO_ROOM and end <= self.size):
                raise
            with self._lock:
                self._full_since = self._full_since or time.monotonic()
                self._room = self._room or Future()
                raise NotYet(self._room) from None

    def _count_wait(self) -> None:
        since, self._counted_to = self._counted_to, time.monotonic()
        if self._parked:
            self._waited += self._counted_to - since

    def _unpark(self, chosen: Callable[[Parked], bool]) -> set[Parked]:
        with self._lock:
            self._count_wait()
            taken = set(filter(chosen, self._parked))
            for request in taken:
                del self._parked[request]
        return taken


@contextmanager
def _failing_quietly() -> Iterator[None]:
    try:
        yield
    except NotYet:
        raise
    except Exception as error:
        number = error.errno if isinstance(error, OSError) else None
        if number == errno.ENODEV:
            raise OSError(errno.EIO, "the export is blank, or has been released") from None
        if number in _TOLD_TO_THE_WRITER:
            raise
        raise NotYet.failed(as_aenv_error(error)) from None
