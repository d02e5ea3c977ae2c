"""A small process beside the block server, which makes, holds open, flushes and deletes devices.

These calls wait for a device's requests, and no signal ends that wait. If the server made them and
was killed meanwhile, it could never finish dying: the kernel fails a dead server's requests only
when its last thread has gone.

Each device has a connection, and is deleted when that closes, however late and for whatever reason.
"""

import asyncio
import errno
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from aenv_workers.blockserver.ublk import control

_MAX_CALL = 4096

_THREADS = 64  # at most, and only as many as there have been calls at once


class _Device:
    """Its public methods are the calls."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number: int | None = None
        self._held: int | None = None

    def add(self, number: int, mark: int, depth: int, max_request: int) -> None:
        control.add(number, mark, depth, max_request)
        self._number = number

    def start(self, number: int, size: int, max_request: int, server: int) -> None:
        control.start(number, size, max_request, server)
        control.make_disk_node(self._folder, number)
        self.hold(number)

    def hold(self, number: int) -> None:
        """Whoever closes a device last must write its dirty pages, which a dying VMM should not."""
        self._number = number
        self._held = os.open(control.disk_node(self._folder, number), os.O_RDONLY | os.O_CLOEXEC)

    def flush(self) -> None:
        if self._held is None:
            raise OSError(errno.EBADF, "the device could not be opened")
        os.fsync(self._held)

    def delete(self) -> None:
        if self._number is None:
            return
        control.revoke(control.disk_node(self._folder, self._number))
        try:
            control.stop(self._number)
        finally:
            if self._held is not None:
                held, self._held = self._held, None
                os.close(held)
        control.delete(self._number)
        self._number = None


async def _attend(connection: socket.socket, device: _Device) -> None:
    loop = asyncio.get_running_loop()
    connection.setblocking(False)
    with connection, suppress(ConnectionError):
        while message := await loop.sock_recv(connection, _MAX_CALL):
            serial, call, arguments = json.loads(message)
            failure = None
            try:
                await asyncio.to_thread(getattr(device, call), *arguments)
            except OSError as error:
                failure = error.errno or errno.EIO, error.strerror
            await loop.sock_sendall(connection, json.dumps([serial, failure]).encode())
    try:
        await asyncio.to_thread(device.delete)
    except OSError as error:
        print(f"cannot delete a ublk device: {error}", file=sys.stderr)


async def _accept(server: socket.socket, folder: Path) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    async with asyncio.TaskGroup() as devices:
        while True:
            alive, fds, _, _ = await asyncio.to_thread(socket.recv_fds, server, 1, 1)
            if not alive:
                return
            for fd in fds:
                devices.create_task(_attend(socket.socket(fileno=fd), _Device(folder)))


if __name__ == "__main__":
    asyncio.run(_accept(socket.socket(fileno=sys.stdin.fileno()), Path(sys.argv[1])))
