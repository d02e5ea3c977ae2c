"""Inspect's `SandboxEnvironment`, on one service of a sample's sandbox."""

import asyncio
import errno
import os
import posixpath
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Literal, overload

import anyio
from inspect_ai._util.exception import TerminateSampleError
from inspect_ai.tool import ToolError
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

from aenv_broker.errors import (
    AenvError,
    GuestDiskFull,
    GuestError,
    InvalidRequest,
    NotFound,
    ServiceExited,
    UnknownUser,
)
from aenv_broker.schema import MAX_SECONDS
from aenv_client import Forward, Sandbox
from aenv_client.integrations._losses import EpisodeLost
from aenv_client.integrations.inspect._commands import GRACE_SECONDS, follow
from aenv_client.integrations.inspect._config import Config
from aenv_client.integrations.inspect._plan import Plan
from aenv_client.integrations.inspect._sample import Sample
from aenv_tasks.data_port import PRIVILEGED

_CANNOT_RUN, _KILLED = 126, 137
_ERRNOS = {os.strerror(number): number for number in errno.errorcode}
_KNOWN_TO_INSPECT = FileNotFoundError, IsADirectoryError, PermissionError


class _Wrecked(SandboxUnavailableError, TerminateSampleError):
    """From a tool it goes to the model. From a solver it leads to scoring, and not to a retry."""


class _FileRefused(ToolError, OSError):
    """As a plain `OSError` it would fail the sample, and so earn the agent a retry."""


class AenvEnvironment(SandboxEnvironment):
    def __init__(
        self, sample: Sample, service: str, cwd: str, forwards: Sequence[tuple[int, Forward]]
    ) -> None:
        super().__init__()
        self.service = service
        self._sample, self._losses = sample, sample.losses
        self._cwd, self._forwards = cwd, forwards
        self._forfeit: str | None = None
        """Why a scorer finds no file here, and no command that works."""

    @property
    def sandbox(self) -> Sandbox:
        """The microVM of all the services, for a solver that wants to snapshot or fork it."""
        return self._sample.box

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        sample = next(iter(environments.values())).as_type(cls)._sample  # noqa: SLF001
        await (sample.close() if interrupted else sample.settle())

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        if any("\0" in word for word in cmd):
            raise ValueError("embedded null byte")  # in the words that Inspect looks for
        try:
            async with self._acting():
                if not self._forfeit:
                    return await self._run(cmd, _as_bytes(input or b""), cwd, env, user, timeout)
        except InvalidRequest as error:  # such as an unknown user, or a missing folder
            return ExecResult(False, _CANNOT_RUN, "", f"{error}\n")
        return ExecResult(False, _KILLED, "", f"{self._forfeit}\n")

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        path = posixpath.join(self._cwd, file)
        async with self._on_file(file, user):
            writer = self.sandbox.writer(path, in_place=True, user=user, service=self.service)
            async with writer:
                await writer.write(contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        path, content = posixpath.join(self._cwd, file), bytearray()
        limits = SandboxEnvironmentLimits
        async with self._on_file(file, user):
            async for piece in self.sandbox.reader(path, user=user, service=self.service):
                content += piece
                if len(content) > limits.MAX_READ_FILE_SIZE:
                    raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None)
        if self._forfeit:
            raise FileNotFoundError(errno.ENOENT, self._forfeit, file)
        return content.decode() if text else bytes(content)

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        options = "--service", self.service, *(("--user", user) if user else ())
        ports = [
            {
                "container_port": port,
                "protocol": "tcp",
                "mappings": [{"host_ip": forward.host, "host_port": forward.port}],
            }
            for port, forward in self._forwards
        ]
        command = shlex.join(["aenv", "shell", *options, self.sandbox.id])
        fields = {"type": "aenv", "command": command, "ports": ports or None}
        return SandboxConnection.model_validate(fields)

    def default_polling_interval(self) -> float:
        return 0.2

    async def _run(
        self,
        cmd: list[str],
        data: bytes,
        cwd: str | None,
        env: dict[str, str] | None,
        user: str | None,
        timeout: int | None,
    ) -> ExecResult[str]:
        async with self._losses.timing(self.sandbox) if timeout else nullcontext():
            spawning = self.sandbox.spawn(
                cmd,
                timeout=min(timeout + GRACE_SECONDS, MAX_SECONDS) if timeout else None,
                env={name: str(value) for name, value in (env or {}).items()},
                cwd=posixpath.join(self._cwd, cwd) if cwd else self._cwd,
                user=user or None,
                service=self.service,
                stdin=bool(data),
            )
            try:
                result = await follow(await spawning, data, timeout)
            except asyncio.CancelledError:
                # Or an agent that is out of time would work on while it is scored.
                # If the fleet cannot kill it, the fleet may be what used up the time: note that.
                shield = anyio.CancelScope(shield=True)
                with shield, suppress(AenvError, EpisodeLost), self._losses.watching():
                    await (await spawning).kill()
                raise
        refusal = f"{cmd[0]}: Permission denied\n"
        if (result.returncode, result.stdout, result.stderr) == (_CANNOT_RUN, "", refusal):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return result

    @asynccontextmanager
    async def _acting(self) -> AsyncIterator[None]:
        """Raises `EpisodeLost`, which Inspect shows to no model, for a failure of the fleet.

        An error in a scorer would have the sample retried, or left out of the metrics. So there
        the agent's wreckage raises none: it forfeits all that the service held.
        """
        try:
            with self._losses.watching():
                yield
        except SandboxTimeoutError:
            self._losses.require_intact()  # the host may have taken the time
            raise
        except NotFound:
            await self._losses.review(self.sandbox)  # it may be the sandbox that is missing
            self._losses.require_intact()
            raise
        except GuestError as error:
            if self._sample.is_being_scored:
                self._forfeit = self._sample.forfeit = str(error)
            elif isinstance(error, GuestDiskFull):
                raise _FileRefused(str(error)) from error
            else:
                raise _Wrecked(str(error)) from error

    @asynccontextmanager
    async def _on_file(self, file: str, user: str | None) -> AsyncIterator[None]:
        if user is not None and (not user or user.startswith(PRIVILEGED)):
            raise SandboxUserUnsupportedError(f"{user!r} is not the name of a user")
        try:
            async with self._acting():
                yield
        except UnknownUser as error:
            raise SandboxUserUnsupportedError(str(error)) from error
        except AenvError as error:
            reason = str(error).rpartition(": ")[2]
            typed = OSError(_ERRNOS.get(reason, errno.EINVAL), reason, file)
            if isinstance(typed, _KNOWN_TO_INSPECT):
                raise typed from error
            raise _FileRefused(str(error)) from error


async def environments_of(
    sample: Sample, services: Sequence[str], plan: Plan
) -> dict[str, SandboxEnvironment]:
    """In their order. One that has done its work and exited is left out."""
    with sample.losses.watching():
        asked = [sample.box.exec(["/bin/sh", "-c", "pwd"], service=each) for each in services]
    environments: dict[str, SandboxEnvironment] = {}
    for service, asking in zip(services, asked, strict=True):
        may_have_exited = nullcontext() if service == plan.default else suppress(ServiceExited)
        with may_have_exited, sample.losses.watching():
            cwd = os.fsdecode((await asking).stdout.removesuffix(b"\n")) or "/"
            ports = plan.ports_of(service)
            forwards = [(port.inner, await sample.publish(service, port)) for port in ports]
            environments[service] = AenvEnvironment(sample, service, cwd, forwards)
    return environments


def _as_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data
