"""Manifests and blobs from one endpoint, through skopeo. Each call is one attempt.

skopeo reports every failure as text, so its complaints are matched against patterns.
"""

import asyncio
import fcntl
import json
import math
import os
import re
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

from pydantic import Field, ValidationError

from aenv_broker.errors import (
    AenvError,
    ImageDenied,
    ImageNotFound,
    InvalidImage,
    InvalidRequest,
    RegistryRateLimited,
    RegistryUnavailable,
    SetupError,
)
from aenv_broker.home import user_home
from aenv_workers.builds.oci.manifests import Descriptor
from aenv_workers.store.registries.credentials import Credential, Lenient, from_helper
from aenv_workers.store.registries.endpoints import Endpoint
from aenv_workers.system.children import Child, memory_file, run_child, start_child
from aenv_workers.system.tools import find_tool, run_tool

STALL_SECONDS = 60.0
"""Longer than the 30 s for which skopeo itself retries a 429."""

_OLDEST = (1, 5, 1)  # the first with the image proxy
_POLICIES = ".config/containers/policy.json", "/etc/containers/policy.json"
_PROTOCOL = "0.2."
_MAX_MESSAGE = 32 << 10
_PIPE_BYTES = 1 << 20

# For a host that is not there. It rides out a blip, yet a misspelt name fails promptly.
_BRIEFLY = 2.0
_MAX_DETAIL = 400

_STATUS = r"(?:StatusCode:|HTTP status:|status code from registry|parsing HTTP|status code:?) "
_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|\?[^\s\"]+|\b(?:Bearer|Basic) [\w+/=.~-]{8,}")
_FATAL_LINE = re.compile(r'level=fatal msg="(.*)"')
_PREAMBLE = re.compile(r'^Error parsing image name "[^"]*": ')

# The first match counts: a pattern, the error, what it means, and how long it is worth retrying.
_MEANINGS: list[tuple[str, type[AenvError], str, float]] = [
    (
        r"invalid reference format",
        InvalidRequest,
        "is not an address that this node's skopeo accepts",
        0,
    ),
    (
        r"getting username and password|registries configuration|policy\.json",
        SetupError,
        "cannot be asked, because skopeo's own files are wrong",
        0,
    ),
    (
        r"x509:|HTTP response to HTTPS|does not look like a TLS",
        RegistryUnavailable,
        "offers no TLS that the node trusts, and is not in `images.insecure_registries`",
        0,
    ),
    (
        r"dial tcp: lookup |no such host|connection refused|no route to host|is unreachable",
        RegistryUnavailable,
        "cannot be reached",
        _BRIEFLY,
    ),
    (
        r"pull rate limit",  # Docker Hub's, which lasts for hours
        RegistryRateLimited,
        "allows no more pulls for now: log the node in to it, or set `images.mirrors`",
        0,
    ),
    (
        rf"{_STATUS}429|too ?many ?requests",
        RegistryRateLimited,
        "is limiting requests",
        math.inf,
    ),
    (rf"{_STATUS}(?:408|5\d\d)", RegistryUnavailable, "is failing", math.inf),
    (
        rf"{_STATUS}40[13]|unauthorized|denied|authentication required|username/password",
        ImageDenied,
        "refused access, so the node's credentials are missing or wrong, or there is no such image",
        0,
    ),
    (r"rejected by policy|signature was required", ImageDenied, "is refused by skopeo's policy", 0),
    (rf"pinging .*{_STATUS}4|V1 container", RegistryUnavailable, "is not an image registry", 0),
    (
        rf"{_STATUS}404|(?:manifest|name|blob) unknown|not found|name not known",
        ImageNotFound,
        "does not have it",
        0,
    ),
    (
        r"corrupted blob|does not match|bytes in blob|exceeded maximum allowed size",
        InvalidImage,
        "sent damaged data",
        0,
    ),
    (
        r"\bEOF\b|connection reset|broken pipe|timeout|timed out|stream error|GOAWAY|closed",
        RegistryUnavailable,
        "broke off",
        math.inf,
    ),
]


