"""An export's content, as FUSE and ublk serve it.

A request whose data must first be fetched is parked, so that it holds up no other.
"""

import errno
import mmap
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from aenv_broker.errors import AenvError, as_aenv_error
from aenv_workers.blockserver.chain import LayerChain
from aenv_workers.blockserver.disk import Disk
from aenv_workers.blockserver.fetching import NotYet
from aenv_workers.blockserver.first_reads import FirstReads
from aenv_workers.store.extents import BLOCK, Extents

_RECORDED_BYTES = 128 << 20


@dataclass(eq=False, frozen=True)
class Parked:
    """One of the two is called, once, from any thread."""

    retry: Callable[[], None]
    refuse: Callable[[], None]
    thread: int = 0
    """The id of the thread that waits for it, if that is known."""
    is_guess: bool = False
    """Nobody needs it, so its failure is nobody's fault."""


class Volume:
    """A `Disk` is writable. A `LayerChain` is memory, which VMs share. Any thread may use it."""

    def __init__(
        self,
        content: Disk | LayerChain,
        size: int,
        lock: threading.RLock,
        on_fault: Callable[["Volume", AenvError], None],
        *,
        blank: bool = False,
    ) -> None:
        """`lock` guards the content, and all that it shares with other volumes."""
        self.content = content
        self.size = size
        self.blank = blank
        """Until it is filled it refuses every request, so that nobody has anything to cache."""
        self.trail: FirstReads | None = None
        self.writes = 0
        """What was read from it is true for as long as this stays the same."""
        self._lock = lock
        self._on_fault = on_fault
        self._parked: set[Parked] = set()
        self._waited = self._counted_to = 0.0
        self._closed = False
        self._working_set: FirstReads | None = FirstReads(_RECORDED_BYTES, _RECORDED_BYTES // BLOCK)

    @property
    def writable(self) -> bool:
        return isinstance(self.content, Disk)

    def fill(self, content: Disk | LayerChain) -> None:
        with self._lock:
            self.content, self.blank = content, False

    def read_into(self, into: memoryview, offset: int) -> None:
        """At most `MAX_READ` bytes. On `NotYet`, park the request. On `OSError`, fail it."""
        with self._lock:
            self._require_content()
            if self._working_set:
                self._working_set.note(offset, len(into))
            try:
                self.content.read_into(into, offset)
            except NotYet:
                raise
            except Exception as error:  # noqa: BLE001 (an I/O error would pass for the guest's)
                raise NotYet.failed(as_aenv_error(error)) from None

    def map(self, offset: int, size: int) -> mmap.mmap | None:
        with self._lock:
            return self.content.map_top(offset, size) if isinstance(self.content, Disk) else None

    def write(self, data: memoryview, offset: int) -> None:
        """It raises as `read_into` does, and is then safe to repeat."""
        with self._lock:
            self._require_content()
            self.writes += 1
            try:
                assert isinstance(self.content, Disk)
                self.content.write(data, offset)
            except NotYet:
                raise
            except Exception as error:
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise NotYet.failed(as_aenv_error(error)) from None

    def park(self, missing: NotYet, request: Parked) -> None:
        """If the data never comes, the guest is not told: its VM is ended, with the true cause."""

        def arrived(fetch: Future[None]) -> None:
            if request.is_guess and fetch.exception():
                self.abandon(lambda parked: parked is request)
            elif error := fetch.exception():
                self._on_fault(self, as_aenv_error(error))
            elif self._unpark(lambda parked: parked is request):
                try:
                    request.retry()
                except Exception as failure:  # noqa: BLE001
                    self.park(NotYet.failed(as_aenv_error(failure)), request)

        with self._lock:
            self._count_wait()
            self._parked.add(request)
        self.abandon() if self._closed else missing.fetch.add_done_callback(arrived)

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

    def prefetch(self, extents: Extents) -> None:
        content = self.content
        with self._lock, suppress(NotYet):
            (content.chain if isinstance(content, Disk) else content).prefetch(extents)

    def end_recording(self) -> Extents | None:
        """The blocks that have been read so far, the first time that it is asked."""
        with self._lock:
            reads, self._working_set = self._working_set, None
        return reads.extents() if reads else None

    def _require_content(self) -> None:
        if self.blank:
            raise OSError(errno.EIO, "the export is blank")

    def _count_wait(self) -> None:
        since, self._counted_to = self._counted_to, time.monotonic()
        if any(not request.is_guess for request in self._parked):
            self._waited += self._counted_to - since

    def _unpark(self, chosen: Callable[[Parked], bool]) -> set[Parked]:
        with self._lock:
            self._count_wait()
            taken = set(filter(chosen, self._parked))
            self._parked -= taken
        return taken
