"""Builds' records and logs. They last a day; the templates themselves are in the repository."""

from collections.abc import Sequence
from typing import Any

from aenv_broker.errors import IllegalState, NodeUnavailable, NotFound
from aenv_broker.models import BuildInfo, BuildLine, Fault, Upload

LEASE_SECONDS = 60
"""A build has failed if its node says nothing for this long."""
UPLOAD_SECONDS = 3600
"""For which a node keeps what was uploaded to it."""

_KEEP_SECONDS = 24 * 3600
_INDEX = "aenv:builds"
_LAPSED = Fault.of(NodeUnavailable(f"the build's node has not reported for {LEASE_SECONDS} s"))

# KEYS are a build's record, lease and log.
_START = """
local record = redis.call('GET', KEYS[1])
if not record or cjson.decode(record).state ~= 'waiting' then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'KEEPTTL')
redis.call('SET', KEYS[2], '', 'EX', ARGV[2])
return 1
"""

_REPORT = """
if redis.call('EXISTS', KEYS[1], KEYS[2]) < 2 then return 0 end
if cjson.decode(redis.call('GET', KEYS[1])).state ~= 'building' then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'KEEPTTL')
redis.call('EXPIRE', KEYS[2], ARGV[2])
local repeated = math.max(0, redis.call('LLEN', KEYS[3]) - ARGV[3])
for i = 4 + repeated, #ARGV do redis.call('RPUSH', KEYS[3], ARGV[i]) end
redis.call('EXPIRE', KEYS[3], redis.call('TTL', KEYS[1]))
return 1
"""


class BuildRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._start = redis.register_script(_START)
        self._report = redis.register_script(_REPORT)

    async def add(self, info: BuildInfo) -> None:
        created = info.created_at.timestamp()
        transaction = self._redis.pipeline()
        transaction.set(_keys(info.id)[0], info.model_dump_json(), ex=_KEEP_SECONDS)
        transaction.zadd(_INDEX, {info.id: created})
        transaction.zremrangebyscore(_INDEX, "-inf", created - _KEEP_SECONDS)
        await transaction.expire(_INDEX, _KEEP_SECONDS).execute()

    async def start(self, info: BuildInfo) -> BuildInfo:
        """It succeeds once. From then on the build lives only as long as it is reported on."""
        started = info.model_copy(update={"state": "building"})
        if not await self._start(_keys(info.id), (started.model_dump_json(), LEASE_SECONDS)):
            raise IllegalState(f"the build {info.id} has already been started")
        return started

    async def report(self, info: BuildInfo, offset: int, lines: Sequence[BuildLine]) -> bool:
        """Returns whether the build is still wanted. Lines that the log has are passed over."""
        texts = (line.model_dump_json() for line in lines)
        arguments = (info.model_dump_json(), LEASE_SECONDS, offset, *texts)
        return bool(await self._report(_keys(info.id), arguments))

    async def get(self, build: str) -> BuildInfo:
        if found := await self._read([build]):
            return found[0]
        raise NotFound(f"there is no build {build!r} from the last day")

    async def all(self) -> list[BuildInfo]:
        """Oldest first."""
        builds = await self._redis.zrange(_INDEX, 0, -1)
        return await self._read(builds) if builds else []

    async def log(self, build: str, offset: int, limit: int) -> list[BuildLine]:
        texts = await self._redis.lrange(_keys(build)[2], offset, offset + limit - 1)
        return list(map(BuildLine.model_validate_json, texts))

    async def drop(self, build: str) -> None:
        await self._redis.pipeline().unlink(*_keys(build)).zrem(_INDEX, build).execute()

    async def builder(self, template: str, otherwise: str, *, replace: bool = False) -> str:
        """The node that takes a template's uploads, so that a build finds them in one place."""
        key = f"aenv:builder:{template}"
        transaction = self._redis.pipeline().set(key, otherwise, nx=not replace)
        *_, node = await transaction.expire(key, UPLOAD_SECONDS).get(key).execute()
        return str(node)

    async def add_upload(self, template: str, key: str, upload: Upload) -> None:
        text = upload.model_dump_json()
        await self._redis.set(_upload_key(template, key), text, ex=UPLOAD_SECONDS)

    async def upload(self, template: str, key: str, lasting: float = 0) -> Upload | None:
        """If its node will keep it for at least that many more seconds."""
        name = _upload_key(template, key)
        text, seconds = await self._redis.pipeline().get(name).ttl(name).execute()
        return Upload.model_validate_json(text) if text and seconds >= lasting else None

    async def _read(self, builds: list[str]) -> list[BuildInfo]:
        values = await self._redis.mget(key for build in builds for key in _keys(build)[:2])
        found = []
        for text, lease in zip(values[::2], values[1::2], strict=True):
            if text:
                info = BuildInfo.model_validate_json(text)
                if info.state == "building" and lease is None:
                    info = info.model_copy(update={"state": "failed", "cause": _LAPSED})
                found.append(info)
        return found


def _keys(build: str) -> tuple[str, str, str]:
    return f"aenv:build:{build}", f"aenv:build-lease:{build}", f"aenv:build-log:{build}"


def _upload_key(template: str, key: str) -> str:
    return f"aenv:upload:{template}:{key}"
