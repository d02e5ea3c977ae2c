"""Whether this node can be sure that its sandboxes are still its own."""

import asyncio
import time

from aenv_broker.errors import NodeUnavailable

_PATIENCE_SECONDS = 10


def uptime() -> float:
    """Unlike the event loop's clock, it counts the time for which the host was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    """It is read from the clock at each use: a timer would fire too late in a thawed process."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._end = 0.0
        self._extended = asyncio.Event()

    def extend(self, end: float) -> None:
        self._end = end
        self._extended.set()
        self._extended.clear()

    def surrender(self) -> None:
        self._end = 0

    async def require(self) -> None:
        """It stands on return. A lapsed one is given some time to be renewed."""
        deadline = asyncio.get_running_loop().time() + _PATIENCE_SECONDS
        try:
            while uptime() >= self._end:
                async with asyncio.timeout_at(deadline):
                    await self._extended.wait()
        except TimeoutError:
            raise NodeUnavailable(
                f"node {self._node} has lost its lease, and takes no commands until Redis answers"
            ) from None
