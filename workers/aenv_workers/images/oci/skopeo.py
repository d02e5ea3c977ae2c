"""Manifests and blobs from one endpoint, through skopeo. Each call is one attempt.

`skopeo copy` fetches every layer. Its image proxy fetches one blob at a time: JSON over a socket
pair, with each blob in a pipe of its own (cmd/skopeo/proxy.go). The proxy rewrites Docker's
manifests as OCI's, losing the true configuration, so manifests come from `skopeo inspect`.
"""

import asyncio
import fcntl
import json
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from aenv_broker.errors import InvalidImage, SetupError
from aenv_tasks.recipes import Login
from aenv_workers.images.oci.children import Child, memory_file, run_child, start_child
from aenv_workers.images.oci.credentials import auth_file_for, helper_auth_file
from aenv_workers.images.oci.endpoints import Endpoint
from aenv_workers.images.oci.manifests import Descriptor
from aenv_workers.images.oci.refusals import Refusal, interruption, refusal_from
from aenv_workers.images.tools import find_tool

STALL_SECONDS = 60.0
"""Longer than the 30 s for which skopeo itself retries a 429."""

_PROTOCOL = "0.2."
_MAX_MESSAGE = 32 << 10
_PIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class _Proxy:
    child: Child
    control: socket.socket


class Skopeo:
    def __init__(
        self, endpoint: Endpoint, auth_file: Path | None, login: Login | None = None
    ) -> None:
        """A `login` takes the place of the node's own credentials."""
        self.endpoint = endpoint
        self._auth_file = auth_file
        self._login = login and auth_file_for(endpoint.host, login.user, login.password)
        self._program = find_tool("skopeo", package="skopeo")
        self._running = AsyncExitStack()
        self._opened: tuple[_Proxy, int] | None = None

    async def close(self) -> None:
        self._opened = None
        await self._running.aclose()

    async def manifest(self, version: str) -> bytes:
        """As the registry sent it, unverified."""
        async with self._options() as (options, fds):
            command = [self._program, "inspect", "--raw", *options, self.endpoint.name(version)]
            try:
                outcome = await run_child(command, timeout=STALL_SECONDS, pass_fds=fds)
            except TimeoutError:
                raise self._stalled() from None
        if outcome.status:
            raise refusal_from(self.endpoint, outcome.complaint, version)
        return outcome.output

    async def download(self, image: str, blob: Descriptor, into: Path) -> None:
        """Fetch and verify a blob of the image with that digest, which is the same in each call."""
        try:
            self._opened = self._opened or await self._open(image)
            with into.open("wb") as file:
                await self._download(*self._opened, blob, file)
        except BaseException as error:
            await self.close()  # it may be in the middle of a request
            if isinstance(error, TimeoutError):
                raise self._stalled() from None
            raise

    async def _open(self, image: str) -> tuple[_Proxy, int]:
        options, fds = await self._running.enter_async_context(self._options())
        control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._running.enter_context(control).setblocking(False)
        with theirs:
            command = [self._program, "experimental-image-proxy", *options]
            starting = start_child(command, stdin=theirs.fileno(), pass_fds=fds)
            proxy = _Proxy(await self._running.enter_async_context(starting), control)
        version = (await self._call(proxy, "Initialize"))["value"]
        if not version.startswith(_PROTOCOL):
            raise SetupError(f"skopeo's image proxy speaks version {version}, not {_PROTOCOL}x")
        return proxy, (await self._call(proxy, "OpenImage", self.endpoint.name(image)))["value"]

    async def _download(self, proxy: _Proxy, image: int, blob: Descriptor, file: IO[bytes]) -> None:
        reply = await self._call(proxy, "GetBlob", image, blob.digest, blob.size)
        (pipe,) = reply["fds"]
        try:
            if reply["value"] not in (-1, blob.size):  # -1 if the registry does not say
                raise self._wrong_size(blob)
            # The pipe ends only once skopeo is asked to finish it. The answer follows the data.
            self._send(proxy, "FinishPipe", reply["pipeid"])
            await self._drain(pipe, blob, file)
        finally:
            os.close(pipe)
        if file.tell() < blob.size:
            problem = f"broke off after {file.tell()} of the {blob.size} bytes of {blob.digest}"
            raise interruption(self.endpoint, problem)
        await self._receive(proxy)

    async def _drain(self, pipe: int, blob: Descriptor, file: IO[bytes]) -> None:
        os.set_blocking(pipe, False)
        with suppress(PermissionError):  # over the user's quota, so it is merely slower
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while True:
            await _readable(pipe)
            if not (piece := os.read(pipe, _PIPE_BYTES)):
                return
            if file.tell() + len(piece) > blob.size:
                raise self._wrong_size(blob)
            await asyncio.to_thread(file.write, piece)

    async def _call(self, proxy: _Proxy, method: str, *arguments: object) -> dict[str, Any]:
        self._send(proxy, method, *arguments)
        return await self._receive(proxy)

    def _send(self, proxy: _Proxy, method: str, *arguments: object) -> None:
        with suppress(ConnectionError):  # `_receive` says why
            proxy.control.send(json.dumps({"method": method, "args": arguments}).encode())

    async def _receive(self, proxy: _Proxy) -> dict[str, Any]:
        await _readable(proxy.control.fileno())
        try:
            message, fds, flags, _ = socket.recv_fds(proxy.control, _MAX_MESSAGE, 1)
        except ConnectionError:
            message, fds, flags = b"", [], 0
        if not message:
            problem = f"was lost when skopeo ended: {proxy.child.complaint()[-200:]}"
            raise refusal_from(self.endpoint, problem, "")
        if flags & socket.MSG_TRUNC:  # only an error that quotes the registry is so long
            raise refusal_from(self.endpoint, message[:1000].decode(errors="replace"), "")
        reply = json.loads(message)
        if not reply["success"]:
            raise refusal_from(self.endpoint, reply["error"], "")
        return {**reply, "fds": fds}

    @asynccontextmanager
    async def _options(self) -> AsyncIterator[tuple[list[str], list[int]]]:
        """And the descriptors that they refer to. No secret is ever on a command line."""
        tls = f"--tls-verify={str(self.endpoint.verifies_tls).lower()}"
        if given := self._login or await helper_auth_file(self.endpoint.host, self._auth_file):
            with memory_file(given) as fd:
                yield [tls, f"--authfile=/proc/self/fd/{fd}"], [fd]
        else:
            yield [tls, f"--authfile={self._auth_file}"] if self._auth_file else [tls], []

    def _stalled(self) -> Refusal:
        return interruption(self.endpoint, f"sent nothing for {STALL_SECONDS:g} s")

    def _wrong_size(self, blob: Descriptor) -> Refusal:
        problem = f"sent {blob.digest} with another size than the manifest's {blob.size} bytes"
        return Refusal(InvalidImage(f"{self.endpoint.host} {problem}"))


async def _readable(fd: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await ready.wait()
    finally:
        loop.remove_reader(fd)
