"""A WebSocket, message by message. The guest decides the handshake."""

from contextlib import suppress

import h11
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send
from websockets.exceptions import InvalidState
from websockets.frames import EXTERNAL_CLOSE_CODES, CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side

from aenv_broker.errors import AenvError, GuestError
from aenv_gateway.proxy.headers import Fields, for_caller
from aenv_gateway.proxy.upstream import Upstream

MAX_MESSAGE_BYTES = 16 << 20

_MAX_REFUSAL_BYTES = 64 << 10
_EXTENSIONS, _SUBPROTOCOL = b"sec-websocket-extensions", b"sec-websocket-protocol"
_UPGRADE = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]


async def relay_websocket(
    upstream: Upstream, fields: Fields, scope: Scope, receive: Receive, send: Send
) -> None:
    # Compression is agreed between the caller and the gateway alone.
    fields = [*(field for field in fields if field[0] != _EXTENSIONS), *_UPGRADE]
    head = upstream.head("GET", scope, fields) + upstream.framed(b"", last=True)
    await receive()  # its websocket.connect
    relay = _Relay(upstream, scope, receive, send)
    try:
        try:
            await upstream.run(relay.from_guest(head), relay.from_caller())
        except AenvError:
            if not relay.answered:
                raise
            await relay.hang_up(CloseCode.BAD_GATEWAY, "the connection to the sandbox was lost")
    except OSError:  # which is how the server says that the caller has gone
        raise ClientDisconnect from None


class _Relay:
    def __init__(self, upstream: Upstream, scope: Scope, receive: Receive, send: Send) -> None:
        self.answered = False
        self._upstream = upstream
        self._offered: list[str] = scope["subprotocols"]
        self._receive = receive
        self._send = send
        self._guest = Protocol(Side.CLIENT, max_size=MAX_MESSAGE_BYTES)
        self._message, self._is_text = bytearray(), False

    async def from_guest(self, head: bytes) -> None:
        await self._upstream.write(head)
        response = await self._upstream.response()
        if isinstance(response, h11.Response):
            return await self._refuse(response)
        await self._accept(response)
        data = self._upstream.after_switch()
        while data := data or await self._upstream.read():
            self._guest.receive_data(data)
            data = b""
            for frame in self._guest.events_received():
                assert isinstance(frame, Frame)
                await self._pass_on(frame)
            with suppress(AenvError):  # it need not wait for the answer to its close
                await self._flush()
            if close := self._guest.close_rcvd or self._guest.close_sent:  # the latter, for a fault
                return await self.hang_up(close.code, close.reason)
        raise GuestError("the server in the guest hung up")

    async def from_caller(self) -> None:
        while (message := await self._receive())["type"] == "websocket.receive":
            with suppress(InvalidState):  # the guest has just closed
                if (text := message.get("text")) is None:
                    self._guest.send_binary(message["bytes"])
                else:
                    self._guest.send_text(text.encode())
            with suppress(AenvError):  # the other direction says why, after the last messages
                await self._flush()
        if not (self.answered and "reason" in message):  # it sent no closing frame
            raise ClientDisconnect
        with suppress(InvalidState, AenvError):
            code = message["code"]
            self._guest.send_close(code if _may_be_sent(code) else None, message["reason"] or "")
            await self._flush()

    async def hang_up(self, code: int, reason: str) -> None:
        code = code if _may_be_sent(code) else CloseCode.NORMAL_CLOSURE
        await self._send({"type": "websocket.close", "code": int(code), "reason": reason})

    async def _accept(self, response: h11.InformationalResponse) -> None:
        given = dict(response.headers)
        chosen = given.get(_SUBPROTOCOL, b"").decode("latin-1") or None
        if _EXTENSIONS in given or chosen not in (None, *self._offered):
            raise GuestError("the server in the guest chose what the caller did not offer")
        headers = [
            (name, value)
            for name, value in for_caller(response.headers, keeps_length=False)
            if not name.startswith(b"sec-websocket-")
        ]
        self.answered = True
        await self._send({"type": "websocket.accept", "subprotocol": chosen, "headers": headers})

    async def _refuse(self, response: h11.Response) -> None:
        headers, body = for_caller(response.headers, keeps_length=False), b""
        async for data in self._upstream.body():
            if len(body := body + data) > _MAX_REFUSAL_BYTES:
                break
        start = {"status": response.status_code, "headers": headers}
        await self._send({"type": "websocket.http.response.start", **start})
        await self._send(
            {"type": "websocket.http.response.body", "body": body[:_MAX_REFUSAL_BYTES]}
        )

    async def _pass_on(self, frame: Frame) -> None:
        if frame.opcode not in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
            return
        if frame.opcode != Opcode.CONT:
            self._message, self._is_text = bytearray(), frame.opcode == Opcode.TEXT
        self._message += frame.data
        if frame.fin:
            whole, self._message = bytes(self._message), bytearray()
            content = {"text": _decoded(whole)} if self._is_text else {"bytes": whole}
            await self._send({"type": "websocket.send", **content})

    async def _flush(self) -> None:
        await self._upstream.write(b"".join(self._guest.data_to_send()))


def _may_be_sent(code: int) -> bool:
    return code in EXTERNAL_CLOSE_CODES or 3000 <= code < 5000


def _decoded(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise GuestError("the server in the guest sent text that is not UTF-8") from None
