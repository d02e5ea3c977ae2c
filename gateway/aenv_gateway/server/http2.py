"""HTTP/2 for uvicorn. The `h2` library speaks the protocol, and this joins it to ASGI.

uvicorn's own HTTP/2 is experimental, and has no back-pressure for a single stream: it buffers all
that a slow reader has not taken, and one stalled upload stops the whole connection. Here a stream
holds at most one window of its request and one message of its response, and holds up no other.

WebSockets over HTTP/2 are not offered, so clients open an HTTP/1.1 connection for each.
"""

import asyncio
import logging
import re
import struct
from contextlib import suppress
from typing import Any, cast
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError, StreamClosedError
from h2.settings import SettingCodes, Settings
from hpack import Encoder
from starlette.types import ASGIApp, Message, Scope
from uvicorn.protocols.utils import get_local_addr, get_remote_addr
from uvicorn.server import ServerState

from aenv_broker.concurrency import start_task
from aenv_gateway.server import limits

log = logging.getLogger(__name__)

MAX_STREAMS = 1024
STREAM_WINDOW = 1 << 20

_CONNECTION_WINDOW = MAX_STREAMS * STREAM_WINDOW
_WRITE_BYTES = 256 << 10
_MAX_UNREAD_BYTES = 8 << 20
"""Responses wait long before this, so only a client that pings and never reads gets here."""
_METHOD = re.compile(rb"[A-Z-]{1,32}")
_TARGET = re.compile(rb"(/[!->@-~]*|\*)(?:\?([!-~\x80-\xff]*))?")

_Fields = list[tuple[bytes, bytes]]


class Http2(asyncio.Protocol):
    """One connection."""

    def __init__(self, app: ASGIApp, server: ServerState) -> None:
        self.server = server
        self.h2 = _new_connection()
        self.is_writable = True
        self.waiting: dict[_Stream, None] = {}
        """Those with something unsent, in the order of their turns."""
        self._app = app
        self._streams: dict[int, _Stream] = {}
        """Each until the app is done with it, even if the client has reset it."""
        self._heads = _HeadMeter()
        self._head_alarm: asyncio.TimerHandle | None = None
        self._idle_alarm: asyncio.TimerHandle | None = None
        self._is_stopping = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._addresses = {
            "server": get_local_addr(self._transport),
            "client": get_remote_addr(self._transport),
        }
        self.server.connections.add(cast(Any, self))
        self._idle_alarm = self._close_after(limits.HEAD_SECONDS)
        self.h2.initiate_connection()
        self._open_window()
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(cast(Any, self))
        self._abandon()

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        self._take_turns()

    def shutdown(self) -> None:
        """uvicorn calls it. The requests that are under way may finish."""
        self._is_stopping = True
        if not self._streams:
            self._close()

    def data_received(self, data: bytes) -> None:
        if self._transport.is_closing():
            return None
        if not self._heads.admit(data):
            return self._close(ErrorCodes.ENHANCE_YOUR_CALM)
        try:
            received = self.h2.receive_data(data)
        except ProtocolError as error:
            return self._close(ErrorCodes(error.error_code))
        if any(isinstance(event, events.ConnectionTerminated) for event in received):
            return self._close()
        for event in received:
            self._handle(event)
        self._time_head()
        self._open_window()
        if any(
            isinstance(e, events.WindowUpdated | events.RemoteSettingsChanged) for e in received
        ):
            self._take_turns()
        self.flush()
        if self._transport.get_write_buffer_size() > _MAX_UNREAD_BYTES:
            self._abandon()
            self._transport.abort()
        return None

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)

    def reset(self, stream_id: int, code: ErrorCodes) -> None:
        with suppress(StreamClosedError):  # by a later frame of the same read
            self.h2.reset_stream(stream_id, code)

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            self._begin(event.stream_id, event.headers)
        elif isinstance(event, events.RemoteSettingsChanged):
            if SettingCodes.HEADER_TABLE_SIZE in event.changed_settings:
                # h2 would remember as many of our headers as the client allows, up to 4 GiB.
                self.h2.encoder = Encoder()
                self.h2.encoder.header_table_size = 0
        elif stream := self._streams.get(getattr(event, "stream_id", 0)):
            match event:
                case events.DataReceived():
                    stream.add_to_body(event.data, event.flow_controlled_length)
                case events.StreamEnded():
                    stream.end_body()
                case events.StreamReset():
                    stream.abandon()
        elif isinstance(event, events.DataReceived):
            # It has been answered. A reset would make some clients miss that answer.
            self.grant(event.stream_id, event.flow_controlled_length)

    def grant(self, stream_id: int, size: int) -> None:
        if size and (stream := self.h2.streams.get(stream_id)) and not stream.closed:
            self.h2.increment_flow_control_window(size, stream_id)

    def _begin(self, stream_id: int, fields: _Fields) -> None:
        # Streams that were reset count too, or a client could start work without limit.
        if self._is_stopping or len(self._streams) >= 2 * MAX_STREAMS:
            return self.reset(stream_id, ErrorCodes.REFUSED_STREAM)
        if not (scope := _scope_of(fields)):
            return self.reset(stream_id, ErrorCodes.PROTOCOL_ERROR)
        if self._idle_alarm:
            self._idle_alarm.cancel()
        stream = self._streams[stream_id] = _Stream(self, stream_id, {**scope, **self._addresses})
        task = start_task(self._serve(stream))
        self.server.tasks.add(task)
        return task.add_done_callback(self.server.tasks.discard)

    async def _serve(self, stream: "_Stream") -> None:
        try:
            await stream.serve(self._app)
        finally:
            del self._streams[stream.id]
            if not (self._streams or self._transport.is_closing()):
                self._idle_alarm = self._close_after(
                    0 if self._is_stopping else limits.KEEP_ALIVE_SECONDS
                )

    def _take_turns(self) -> None:
        for stream in list(self.waiting):
            if not self.is_writable:
                break
            stream.push()

    def _open_window(self) -> None:
        """Only streams' windows hold a client back, so that a stalled one starves no other."""
        if (used := _CONNECTION_WINDOW - self.h2.inbound_flow_control_window) > STREAM_WINDOW:
            self.h2.increment_flow_control_window(used)

    def _time_head(self) -> None:
        if self._head_alarm and self._heads.has_ended_one:
            self._head_alarm.cancel()
            self._head_alarm = None
        if self._heads.is_within_one and not self._head_alarm:
            self._head_alarm = self._close_after(limits.HEAD_SECONDS)

    def _close_after(self, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._close)

    def _close(self, code: ErrorCodes = ErrorCodes.NO_ERROR) -> None:
        self._abandon()
        if not self._transport.is_closing():
            self.h2.close_connection(code)
            self.flush()
            self._transport.close()

    def _abandon(self) -> None:
        for alarm in filter(None, (self._head_alarm, self._idle_alarm)):
            alarm.cancel()
        for stream in self._streams.values():
            stream.abandon()


