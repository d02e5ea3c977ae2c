"""The fleet's clock, which stands still while Redis is down or no node reaches it.

Silence is measured on it, so an outage is never held against a job or a node that lives.
"""

ENDED_SECONDS = 24 * 3600
"""How long Redis remembers what has ended."""
BRIEF_SECONDS = 300
"""How long it remembers what ends too often for that: a job's sandboxes, and an episode's calls."""
TICK_SECONDS = 1
"""How often each node winds the clock."""
_LONGEST_STEP = 1.5 * TICK_SECONDS

LUA_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6"
"""Redis's own time, which does not stand still."""
LUA_CLOCK = "local clock = tonumber(redis.call('HGET', 'aenv:clock', 'seconds') or 0)"

LUA_WIND_CLOCK = f"""
{LUA_CLOCK}
local since = now - (redis.call('HGET', 'aenv:clock', 'wound_at') or now)
clock = clock + math.max(0, math.min(since, {_LONGEST_STEP}))
redis.call('HSET', 'aenv:clock', 'seconds', clock, 'wound_at', now)
"""
