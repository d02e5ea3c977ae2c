"""A token bucket whose callers wait their turn, in the order that they came."""

import asyncio


class Pace:
    def __init__(self, per_second: int, burst: int) -> None:
        self._interval = 1 / per_second
        self._credit = burst / per_second
        self._next_turn = float("-inf")

    async def take_turn(self) -> None:
        now = asyncio.get_running_loop().time()
        self._next_turn = max(self._next_turn, now - self._credit) + self._interval
        await asyncio.sleep(self._next_turn - now)
