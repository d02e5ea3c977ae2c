"""A limit on how much of the host's time a guest can waste with bytes that answer nothing."""

import asyncio
import time

from aenv_workers.guest.protocol import FRAME_END, Reply

BURST_BYTES = 4 << 20  # more than the longest reply, which counts as junk until it is whole
BYTES_PER_SECOND = 256 << 10

_DELIMITER_BYTES = 16  # a frame costs more to look at than its length says
_FRAMING_BYTES = 128  # at least the header and both delimiters


class JunkAllowance:
    """A token bucket. All that arrives is charged, and what proves to be an answer is refunded."""

    def __init__(self) -> None:
        self._balance: float = BURST_BYTES
        self._refilled_at = time.monotonic()

    def charge(self, received: bytes) -> None:
        now = time.monotonic()
        earned, self._refilled_at = (now - self._refilled_at) * BYTES_PER_SECOND, now
        cost = len(received) + _DELIMITER_BYTES * received.count(FRAME_END)
        self._balance = min(self._balance + earned, BURST_BYTES) - cost

    def refund(self, answer: Reply) -> None:
        self._balance += 2 * answer.remaining + _FRAMING_BYTES  # every byte may have been escaped

    async def wait(self) -> None:
        """Until more may be read. It always lets the other guests have a turn."""
        repaid_at = self._refilled_at - self._balance / BYTES_PER_SECOND
        await asyncio.sleep(repaid_at - time.monotonic())
