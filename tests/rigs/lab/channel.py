"""The host's end of the line to the lab's agent."""

import itertools
import json
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

_CLOSE_TIMEOUT = 10


class Channel:
    """Matches replies to requests, so that any number of threads can wait at once.

    Raises `TimeoutError` when the agent is silent, and `ConnectionError` when the lab has stopped.
    """

    def __init__(self, line: socket.socket, boot_timeout: float) -> None:
        self._line = line
        self._ids = itertools.count()
        self._waiting: dict[int, Future[dict]] = {}
        self._sending = threading.Lock()

        line.settimeout(boot_timeout)
        with line.makefile("rb") as greeting:
            if not greeting.readline():
                raise ConnectionError("the lab stopped")
        self._send({"now": time.time()})
        self._reader = threading.Thread(target=self._read_replies, name="lab", daemon=True)
        self._reader.start()

    def call(self, request: dict, timeout: float) -> dict:
        request_id = next(self._ids)
        reply = self._waiting[request_id] = Future()
        self._send({"id": request_id, **request})
        return reply.result(timeout)

    def close(self) -> None:
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RDWR)
        self._reader.join(_CLOSE_TIMEOUT)

    def _send(self, message: dict) -> None:
        with self._sending:
            self._line.sendall(json.dumps(message).encode() + b"\n")

    def _read_replies(self) -> None:
        unread = bytearray()
        while data := self._receive():
            unread += data
            if b"\n" in data:
                *lines, unread = unread.split(b"\n")
                for reply in map(json.loads, lines):
                    self._waiting.pop(reply["id"]).set_result(reply)
        for waiter in list(self._waiting.values()):
            waiter.set_exception(ConnectionError("the lab stopped"))

    def _receive(self) -> bytes:
        """The next bytes, or none once the line is closed. Callers keep their own deadlines."""
        while True:
            try:
                return self._line.recv(1 << 16)
            except TimeoutError:
                continue
            except OSError:
                return b""
