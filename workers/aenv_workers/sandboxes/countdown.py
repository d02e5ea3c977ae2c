"""When a sandbox's time runs out: its timeout while it runs, its retention while it is paused."""

import asyncio
from datetime import UTC, datetime, timedelta

from aenv_broker.lifecycle import State
from aenv_workers.background import Background
from aenv_workers.sandboxes.alarm import Action, Alarm
from aenv_workers.sandboxes.record import Record


class Countdown:
    def __init__(
        self, record: Record, background: Background, lock: asyncio.Lock, expire: Action
    ) -> None:
        """`expire` is called with the sandbox's `lock` held."""
        self._record = record
        self._alarm = Alarm(background)
        self._lock = lock
        self._expire = expire

    def restart(self) -> None:
        info = self._record.info
        seconds = info.paused_retention if info.state == State.PAUSED else info.timeout
        end = None if seconds is None else datetime.now(UTC) + timedelta(seconds=seconds)
        if info.move:
            end = None if info.state == State.PAUSED else info.move.expires_at
        self._record.change(expires_at=end)
        self.carry_on()

    def carry_on(self) -> None:
        async def ring() -> None:
            async with self._lock:
                if self._record.info.expires_at == end:  # still, after the wait for the lock
                    await self._expire()

        self.stop()
        if end := self._record.info.expires_at:
            self._alarm.set((end - datetime.now(UTC)).total_seconds(), ring)

    def stop(self) -> None:
        self._alarm.clear()
