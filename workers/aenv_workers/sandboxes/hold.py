"""Keeping a running sandbox still until it is its turn for the node's memory.

It stays `running`, and its callers see only a delay: requests wait in its link, and changes at its
lock. The lead worker decides whose turn it is (worker/turns.py).
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Literal

from aenv_broker.concurrency import Stopwatch, time_limit
from aenv_broker.errors import AenvError, DiskFull, NoCapacity, SandboxFailed, as_aenv_error
from aenv_broker.lifecycle import State
from aenv_tasks.data_port import MAX_WAITING_SECONDS
from aenv_workers.sandboxes.records import Record
from aenv_workers.sandboxes.runtime import SandboxRuntime
from aenv_workers.system.background import Background

log = logging.getLogger(__name__)

Place = Literal["running", "frozen", "swapped"]
"""A frozen guest keeps its memory. A swapped one lies in staging, and has no VMM."""

_RETRY_SECONDS = 5


class Hold:
    def __init__(
        self,
        record: Record,
        runtime: SandboxRuntime,
        lock: asyncio.Lock,
        waits: Stopwatch,
        background: Background,
        on_loss: Callable[[AenvError], object],
    ) -> None:
        self.place: Place = "running"
        self.wanted: Place = "running"
        self.has_lock = False
        self._record, self._runtime, self._lock = record, runtime, lock
        self._waits, self._background, self._on_loss = waits, background, on_loss
        self._asked = asyncio.Event()
        self._holding: asyncio.Task[None] | None = None
        self._no_swap_until = 0.0

    @property
    def can_swap(self) -> bool:
        return time.monotonic() >= self._no_swap_until

    def ask(self, place: Place) -> None:
        self.wanted = place
        self._asked.set()
        if place != "running" and not self._holding:
            self._holding = self._background.start(self._hold())

    async def adopt_swapped(self) -> None:
        self.place = "swapped"
        self.ask("swapped")
        await asyncio.sleep(0)  # in which it takes the lock

    async def _hold(self) -> None:
        late = NoCapacity(f"it waited {MAX_WAITING_SECONDS} s for its turn at the node's memory")
        async with self._lock:
            self.has_lock = True
            self._waits.set("held", is_on=True)
            give_up_at = time.monotonic() + MAX_WAITING_SECONDS
            try:
                while self._record.info.state == State.RUNNING and not self._is_released():
                    self._asked.clear()
                    if not await self._move():
                        async with time_limit(give_up_at - time.monotonic(), late):
                            await self._asked.wait()
            except Exception as error:  # noqa: BLE001 (or it would stand still for ever)
                cause = as_aenv_error(error)
                is_told = cause.blame == "guest" or cause is late
                self._on_loss(cause if is_told else SandboxFailed(f"it could not run on: {cause}"))
            finally:
                self._waits.set("held", is_on=False)
                self.has_lock, self.wanted, self._holding = False, "running", None

    def _is_released(self) -> bool:
        return self.place == self.wanted == "running"

    async def _move(self) -> bool:
        """One step towards where it is wanted. Returns whether there was one to take."""
        match self.place, self.wanted:
            case "running", _:
                await self._runtime.freeze()
                self.place = "frozen"
            case "frozen", "running":
                await self._runtime.thaw()
                self.place = "running"
            case "frozen", "swapped":
                await self._swap_out()
            case "swapped", "running":
                await self._runtime.swap_in()
                self.place = "running"
            case _:
                self.wanted = self.place
                return False
        return True

    async def _swap_out(self) -> None:
        try:
            await self._runtime.swap_out()
        except (DiskFull, OSError) as error:
            if not self._runtime.machine:
                raise
            log.warning("cannot swap %s out: %s", self._record.info.id, error)
            self._no_swap_until = time.monotonic() + _RETRY_SECONDS
            self.wanted = "frozen" if self.wanted == "swapped" else self.wanted
        else:
            self.place = "swapped"
