"""Requests that make something must not make it twice, although the SDKs repeat them."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from aenv_broker.concurrency import start_task
from aenv_broker.errors import BrokerUnavailable, DeadlineExceeded, NodeUnavailable
from aenv_broker.schema import Model
from aenv_gateway.context import Gateway
from aenv_gateway.errors import KeyReused, StillWorking, e2b_response

_KEPT_SECONDS = 24 * 3600
_LEASE_SECONDS = 15
_WAIT_SECONDS = 50  # less than an SDK waits for an answer
_POLL_SECONDS = 0.1

Make = Callable[[], Awaitable[Any]]


class _Attempt(Model):
    format: Literal[1] = 1
    request: str
    """The hash of its body."""
    reply: Any = None
    """None while it is under way."""


async def once(gateway: Gateway, request: Request, make: Make) -> Response:
    """Answer 201 with what `make` returns, or what it returned for the same Idempotency-Key."""
    try:
        if key := request.headers.get("idempotency-key"):
            name = "aenv:attempt:" + _hash(f"{request.scope['path']} {key}".encode())
            reply = await _recall_or_make(gateway.redis, name, _hash(await request.body()), make)
        else:
            reply = await make()
    except (BrokerUnavailable, DeadlineExceeded, NodeUnavailable) as error:
        response = e2b_response(error)
        response.headers["Should-Retry"] = "false"  # it may have been made all the same
        return response
    return JSONResponse(reply, 201)


async def _recall_or_make(redis: Any, name: str, request: str, make: Make) -> Any:
    claim = _Attempt(request=request).model_dump_json()
    for _ in range(int(_WAIT_SECONDS / _POLL_SECONDS)):
        if await redis.set(name, claim, nx=True, ex=_LEASE_SECONDS):
            async with _leased(redis, name):
                done = _Attempt(request=request, reply=await make())
            with suppress(BrokerUnavailable):  # the caller must still hear of it
                await redis.set(name, done.model_dump_json(), ex=_KEPT_SECONDS)
            return done.reply
        if stored := await redis.get(name):
            earlier = _Attempt.model_validate_json(stored)
            if earlier.request != request:
                raise KeyReused("this Idempotency-Key was used for a different request")
            if earlier.reply is not None:
                return earlier.reply
        await asyncio.sleep(_POLL_SECONDS)
    raise StillWorking("a request with this Idempotency-Key is still under way")


@asynccontextmanager
async def _leased(redis: Any, name: str) -> AsyncIterator[None]:
    """A failure frees the key at once, and this gateway's death a little later."""

    async def renew() -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 3)
            with suppress(BrokerUnavailable):
                await redis.expire(name, _LEASE_SECONDS)

    renewing = start_task(renew())
    try:
        yield
    except Exception:
        with suppress(BrokerUnavailable):
            await redis.delete(name)
        raise
    finally:
        renewing.cancel()
        await asyncio.wait([renewing])


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
