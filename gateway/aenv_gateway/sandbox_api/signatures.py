"""File URLs that an E2B SDK has signed with a sandbox's access token."""

import asyncio
import base64
import hashlib
import time
from collections.abc import Iterable

from starlette.requests import Request

from aenv_broker.records import SandboxRecords
from aenv_gateway.auth import same_secret
from aenv_gateway.context import Gateway
from aenv_gateway.errors import Unauthorized


class Signatures:
    def __init__(self, gateway: Gateway) -> None:
        self._tokens = gateway.tokens
        self._records = SandboxRecords(gateway.redis)
        self._searching = asyncio.Lock()  # anyone can ask for a search, so only one runs at a time

    async def signer_of(self, request: Request, sandbox: str) -> str:
        """Unless its host names a sandbox, a URL does not, and each one's token has to be tried."""
        expires = request.query_params.get("signature_expiration")
        if expires is not None and _expiry(expires) < time.time():
            raise Unauthorized("signature is already expired")
        if sandbox:
            return self._find(request, [sandbox])
        async with self._searching:
            return await asyncio.to_thread(self._find, request, await self._records.ids())

    def _find(self, request: Request, sandboxes: Iterable[str]) -> str:
        query, operation = request.query_params, "read" if request.method == "GET" else "write"
        start = f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"
        end = f":{query['signature_expiration']}" if "signature_expiration" in query else ""
        given = query["signature"].replace(" ", "+")  # a URL that was decoded once too often
        for sandbox in sandboxes:
            digest = hashlib.sha256((start + self._tokens.access(sandbox) + end).encode()).digest()
            if same_secret(f"v1_{base64.b64encode(digest).decode().rstrip('=')}", given):
                return sandbox
        raise Unauthorized("invalid signature")


def _expiry(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise Unauthorized("invalid signature: its expiration is not a number") from None
