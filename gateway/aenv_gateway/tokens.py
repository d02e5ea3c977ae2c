"""Tokens for sandboxes, and signatures for URLs. Any gateway of a fleet can check them."""

import hashlib
import hmac
import time
from typing import Any, Self

from aenv_broker.connection import reaching_redis
from aenv_broker.redis_address import RedisAddress

SIGNED_PREFIX = "/signed/"
"""A route under it takes a signature in place of a key, and limits its own body."""
_SECRET = "aenv:token-secret:1"


def same(expected: str, given: str | None) -> bool:
    """In constant time."""
    return hmac.compare_digest(expected.encode(), (given or "").encode(errors="replace"))


class Tokens:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    @classmethod
    async def of_fleet(cls, redis: Any, redis_url: str) -> Self:
        """The secret outlives a new Redis password by being stored, and a loss of Redis's data by
        coming from that password, whose holder controls every sandbox anyway."""
        password = RedisAddress.parse(redis_url).password.encode()
        derived = hashlib.pbkdf2_hmac("sha256", password, _SECRET.encode(), 200_000).hex()
        with reaching_redis():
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
        genuine = same(self._sign("url", f"{expires} {path}"), signature)
        return genuine and expires.isdecimal() and int(expires) >= time.time()

    def _sign(self, purpose: str, subject: str) -> str:
        message = f"{purpose} {subject}".encode(errors="replace")
        return hmac.new(self._secret, message, "sha256").hexdigest()
