"""The Connect RPC protocol, with the JSON codec: the only one that the E2B SDKs use."""

import asyncio
import json
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from functools import partial
from typing import Any, Self, TypeVar

from pydantic import ConfigDict, ValidationError
from starlette.responses import Response
from starlette.types import ASGIApp, Send

from aenv_broker.concurrency import start_task, time_limit
from aenv_broker.errors import AenvError, DeadlineExceeded, InvalidRequest
from aenv_broker.schema import explain, require_shallow
from aenv_gateway.e2b_wire import Json, NullIsAbsent
from aenv_gateway.errors import TooLarge, Unsupported
from aenv_gateway.sandbox_api.call import STALL_SECONDS, Call, Route, streamed
from aenv_gateway.sandbox_api.failures import rpc_failure, status_of

MAX_MESSAGE_BYTES = 16 << 20

_UNARY, _STREAMING = "application/json", "application/connect+json"
_ENVELOPE = struct.Struct(">BI")
_LAST = 2
_KEEPALIVE_SECONDS = 90


class Message(NullIsAbsent):
    """Protobuf's JSON: a name in either spelling, null for the default, unknown keys ignored."""

    model_config = ConfigDict(populate_by_name=True, defer_build=True)

    @classmethod
    def parse(cls, text: bytes) -> Self:
        require_shallow(text)
        try:
            return cls.model_validate_json(text or b"{}")
        except ValidationError as error:
            raise InvalidRequest(explain(error)[:1000]) from None


M = TypeVar("M", bound=Message)


def unary(kind: type[M], answer: Callable[[Call, M], Awaitable[Json]]) -> Route:
    async def serve(call: Call) -> Response:
        try:
            _require_codec(call, _UNARY)
            async with _deadline(call):
                reply = await answer(call, kind.parse(await _whole_body(call)))
        except AenvError as error:
            return Response(encode(rpc_failure(error)), status_of(error), media_type=_UNARY)
        return Response(encode(reply), media_type=_UNARY)

    return serve


def client_stream(
    kind: type[M], answer: Callable[[Call, AsyncIterator[M]], Awaitable[Json]]
) -> Route:
    async def serve(call: Call) -> Response:
        _require_codec(call, _STREAMING)
        try:
            async with _deadline(call):
                messages = (kind.parse(text) async for text in _frames(call.body(None)))
                body = _frame(await answer(call, messages)) + _frame({}, _LAST)
        except AenvError as error:
            body = _frame({"error": rpc_failure(error)}, _LAST)
        return Response(body, media_type=_STREAMING)

    return serve


def server_stream(
    kind: type[M], answer: Callable[[Call, M], AsyncGenerator[Json, None]], keepalive: Json
) -> Route:
    async def serve(call: Call) -> ASGIApp:
        _require_codec(call, _STREAMING)
        texts = _frames(call.body())
        if (text := await anext(texts, None)) is None or await anext(texts, None) is not None:
            raise InvalidRequest("the request must hold one message")
        messages = answer(call, kind.parse(text))
        interval = call.number_in("keepalive-ping-interval") or _KEEPALIVE_SECONDS
        headers = {"content-type": _STREAMING, "x-accel-buffering": "no"}
        return streamed(200, headers, partial(_relay, call, messages, keepalive, interval))

    return serve


def encode(message: Json | list[Json]) -> bytes:
    """Bytes of a file's name that are not text become question marks."""
    return json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


async def _relay(
    call: Call, messages: AsyncGenerator[Json, None], keepalive: Json, interval: int, send: Send
) -> None:
    """It takes a message only once the last is sent, so a slow client holds nothing but itself."""
    sent, begun = asyncio.Event(), False
    ending: Json = {}

    async def ping() -> None:
        await sent.wait()  # the SDKs insist that the first message is the start
        while True:
            sent.clear()
            try:
                async with asyncio.timeout(min(interval, STALL_SECONDS)):
                    await sent.wait()
            except TimeoutError:
                await send(_body(_frame(keepalive)))

    pinging = start_task(ping())
    try:
        async with _deadline(call), aclosing(messages):
            async for message in messages:
                await send(_body(_frame(message)))
                begun = True
                sent.set()
    except AenvError as error:
        ending = {"error": rpc_failure(error, mid_stream=begun)}
    finally:
        pinging.cancel()
    with suppress(TimeoutError):
        async with asyncio.timeout(STALL_SECONDS):
            await send(_body(_frame(ending, _LAST), more=False))


def _deadline(call: Call) -> AbstractAsyncContextManager[object]:
    late = DeadlineExceeded(f"the call did not end within {call.timeout} s")
    return time_limit(call.timeout, late)


def _require_codec(call: Call, media_type: str) -> None:
    headers = call.request.headers
    if headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
        raise Unsupported(f"this method takes only {media_type}")
    if headers.get("content-encoding", "identity") != "identity":
        raise Unsupported("a request must not be compressed")


async def _whole_body(call: Call) -> bytes:
    body = bytearray()
    async for piece in call.body():
        body += piece
        _require_fit(len(body))
    return bytes(body)


async def _frames(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    unread = bytearray()
    async for piece in pieces:
        unread += piece
        while len(unread) >= _ENVELOPE.size:
            flags, size = _ENVELOPE.unpack_from(unread)
            if flags:
                raise Unsupported("a message must not be compressed")
            _require_fit(size)
            if len(unread) < (end := _ENVELOPE.size + size):
                break
            yield bytes(unread[_ENVELOPE.size : end])
            del unread[:end]
    if unread:
        raise InvalidRequest("the request ends within a message")


def _require_fit(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise TooLarge(f"a message may have {MAX_MESSAGE_BYTES} bytes")


def _frame(message: Json, flags: int = 0) -> bytes:
    text = encode(message)
    return _ENVELOPE.pack(flags, len(text)) + text


def _body(data: bytes, *, more: bool = True) -> dict[str, Any]:
    return {"type": "http.response.body", "body": data, "more_body": more}
