"""The fleet's schedule of garbage collections."""

from typing import Any

from aenv_broker.records.clock import LUA_NOW

_KEY = "aenv:collections"

_TAKE_TURN = f"""
{LUA_NOW}
for _, field in ipairs({{'began', 'succeeded'}}) do redis.call('HSETNX', '{_KEY}', field, now) end
local began, rest = unpack(redis.call('HMGET', '{_KEY}', 'began', 'rest'))
if now - began < math.max(ARGV[1], rest or 0) then return 0 end
redis.call('HSET', '{_KEY}', 'began', now)
return 1
"""


class CollectionRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._take_turn = redis.register_script(_TAKE_TURN)

    async def take_turn(self, interval: float) -> bool:
        """Of all who ask once one is due, only the first is told so."""
        return bool(await self._take_turn(args=(interval,)))

    async def rest(self, seconds: float) -> None:
        """The next begins no sooner than that after the last began, whatever the interval."""
        await self._redis.hset(_KEY, "rest", seconds)

    async def note_success(self) -> None:
        await self._redis.hset(_KEY, "succeeded", (await self._redis.time())[0])

    async def seconds_since_success(self) -> float:
        """Or since the fleet began."""
        (now, _), then = await self._redis.pipeline().time().hget(_KEY, "succeeded").execute()
        return max(0, float(now) - float(then or now))
