"""The service behind the proxy in its tests. It keeps to built-in modules, which an emulated guest
imports quickly, and to raw sockets, so that it can misbehave."""

import _socket
import _thread
import binascii
import os
import sys

try:
    from _sha1 import sha1
except ImportError:
    from hashlib import sha1

CHUNKED = (
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nContent-Type: text/event-stream\r\n\r\n"
)
CLOSE, PING, PONG = 8, 9, 10


class Peer:
    def __init__(self, socket):
        self.socket, self.unread = socket, b""
        self.send = socket.sendall

    def fill(self):
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError
        self.unread += data

    def until(self, end):
        while end not in self.unread:
            self.fill()
        found, self.unread = self.unread.split(end, 1)
        return found

    def take(self, size):
        while len(self.unread) < size:
            self.fill()
        found, self.unread = self.unread[:size], self.unread[size:]
        return found

    def body(self, headers):
        if b"transfer-encoding" in headers:
            while size := int(self.until(b"\r\n"), 16):
                yield self.take(size + 2)[:-2]
            self.take(2)
        for left in range(int(headers.get(b"content-length", 0)), 0, -(1 << 16)):
            yield self.take(min(left, 1 << 16))

    def chunk(self, data):
        self.send(b"%x\r\n%s\r\n" % (len(data), data))

    def frame(self, first, data):
        size = bytes([len(data)]) if len(data) < 126 else b"\x7f" + len(data).to_bytes(8)
        self.send(bytes([first]) + size + data)

    def next_frame(self):
        first, size = self.take(2)
        if (size := size & 127) > 125:
            size = int.from_bytes(self.take(2 if size == 126 else 8))
        mask, data = (self.take(4) * (size // 4 + 1))[:size], self.take(size)
        return first, (int.from_bytes(mask) ^ int.from_bytes(data)).to_bytes(size)


def note(name, text=b""):
    with open(f"/tmp/proxy-{name}", "wb") as file:  # noqa: PTH123
        file.write(text + b".")


def websocket(peer, head, headers):
    """It echoes. `raw:HEX` makes it send those bytes, and `head` its request."""
    accept = sha1(headers[b"sec-websocket-key"] + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
    chosen = headers.get(b"sec-websocket-protocol", b"").split(b",")[-1].strip()
    peer.send(
        b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSet-Cookie: a=1\r\n"
        + (chosen and b"Sec-WebSocket-Protocol: %s\r\n" % chosen)
        + b"Sec-WebSocket-Accept: %s\r\n\r\n" % binascii.b2a_base64(accept).strip()
        + b"\x81\x05hello"
    )
    while True:
        first, data = peer.next_frame()
        if first & 15 == CLOSE:
            return note("closed", data)
        if first & 15 == PONG:
            peer.frame(0x81, b"pong " + data)
        elif data == b"vanish":
            return None
        elif data.startswith(b"raw:"):
            peer.send(binascii.unhexlify(data[4:]))
        else:
            peer.frame(first, head if data == b"head" else data)


def answer(peer):
    head = peer.until(b"\r\n\r\n")
    request, *lines = head.split(b"\r\n")
    headers = {name.lower(): value for name, value in (line.split(b": ", 1) for line in lines)}
    match request.split()[1]:
        case b"/socket":
            websocket(peer, head, headers)
        case b"/raw":
            peer.send(b"".join(peer.body(headers)))
        case b"/echo":
            peer.send(CHUNKED)
            for data in peer.body(headers):
                peer.chunk(data)
            peer.chunk(b"")
        case b"/refuse":
            peer.send(b"HTTP/1.1 418 No\r\nContent-Length: 6\r\n\r\nteapot")
        case b"/events":
            peer.send(CHUNKED)
            peer.chunk(b"data: first\n\n")
            try:
                peer.fill()
            finally:
                note("left")
        case _:
            peer.send(b"HTTP/1.0 200 OK\r\n\r\n" + head)


def serve(socket):
    try:
        answer(Peer(socket))
    except OSError:
        pass
    finally:
        socket.close()


if __name__ == "__main__":
    listener = _socket.socket()
    listener.bind(("127.0.0.1", int(sys.argv[1])))
    listener.listen(128)
    os.write(1, b"ready\n")
    while True:
        _thread.start_new_thread(serve, (_socket.socket(fileno=listener._accept()[0]),))
