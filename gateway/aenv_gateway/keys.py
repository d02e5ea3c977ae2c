"""Which API keys open this gateway."""

from typing import Any

from starlette.datastructures import Headers

from aenv_broker.home import Home
from aenv_broker.keys import FIRST_KEY_NAME, KeyRecords, key_id
from aenv_gateway.tokens import same


def key_in(headers: Headers) -> str | None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    return headers.get("x-api-key") or (bearer.strip() if scheme.lower() == "bearer" else None)


class Keys:
    def __init__(self, redis: Any, home: Home, configured: str | None) -> None:
        self._records = KeyRecords(redis)
        self._home = home
        self._configured = configured

    async def enrol_first(self) -> None:
        """Unless one is configured, make this home's key, and let every gateway accept it."""
        if not self._configured:
            await self._records.add(self._home.ensure_first_key(), FIRST_KEY_NAME)

    async def admit(self, key: str | None) -> bool:
        if not key:
            return False
        if self._configured and same(self._configured, key):
            return True
        if info := await self._records.find(key_id(key)):
            return info.admits(key)
        first = None if self._configured else self._home.first_key()
        if first and same(first, key):  # Redis has lost its data
            await self.enrol_first()
            return True
        return False