class _Stream:
    """One request and its response."""

    def __init__(self, connection: Http2, stream_id: int, scope: Scope) -> None:
        self.id = stream_id
        self._connection, self._h2 = connection, connection.h2
        self._scope = scope
        self._is_gone = False

        given = dict(scope["headers"])
        self._length = int(given[b"content-length"]) if b"content-length" in given else None
        self._awaits_continue = given.get(b"expect", b"").lower() == b"100-continue"
        self._body = bytearray()
        self._received = self._window_used = 0
        self._body_has_ended = self._body_was_taken = False
        self._changed = asyncio.Event()

        self._has_head = self._has_last_message = False
        self._unsent = memoryview(b"")
        self._all_sent = asyncio.Event()
        self._all_sent.set()

    async def serve(self, app: ASGIApp) -> None:
        if self._is_gone:
            return
        if self._length is None and (self._received or not self._body_has_ended):
            self._scope["headers"].append((b"transfer-encoding", b"chunked"))  # as ASGI has it
        try:
            await app(self._scope, self._receive, self._send)
            with suppress(TimeoutError):
                async with asyncio.timeout(limits.KEEP_ALIVE_SECONDS):
                    await self._all_sent.wait()
        finally:
            if not (self._has_last_message and self._all_sent.is_set()):
                self._fail(ErrorCodes.INTERNAL_ERROR)  # so that it does not look whole
            elif not (self._is_gone or self._body_has_ended):
                self._connection.grant(self.id, self._window_used)
            self._connection.flush()

    def add_to_body(self, data: bytes, window_used: int) -> None:
        if not self._has_last_message:
            self._body += data
        self._received += len(data)
        self._window_used += window_used
        self._changed.set()

    def end_body(self) -> None:
        if self._length not in (None, self._received):  # h2 misses an end that comes with headers
            self._fail(ErrorCodes.PROTOCOL_ERROR)
        self._body_has_ended = True
        self._changed.set()

    def abandon(self) -> None:
        self._is_gone = True
        self._body, self._unsent = bytearray(), memoryview(b"")
        self._connection.waiting.pop(self, None)
        self._changed.set()
        self._all_sent.set()

    def push(self) -> None:
        """Send as much as the client will take."""
        connection, h2 = self._connection, self._h2
        while self in connection.waiting and connection.is_writable:
            room = max(min(h2.local_flow_control_window(self.id), _WRITE_BYTES), 0)
            if self._unsent and not room:
                return
            now, self._unsent = self._unsent[:room], self._unsent[room:]
            size = h2.max_outbound_frame_size
            for start in range(0, len(now) or 1, size):
                ends = self._has_last_message and not self._unsent and start + size >= len(now)
                h2.send_data(self.id, now[start : start + size], end_stream=ends)
            del connection.waiting[self]
            if self._unsent:
                connection.waiting[self] = None
            else:
                self._all_sent.set()
            connection.flush()

    async def _receive(self) -> Message:
        if self._awaits_continue and not (self._has_head or self._is_gone):
            self._awaits_continue = False
            self._h2.send_headers(self.id, [(b":status", b"100")])
            self._connection.flush()
        while not (self._is_gone or self._has_last_message):
            if self._window_used or (self._body_has_ended and not self._body_was_taken):
                return self._take_body()
            self._changed.clear()
            await self._changed.wait()
        return {"type": "http.disconnect"}

    def _take_body(self) -> Message:
        body, self._body = bytes(self._body), bytearray()
        used, self._window_used = self._window_used, 0
        self._body_was_taken = self._body_has_ended
        if not self._body_has_ended:
            self._connection.grant(self.id, used)
            self._connection.flush()
        return {"type": "http.request", "body": body, "more_body": not self._body_has_ended}

    async def _send(self, message: Message) -> None:
        """It waits first, so that a cancelled call sends the whole message or none of it."""
        while not self._all_sent.is_set():
            await self._all_sent.wait()
        if self._is_gone or self._has_last_message:
            return
        if not self._has_head:
            self._send_head(message["status"], message.get("headers", []))
            return
        self._unsent = memoryview(
            b"" if self._scope["method"] == "HEAD" else message.get("body", b"")
        )
        if not message.get("more_body"):
            self._has_last_message = True
            self._body.clear()  # the app gets no more, however long its answer waits for the client
            self._changed.set()
        if self._unsent or self._has_last_message:
            self._all_sent.clear()
            self._connection.waiting[self] = None
            self.push()

    def _send_head(self, status: int, fields: _Fields) -> None:
        fields = [(b":status", b"%d" % status), *self._connection.server.default_headers, *fields]
        size = sum(len(name) + len(value) + 32 for name, value in fields)
        self._has_head = True
        if size > (self._h2.remote_settings.max_header_list_size or size):
            # A guest's server can send such a head, and the client might drop every stream for it.
            log.warning("a response's headers were larger than its client takes")
            self._fail(ErrorCodes.INTERNAL_ERROR)
        else:
            self._h2.send_headers(self.id, fields)
        self._connection.flush()

    def _fail(self, code: ErrorCodes) -> None:
        if not self._is_gone:
            self._connection.reset(self.id, code)
            self.abandon()


