"""What commands and connections share: bytes kept in the guest, and polled for by offset."""

import asyncio
import time

from aenv_broker.errors import GuestError
from aenv_tasks.data_port import Span
from aenv_workers.guest.protocol import Reply

WAIT_MS = 10_000
"""How long envd may hold a request back while there is nothing to tell."""

_FRUITLESS_SECONDS = 0.25


class Poll:
    """Callers ask again at once, so a guest that answers "nothing yet" early must be slowed."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    async def pace(self, *, fruitful: bool) -> None:
        if not fruitful:
            await asyncio.sleep(self._began + _FRUITLESS_SECONDS - time.monotonic())


def take_span(reply: Reply) -> tuple[Span, bytes]:
    start, end, total, complete = (reply.number() for _ in range(4))
    data = reply.data()
    if not start + len(data) <= end <= total < 1 << 63:
        raise GuestError("the guest's account of its output does not add up")
    exhausted = start + len(data) == end
    span = Span(
        start=start, size=len(data), exhausted=exhausted, complete=bool(complete), total=total
    )
    return span, data
