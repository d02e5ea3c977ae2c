"""Something that a sandbox will do by itself: expire, or be released."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from aenv_workers.background import Background

_RETRY_SECONDS = 10

Action = Callable[[], Coroutine[Any, Any, None]]


class Alarm:
    def __init__(self, background: Background) -> None:
        self._background = background
        self._waiting: asyncio.Task[None] | None = None

    def set(self, seconds: float, action: Action) -> None:
        """Replaces the previous alarm. An action that fails is tried again until then."""
        self.clear()
        self._waiting = self._background.start(self._ring(seconds, action))

    def clear(self) -> None:
        """An action that has begun still runs to its end."""
        if self._waiting:
            self._waiting.cancel()

    async def _ring(self, seconds: float, action: Action) -> None:
        await asyncio.sleep(seconds)
        while True:
            try:
                return await self._background.finish(action())
            except Exception:  # noqa: BLE001 (the background has logged it)
                await asyncio.sleep(_RETRY_SECONDS)