class _HeadMeter:
    """Follows the frames' sizes, since h2 would buffer megabytes before it judged a head."""

    _FRAME = struct.Struct(">IB4x")
    _HEADERS, _CONTINUATION, _END_HEADERS = 1, 9, 4

    def __init__(self) -> None:
        self.is_within_one = False
        self.has_ended_one = False
        """In the latest read."""
        self._left = len("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        """Of the frame that is being read, or at first of the preface."""
        self._partial = b""
        self._head_bytes = 0
        self._frame_ends_head = False

    def admit(self, data: bytes) -> bool:
        data, place = self._partial + data, self._left
        self.has_ended_one = False
        while place <= len(data):
            if self._frame_ends_head:
                self.is_within_one, self.has_ended_one, self._frame_ends_head = False, True, False
                self._head_bytes = 0
            if place + self._FRAME.size > len(data):
                break
            size_and_kind, flags = self._FRAME.unpack_from(data, place)
            size, kind = divmod(size_and_kind, 256)
            if self._head_bytes + size > limits.MAX_HEAD_BYTES:
                return False
            if kind in (self._HEADERS, self._CONTINUATION):
                self.is_within_one, self._frame_ends_head = True, bool(flags & self._END_HEADERS)
                self._head_bytes += size
            place += self._FRAME.size + size
        self._partial, self._left = data[place:], max(place - len(data), 0)
        return True


def _new_connection() -> H2Connection:
    h2 = H2Connection(H2Configuration(client_side=False, validate_outbound_headers=False))
    # In force from the start: a client may use them in the very read that acknowledges them.
    h2.local_settings = Settings(
        client=False,
        initial_values={
            SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
            SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            SettingCodes.MAX_HEADER_LIST_SIZE: limits.MAX_HEAD_BYTES,
            SettingCodes.MAX_FRAME_SIZE: limits.MAX_HEAD_BYTES,
        },
    )
    h2.decoder.max_header_list_size = h2.max_inbound_frame_size = limits.MAX_HEAD_BYTES
    return h2


def _scope_of(fields: _Fields) -> Scope | None:
    """None for a request that HTTP/1.1 could not carry."""
    given = dict(fields)
    method, target = given[b":method"], _TARGET.fullmatch(given.get(b":path", b""))
    if not (target and _METHOD.fullmatch(method)) or method == b"CONNECT":
        return None
    headers = [(name, value) for name, value in fields if not name.startswith(b":")]
    if b"host" not in given:
        headers.insert(0, (b"host", given[b":authority"]))
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "2",
        "scheme": "https",
        "method": method.decode(),
        "root_path": "",
        "path": unquote(target[1].decode()),
        "raw_path": target[1],
        "query_string": target[2] or b"",
        "headers": headers,
    }