class Refusal(Exception):
    """One endpoint's failure, and for how many seconds it is worth trying again."""

    def __init__(self, error: AenvError, retry_seconds: float = 0) -> None:
        super().__init__(str(error))
        self.error, self.retry_seconds = error, retry_seconds


def refusal_from(endpoint: Endpoint, complaint: str, version: str) -> Refusal:
    if fatal := _FATAL_LINE.search(complaint):
        complaint = fatal[1].replace('\\"', '"').replace("\\n", " ")
    # Redirects lead to signed URLs, and a token request's query names the account.
    detail = _SECRETS.sub("", _PREAMBLE.sub("", complaint)).strip()
    # The image may be called `denied` or `timeout`.
    evidence = detail.replace(f"manifest {version} in ", "")
    evidence = re.sub(rf"https?://\S+|{re.escape(endpoint.host)}\S*", "", evidence)
    shown = " ".join(detail.split())[-_MAX_DETAIL:]
    for pattern, kind, meaning, retry_seconds in _MEANINGS:
        if re.search(pattern, evidence, re.IGNORECASE):
            return Refusal(kind(f"{endpoint.host} {meaning} ({shown})"), retry_seconds)
    return Refusal(RegistryUnavailable(f"{endpoint.host} could not serve it ({shown})"), _BRIEFLY)


def why_skopeo_falls_short() -> str | None:
    """With the remedy. It blocks."""
    try:
        command = [find_tool("skopeo", package="skopeo"), "--version"]
        said = run_tool(command, purpose="ask skopeo for its version", timeout=STALL_SECONDS)
    except SetupError as error:
        return f"images cannot be pulled from registries: {error}"
    if tuple(map(int, re.findall(r"\d+", said)[:3])) < _OLDEST:
        return "skopeo is too old to take over a download that fails: install 1.5.1 or later"
    return None


class _Rule(Lenient, frozen=True):
    type: str


class _Policy(Lenient, frozen=True):
    default: list[_Rule] = Field([])
    transports: dict[str, dict[str, list[_Rule]]] = Field({})


def has_policy_for(host: str) -> bool:
    """Whether skopeo may be set to refuse some of that registry's images, as for signatures."""
    rules: list[_Rule] = []
    for file in _POLICIES:
        try:
            policy = _Policy.model_validate_json((user_home() / file).read_bytes())
        except FileNotFoundError:
            continue
        except (OSError, ValidationError):
            return True
        rules += policy.default
        for scope, its in policy.transports.get("docker", {}).items():
            if fnmatchcase(host.partition(":")[0], re.split("[:/]", scope)[0] or "*"):
                rules += its
    return any(rule.type != "insecureAcceptAnything" for rule in rules)


@dataclass(frozen=True)
class _Proxy:
    child: Child
    control: socket.socket


class Skopeo:
    def __init__(
        self, endpoint: Endpoint, auth_file: Path | None, login: Credential | None = None
    ) -> None:
        """A `login` takes the place of the node's own credentials."""
        self.endpoint = endpoint
        self._auth_file = auth_file
        self._login = login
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
            late = self._stalled()
            outcome = await run_child(command, timeout=STALL_SECONDS, late=late, pass_fds=fds)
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
        if gap := await asyncio.to_thread(why_skopeo_falls_short):
            raise SetupError(gap)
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
            raise self._interrupted(problem)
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
        host = self.endpoint.host
        if given := self._login or await asyncio.to_thread(from_helper, host, self._auth_file):
            with memory_file(given.as_auth_file(host)) as fd:
                yield [tls, f"--authfile=/proc/self/fd/{fd}"], [fd]
        else:
            yield [tls, f"--authfile={self._auth_file}"] if self._auth_file else [tls], []

    def _interrupted(self, problem: str) -> Refusal:
        return Refusal(RegistryUnavailable(f"{self.endpoint.host} {problem}"), math.inf)

    def _stalled(self) -> Refusal:
        return self._interrupted(f"sent nothing for {STALL_SECONDS:g} s")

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
