"""Which repository is this fleet's, and what its nodes last wrote there."""

from collections.abc import Collection
from typing import Any, Literal

from aenv_broker.schema import Model

_CLAIM, _PRESENCES = "aenv:fleet", "aenv:presences"

# Two copies of one repository have one identity, and the later term stands. Of two repositories
# the first stands, even if the second got in while Redis was empty.
_BIND = f"""
local text, is_member, replaced = unpack(ARGV)
local held_text = redis.call('GET', '{_CLAIM}')
if held_text then
  local held, claim = cjson.decode(held_text), cjson.decode(text)
  if held.term == claim.term then return end
  if held.repository == claim.repository then
    if held.number >= claim.number then return held_text end
  elseif held.repository ~= replaced and not (is_member == '1' and claim.since < held.since) then
    return held_text
  end
end
redis.call('SET', '{_CLAIM}', text)
"""


class Whereabouts(Model):
    """Of a node, for messages."""

    node: str
    host: str
    redis: str
    repository: str

    def __str__(self) -> str:
        return f"node {self.node} on {self.host}, with Redis at {self.redis}"


class Claim(Model):
    """A fleet's hold on a repository. It is kept in both, and the two must agree."""

    format: Literal[1] = 1
    repository: str
    """Its identity."""
    term: str
    """Random. A node begins a new one whenever it finds no live node to join."""
    number: int
    """Of the term."""
    since: float
    """When this Redis was first given a repository, on its own clock."""
    by: Whereabouts


class Presence(Model):
    """A node's sign of life, which it writes to Redis and then to the repository at each beat."""

    format: Literal[1] = 1
    where: Whereabouts
    run: str
    """Random, for each worker."""
    term: str | None
    joined: bool
    """Until then it is a candidate, and `term` is the one that its Redis remembers."""
    beat: int
    told: int
    """The last beat that Redis accepted."""
    stored: int
    """The last beat that the repository accepted."""
    dead_after_seconds: float


class FleetRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._bind = redis.register_script(_BIND)

    async def claim(self) -> Claim | None:
        text = await self._redis.get(_CLAIM)
        return Claim.model_validate_json(text) if text else None

    async def bind(
        self, claim: Claim, *, is_member: bool, replaced: str | None = None
    ) -> Claim | None:
        """Make it the fleet's, or return the one that stands in its way.

        `replaced` is the identity of a repository that it may take the place of.
        """
        held = await self._bind(args=(claim.model_dump_json(), int(is_member), replaced or ""))
        return Claim.model_validate_json(held) if held else None

    async def now(self) -> float:
        seconds, microseconds = await self._redis.time()
        return float(seconds + microseconds / 1e6)

    async def presences(self) -> dict[str, Presence]:
        texts = await self._redis.hgetall(_PRESENCES)
        return {seat: Presence.model_validate_json(text) for seat, text in texts.items()}

    async def tell(self, seat: str, presence: Presence) -> None:
        await self._redis.hset(_PRESENCES, seat, presence.model_dump_json())

    async def forget(self, seats: Collection[str]) -> None:
        if seats:
            await self._redis.hdel(_PRESENCES, *seats)
