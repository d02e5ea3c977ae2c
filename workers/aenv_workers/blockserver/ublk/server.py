"""One thread, one ring and one buffer for all of a node's devices.

More threads would only queue for the interpreter, and for the lock that volumes share.
"""

import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from aenv_workers.blockserver.ublk import control
from aenv_workers.blockserver.ublk.queue import TAG_BITS, Queue
from aenv_workers.blockserver.ublk.ring import Ring
from aenv_workers.blockserver.volume import Volume
from aenv_workers.store.extents import MAX_READ
from aenv_workers.system import linux

T = TypeVar("T")

MAX_REQUEST = MAX_READ

_BATCH = 512
_DOORBELL = 1 << 63
_TAG_MASK = (1 << TAG_BITS) - 1
_SECONDS = 30


class Server:
    """Its public methods are for other threads. They raise `OSError`."""

    _ring: Ring

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._queues: dict[int, Queue] = {}
        self._busy: dict[Queue, None] = {}  # in the order of their turns
        self._errands: deque[Callable[[], object]] = deque()
        # A file object, so that ringing it after `close` raises and cannot hit a reused fd.
        self._doorbell = os.fdopen(os.eventfd(0), "r+b", buffering=0)
        self._serving = True
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=[ready], name="ublk", daemon=True)
        self._thread.start()
        ready.result(_SECONDS)

    def attach(self, number: int, depth: int, volume: Volume, deadline: float) -> Queue:
        """Serve a device until the kernel stops it."""

        def fetch() -> Queue:
            channel = control.open_channel(self._folder, number)
            try:
                queue = Queue(self._ring, number, channel, depth, volume, self._resume)
            except OSError:
                os.close(channel)
                raise
            self._queues[number] = queue
            self._ring.submit()
            return queue

        outcome = self._post_for_result(fetch)
        try:
            return outcome.result(deadline - time.monotonic())
        finally:
            outcome.cancel()

    def detach(self, queue: Queue, deadline: float) -> None:
        """On return its volume is not in use, and never will be again."""
        self._post_for_result(queue.let_go).result(deadline - time.monotonic())

    def close(self) -> None:
        def stop() -> None:
            self._serving = False

        self._post(stop)
        self._thread.join(_SECONDS)
        self._doorbell.close()

    def _resume(self, queue: Queue, tag: int, retry: bool) -> None:
        def unpark() -> None:
            queue.unpark(tag, retry)
            self._busy[queue] = None

        self._post(unpark)

    def _post(self, errand: Callable[[], object]) -> None:
        self._errands.append(errand)
        os.eventfd_write(self._doorbell.fileno(), 1)

    def _post_for_result(self, work: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._post(partial(_settle, outcome, work))
        return outcome

    def _run(self, ready: Future[None]) -> None:
        _settle(ready, self._prepare)
        if ready.exception():
            return
        try:
            with closing(self._ring):
                self._serve()
        finally:  # the kernel then fails every request, which is better than leaving them to hang
            for queue in self._queues.values():
                queue.close()

    def _prepare(self) -> None:
        self._ring = Ring(_BATCH)
        linux.become_device_server()

    def _serve(self) -> None:
        ring, queues, busy = self._ring, self._queues, self._busy
        buffer = memoryview(mmap.mmap(-1, MAX_REQUEST, mmap.MAP_PRIVATE))  # aligned for O_DIRECT
        ring.when_readable(_DOORBELL, self._doorbell.fileno())
        while self._serving:
            ring.submit(not busy)
            while completion := ring.completion():
                key, result = completion
                if key == _DOORBELL:
                    self._run_errands()
                elif result == 0:
                    queue = queues[key >> TAG_BITS]
                    queue.arrived.append(key & _TAG_MASK)
                    busy[queue] = None
                elif queues[key >> TAG_BITS].retire_tag():
                    del queues[key >> TAG_BITS]
            for queue in tuple(busy):
                queue.take_turn(buffer)
                if not queue.arrived:
                    del busy[queue]

    def _run_errands(self) -> None:
        os.eventfd_read(self._doorbell.fileno())
        self._ring.when_readable(_DOORBELL, self._doorbell.fileno())
        for _ in range(len(self._errands)):
            self._errands.popleft()()


def _settle(outcome: Future[T], work: Callable[[], T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except OSError as error:
            outcome.set_exception(error)
