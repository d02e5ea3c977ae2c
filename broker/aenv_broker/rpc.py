"""Typed calls over a stream socket, one at a time on each connection.

A node's data port and its own processes speak it. A frame is three little-endian lengths, then a
name, a JSON message and raw data. A reply's name is `ok` or `error`.
"""

import asyncio
import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import Field, ValidationError

from aenv_broker.errors import InvalidRequest, as_aenv_error
from aenv_broker.models import Fault
from aenv_broker.schema import Model, Request

MAX_JSON_BYTES = 2 << 20
MAX_DATA_BYTES = 1 << 20
_MAX_FRAME_BYTES = MAX_JSON_BYTES + MAX_DATA_BYTES
_GREETING_BYTES = 1024
_GREETING_SECONDS = 10
_HEADER = struct.Struct("<BII")

Q = TypeVar("Q", bound=Request)
R = TypeVar("R", bound=Model)
M = TypeVar("M", bound=Model)
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Done(Model):
    """The reply of a call that has nothing to say."""


class NoArguments(Request):
    pass


class WithData(Model):
    """A message whose `data` travels raw, beside the JSON."""

    data: bytes = Field(default=b"", exclude=True, repr=False)


@dataclass(frozen=True)
class Method(Generic[Q, R]):
    name: str
    request: type[Q]
    reply: type[R]


async def call(streams: Streams, method: Method[Q, R], request: Q) -> R:
    """The caller sets the deadline, and closes the connection if this is cut short."""
    reader, writer = streams
    await _send(writer, method.name, request)
    outcome, text, data = await _receive(reader, _MAX_FRAME_BYTES)
    try:
        if outcome == "ok":
            return _with_data(method.reply.model_validate_json(text), data)
        fault = Fault.model_validate_json(text)
    except ValidationError:
        raise ConnectionError(f"the reply to {method.name} is malformed") from None
    raise fault.as_error()


async def call_or_close(streams: Streams, method: Method[Q, R], request: Q) -> R:
    """For a connection that is used again only after a success."""
    try:
        return await call(streams, method, request)
    except BaseException:
        streams[1].close()
        raise


class Service:
    """Answers calls. With a `greeting`, that call must come first, and must succeed."""

    def __init__(self, greeting: Method[Any, Any] | None = None) -> None:
        self._greeting = greeting
        self._handlers: dict[str, tuple[type[Request], Callable[[Any], Awaitable[Any]]]] = {}

    def on(self, method: Method[Q, R], handler: Callable[[Q], Awaitable[R | None]]) -> None:
        assert method.name not in self._handlers, f"two calls are named {method.name}"
        self._handlers[method.name] = (method.request, handler)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if self._greeting:
                async with asyncio.timeout(_GREETING_SECONDS):
                    name, text, data = await _receive(reader, _GREETING_BYTES)
                if name != self._greeting.name or not await self._answer(writer, name, text, data):
                    return
            while True:
                await self._answer(writer, *await _receive(reader, _MAX_FRAME_BYTES))
        except OSError:
            pass  # the caller has left, or is not one of ours
        except asyncio.CancelledError:
            pass  # we are stopping; asyncio's stream server would log it as a fault
        finally:
            writer.close()

    async def _answer(
        self, writer: asyncio.StreamWriter, name: str, text: bytes, data: bytes
    ) -> bool:
        try:
            if name not in self._handlers:
                raise InvalidRequest(f"there is no call named {name!r}")
            request_type, handler = self._handlers[name]
            reply = await handler(_with_data(request_type.from_json(text), data))
        except Exception as error:  # noqa: BLE001
            await _send(writer, "error", Fault.of(as_aenv_error(error)))
            return False
        await _send(writer, "ok", reply or Done())
        return True


def _with_data(message: M, data: bytes) -> M:
    return message.model_copy(update={"data": data}) if isinstance(message, WithData) else message


async def _send(writer: asyncio.StreamWriter, name: str, message: Model) -> None:
    text = message.model_dump_json().encode()
    data = message.data if isinstance(message, WithData) else b""
    writer.write(
        b"".join((_HEADER.pack(len(name), len(text), len(data)), name.encode(), text, data))
    )
    await writer.drain()


async def _receive(reader: asyncio.StreamReader, limit: int) -> tuple[str, bytes, bytes]:
    try:
        sizes = _HEADER.unpack(await reader.readexactly(_HEADER.size))
        if sum(sizes) > limit:
            raise ConnectionError(f"a frame of {sum(sizes)} bytes is over the limit of {limit}")
        frame = await reader.readexactly(sum(sizes))
    except asyncio.IncompleteReadError:
        raise ConnectionError("the connection was closed") from None
    name_end, text_end = sizes[0], sizes[0] + sizes[1]
    return frame[:name_end].decode(errors="replace"), frame[name_end:text_end], frame[text_end:]
