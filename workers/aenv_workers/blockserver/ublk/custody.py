"""The block server's handle on its custodian. Calls raise `OSError`."""

import errno
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

_MAX_REPLY = 4096
_EXIT_SECONDS = 30
_TRIES = 3  # a dying custodian may still accept a connection


class Custodian:
    """The process. It is started again if it dies, and exits once we have gone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._start()

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, self._lock:
            try:
                socket.send_fds(self._socket, [b"+"], [theirs.fileno()])
            except ConnectionError:
                self._socket.close()
                self._process.poll()
                self._start()
                socket.send_fds(self._socket, [b"+"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):  # then it stays for a device that is stuck
            self._process.wait(_EXIT_SECONDS)

    def _start(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.custodian", self._folder],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # so that it is still there to clear up after a Ctrl-C
            )
        ours.setblocking(False)
        self._socket = ours


class Custody:
    """Of one device, which the custodian deletes when this is closed. Any thread may use it."""

    def __init__(self, custodian: Custodian) -> None:
        self._custodian = custodian
        self._connection = custodian.connect()
        self._serials = count()
        self._lock = threading.Lock()

    def call(self, deadline: float, name: str, *arguments: int) -> None:
        with self._locked(deadline):
            self._exchange(deadline, name, *arguments)

    def call_reconnecting(self, deadline: float, name: str, number: int) -> None:
        """Call about the started device `number`, handing it to a new custodian if need be."""
        with self._locked(deadline):
            for _ in range(_TRIES):
                with suppress(ConnectionError):
                    return self._exchange(deadline, name)
                dead, self._connection = self._connection, self._custodian.connect()
                dead.close()
                with suppress(ConnectionError):
                    self._exchange(deadline, "hold", number)
        raise ConnectionResetError(errno.ECONNRESET, "the custodian keeps dying")

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _locked(self, deadline: float) -> Iterator[None]:
        if not self._lock.acquire(timeout=_seconds_until(deadline)):
            raise TimeoutError(errno.ETIMEDOUT, "timed out")
        try:
            yield
        finally:
            self._lock.release()

    def _exchange(self, deadline: float, name: str, *arguments: int) -> None:
        serial = next(self._serials)
        self._connection.settimeout(_seconds_until(deadline))
        self._connection.send(json.dumps([serial, name, arguments]).encode())
        while reply := self._connection.recv(_MAX_REPLY):
            answered, failure = json.loads(reply)
            if answered == serial:  # and not a call that was given up on
                if failure:
                    raise OSError(*failure)
                return
            self._connection.settimeout(_seconds_until(deadline))
        raise ConnectionResetError(errno.ECONNRESET, "the custodian died")


def _seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError(errno.ETIMEDOUT, "timed out")
    return seconds
