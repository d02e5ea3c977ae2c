"""What opens this gateway: API keys, sandboxes' tokens and URLs' signatures.

Any gateway of a fleet can check them.
"""

import base64
import hashlib
import hmac
import time
from contextlib import suppress
from typing import Any, Self

from starlette.datastructures import Headers

from aenv_broker.home import Home
from aenv_broker.keys import FIRST_KEY_NAME, KeyRecords, key_id
from aenv_broker.redis_address import RedisAddress

SIGNED_PREFIX = "/signed/"
"""A route under it takes a signature in place of a key, and limits its own body."""
_SECRET = "aenv:token-secret:1"


class Keys:
    """The API keys: those on record in Redis, and the one that is configured."""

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
        if self._configured and same_secret(self._configured, key):
            return True
        if info := await self._records.find(key_id(key)):
            return info.admits(key)
        first = None if self._configured else self._home.first_key()
        if first and same_secret(first, key):  # Redis has lost its data
            await self.enrol_first()
            return True
        return False


class Tokens:
    """Sandboxes' tokens and URLs' signatures, all made from the fleet's one secret."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    @classmethod
    async def of_fleet(cls, redis: Any, redis_url: str) -> Self:
        """The secret outlives a new Redis password by being stored, and a loss of Redis's data by
        coming from that password, whose holder controls every sandbox anyway."""
        password = RedisAddress.parse(redis_url).password.encode()
        derived = hashlib.pbkdf2_hmac("sha256", password, _SECRET.encode(), 200_000).hex()
        await redis.set(_SECRET, derived, nx=True)
        return cls(bytes.fromhex(await redis.get(_SECRET) or derived))

    def access(self, sandbox: str) -> str:
        """Opens its commands and files."""
        return self._sign("access", sandbox)

    def traffic(self, sandbox: str) -> str:
        """Opens its ports, if they are private."""
        return self._sign("traffic", sandbox)

    def signed(self, path: str, seconds: float) -> str:
        """A percent-encoded path under `SIGNED_PREFIX`, with a query that opens it for so long."""
        expires = str(int(time.time() + seconds))
        return f"{path}?expires={expires}&signature={self._sign('url', f'{expires} {path}')}"

    def is_signed(self, path: str, expires: str, signature: str) -> bool:
        genuine = same_secret(self._sign("url", f"{expires} {path}"), signature)
        return genuine and expires.isdecimal() and int(expires) >= time.time()

    def _sign(self, purpose: str, subject: str) -> str:
        message = f"{purpose} {subject}".encode(errors="replace")
        return hmac.new(self._secret, message, "sha256").hexdigest()


def key_in(headers: Headers, *, or_password: bool) -> str | None:
    if key := headers.get("x-api-key"):
        return key
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if or_password and scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).decode().partition(":")[2]
    return credentials.strip() if scheme.lower() == "bearer" else None


def same_secret(expected: str, given: str | None) -> bool:
    """In constant time."""
    return hmac.compare_digest(expected.encode(), (given or "").encode(errors="replace"))
