"""The gateway's API keys. Redis holds only their hashes."""

import hashlib
import hmac
import secrets
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from aenv_broker.errors import NotFound
from aenv_broker.schema import Model, Request, Text

FIRST_KEY_NAME = "first"
_KEYS = "aenv:keys"


def new_key() -> str:
    return f"e2b_{secrets.token_hex(20)}"  # some releases of the E2B SDKs accept no other form


def key_id(key: str) -> str:
    return f"key-{_digest(key)[:16]}"


def _digest(key: str) -> str:
    """A key is long and random, so a fast hash is enough."""
    return hashlib.sha256(key.encode()).hexdigest()


class KeyInfo(Model):
    format: Literal[1] = 1
    id: str
    name: str
    sha256: str
    created_at: datetime
    revoked: bool = False
    """It stays on record, so that a gateway that still has it as its first cannot add it again."""

    def admits(self, key: str) -> bool:
        return hmac.compare_digest(self.sha256, _digest(key)) and not self.revoked


class _Naming(Request):
    name: Annotated[Text, Field(max_length=128)]


class KeyRecords:
    def __init__(self, redis: Any) -> None:
        self._redis = redis

    async def add(self, key: str, name: str) -> None:
        """One that is on record already stays as it is."""
        name = _Naming.checked(name=name).name
        info = KeyInfo(id=key_id(key), name=name, sha256=_digest(key), created_at=datetime.now(UTC))
        await self._redis.hsetnx(_KEYS, info.id, info.model_dump_json())

    async def find(self, id_: str) -> KeyInfo | None:
        text = await self._redis.hget(_KEYS, id_)
        return KeyInfo.model_validate_json(text) if text else None

    async def all(self) -> list[KeyInfo]:
        """Those that work, oldest first."""
        infos = map(KeyInfo.model_validate_json, await self._redis.hvals(_KEYS))
        return sorted((info for info in infos if not info.revoked), key=lambda i: i.created_at)

    async def revoke(self, id_: str) -> None:
        if not (info := await self.find(id_)):
            raise NotFound("there is no key with that id; `aenv key list` shows them")
        revoked = info.model_copy(update={"revoked": True})
        await self._redis.hset(_KEYS, id_, revoked.model_dump_json())
