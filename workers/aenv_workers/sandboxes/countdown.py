"""Counting down to a sandbox's timeout as it runs, and to the end of its retention as it is paused.

The time for which the node keeps a running sandbox waiting does not count.
"""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from aenv_broker.concurrency import Stopwatch
from aenv_broker.lifecycle import State
from aenv_workers.sandboxes.records import Record
from aenv_workers.system.background import Alarm, Background

_LEAST_SECONDS = 1  # by which the end is put off


class Countdown:
    def __init__(
        self,
        record: Record,
        waits: Stopwatch,
        lock: asyncio.Lock,
        background: Background,
        expire: Callable[[], Awaitable[None]],
    ) -> None:
        """`expire` is called under the `lock`."""
        self._record, self._waits, self._lock, self._expire = record, waits, lock, expire
        self._alarm = Alarm(background)
        self._credited = 0.0

    @property
    def waited_seconds(self) -> float:
        return self._record.info.waited_seconds + self._waits.seconds() - self._credited

    def restart(self) -> None:
        self.credit_waits()
        info = self._record.info
        seconds = info.paused_retention if info.state == State.PAUSED else info.timeout
        end = None if seconds is None else datetime.now(UTC) + timedelta(seconds=seconds)
        if info.move:
            end = None if info.state == State.PAUSED else info.move.expires_at
        self._record.change(expires_at=end)
        self.carry_on()

    def credit_waits(self) -> bool:
        """To its record, in which they outlast this worker. Returns whether there were any."""
        info, total = self._record.info, self._waits.seconds()
        waited, self._credited = total - self._credited, total
        if waited > 0:
            self._record.change(waited_seconds=info.waited_seconds + waited)
            if info.expires_at and info.state != State.PAUSED:
                delay = timedelta(seconds=max(waited, _LEAST_SECONDS))
                self._record.change(expires_at=info.expires_at + delay)
                self.carry_on()
        return waited > 0

    def carry_on(self) -> None:
        """To the end that its record names."""

        async def ring() -> None:
            async with self._lock:
                if self._record.info.expires_at != end:  # by now, after the wait for the lock
                    return
                if self._record.info.state != State.PAUSED and self.credit_waits():
                    await self._record.publish()
                else:
                    await self._expire()

        self._alarm.clear()
        if end := self._record.info.expires_at:
            self._alarm.set((end - datetime.now(UTC)).total_seconds(), ring)

    def stop(self) -> None:
        self._alarm.clear()
