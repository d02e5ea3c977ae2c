"""What the Helm chart's pods run: `python -m aenv_workers.worker.pod STEP`.

These are a worker's start and its preStop hook, and the probes that Kubernetes cannot make itself.
Only the start reads the settings file, as an upgrade replaces that under a pod that still runs.
"""

import asyncio
import hashlib
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError

from aenv_broker.concurrency import time_limit
from aenv_broker.connection import connect
from aenv_broker.errors import (
    AenvError,
    BrokerUnavailable,
    ConfigError,
    NodeUnavailable,
    NotFound,
)
from aenv_broker.home import Home, local_host
from aenv_broker.lifecycle import State
from aenv_broker.models import SandboxInfo
from aenv_broker.records import NodeRecords
from aenv_broker.records.runners import RunnerRecords
from aenv_broker.retry import retrying
from aenv_broker.rpc import NoArguments
from aenv_broker.settings import load_settings
from aenv_workers.keeper.calls import LIST
from aenv_workers.keeper.confinement.hierarchies import own_memory_cgroups
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.sockets import LocalPeer

T = TypeVar("T")

_DRAINED_BY_HOOK = "aenv:draining-to-stop"
"""The nodes whose drain ends at their next start. In Redis, as a host may get a new disk."""

_ID_LENGTH, _DIGEST_LENGTH = 63, 8
_DISK_RESERVE_PERCENT = 16  # by default, the kubelet evicts pods once less than 15% is free
_ANSWER_SECONDS = 5
_REDIS_SECONDS = 30
_PAUSE_SECONDS = 5
_LOSE_NOTHING = frozenset({State.PAUSING, State.PAUSED, State.KILLING, State.KILLED, State.FAILED})


def node_id(name: str) -> str:
    """For a Kubernetes node, whose name may have dots and 253 characters."""
    plain = re.sub(r"[^a-z0-9]", "-", name)
    if plain == name and len(name) <= _ID_LENGTH:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{plain[: _ID_LENGTH - _DIGEST_LENGTH - 1]}-{digest}"


class WorkerPod:
    def __init__(self) -> None:
        self._node, self._home = node_id(_variable("NODE_NAME")), Home.from_environment()
        self._layout = NodeLayout.of(self._home, self._node)
        self._joined_file = self._home.path / "joined"

    def start(self) -> NoReturn:
        """It starts no process: the keeper can divide its cgroup only if it is alone there."""
        ours = {"AENV_NODE_ID": self._node}
        if "reserve_mb" not in load_settings().storage.model_fields_set:
            disk_mb = shutil.disk_usage(self._home.path).total >> 20
            ours["AENV_STORAGE_RESERVE_MB"] = str(disk_mb * _DISK_RESERVE_PERCENT // 100)
        self._joined_file.unlink(missing_ok=True)
        die_one_at_a_time(own_memory_cgroups(Path("/proc/self")))
        undraining = retrying(
            lambda: _ask(self._undrain), BrokerUnavailable, 1, outage=_REDIS_SECONDS
        )
        asyncio.run(undraining)
        os.execvpe("aenv", ["aenv", "worker"], os.environ | ours)

    def check_ready(self) -> None:
        """An outage changes nothing, as a rollout replaces all pods that are not ready at once."""
        try:
            is_up = asyncio.run(_ask(lambda redis: NodeRecords(redis).find(self._node)))
        except BrokerUnavailable:
            if self._joined_file.exists():
                return
            raise
        if not is_up:
            self._joined_file.unlink(missing_ok=True)
            raise NodeUnavailable(f"node {self._node} holds no lease")
        self._joined_file.touch()

    def check_alive(self) -> None:
        """A restart ends every guest, so it asks only the keeper, which restarts all the rest."""
        keeper = LocalPeer(self._layout.launcher_socket(0), "the keeper", NodeUnavailable)
        asyncio.run(keeper.call(LIST, NoArguments(), _ANSWER_SECONDS))

    def drain(self, seconds: float) -> None:
        """Again and again while a stop would end a sandbox: it may finish, or room may appear."""
        deadline = time.monotonic() + seconds
        while True:
            with suppress(BrokerUnavailable, subprocess.TimeoutExpired):
                if asyncio.run(_ask(self._note_drain)):
                    command = "aenv", "node", "drain", self._node
                    subprocess.run(command, timeout=deadline - time.monotonic())
            if not (running := sum(map(_would_end, self._layout.records.glob("*")))):
                return
            if time.monotonic() + _PAUSE_SECONDS >= deadline:
                raise NodeUnavailable(f"{running} of the sandboxes did not move in {seconds:g} s")
            time.sleep(_PAUSE_SECONDS)

    async def _note_drain(self, redis: Any) -> bool:
        """Returns whether the node is up. A drain that an operator began is not ours to end."""
        info = await NodeRecords(redis).find(self._node)
        if info and not info.draining:
            await redis.sadd(_DRAINED_BY_HOOK, self._node)
        return bool(info)

    async def _undrain(self, redis: Any) -> None:
        if await redis.sismember(_DRAINED_BY_HOOK, self._node):
            with suppress(NotFound):  # somebody has undrained it already
                await NodeRecords(redis).set_draining(self._node, False)
            await redis.srem(_DRAINED_BY_HOOK, self._node)


def die_one_at_a_time(cgroups: Iterable[tuple[int, Path]]) -> None:
    """The kubelet has the kernel kill a whole container for lack of memory: here, every guest."""
    if own := next((folder for version, folder in cgroups if version == 2), None):
        with suppress(OSError):  # cgroup v2 is mounted, but without the memory controller
            if (switch := own / "memory.oom.group").read_text().strip() == "1":
                switch.write_text("0")


def check_runner() -> None:
    runners = asyncio.run(_ask(lambda redis: RunnerRecords(redis).all()))
    if not any(name.endswith(f"@{socket.gethostname()}") for name in runners):
        raise NodeUnavailable("the runner holds no lease")


def check_gateway() -> None:
    """With a CORS preflight, which needs neither a key nor Redis."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # it sends nothing secret
    address = local_host(_variable("AENV_GATEWAY_LISTEN")), int(_variable("AENV_GATEWAY_PORT"))
    gateway = HTTPSConnection(*address, timeout=_ANSWER_SECONDS, context=context)
    headers = {"Origin": "null", "Access-Control-Request-Method": "GET"}
    try:
        gateway.request("OPTIONS", "/health", headers=headers)
        gateway.getresponse()
    except (OSError, HTTPException) as error:
        raise NodeUnavailable(f"the gateway did not answer: {error!r}") from None


def _would_end(record: Path) -> bool:
    """By the node's own files, which are right even while Redis is away."""
    try:
        info = SandboxInfo.model_validate_json(record.read_bytes().partition(b"\n")[0])
    except FileNotFoundError:
        return False
    except ValidationError:  # it is being written
        return True
    return info.state not in _LOSE_NOTHING


async def _ask(question: Callable[[Any], Awaitable[T]]) -> T:
    late = BrokerUnavailable(f"Redis did not answer within {_ANSWER_SECONDS} s")
    async with time_limit(_ANSWER_SECONDS, late), connect(_variable("AENV_REDIS_URL")) as redis:
        await redis.set("aenv:probe", "", ex=1)  # one that takes no writes lets every lease lapse
        return await question(redis)


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise ConfigError(f"{name} is not set: this is for the pods of deploy/helm/aenv")
    return value


def run(arguments: list[str]) -> None:
    match arguments:
        case ["start-worker"]:
            WorkerPod().start()
        case ["worker-ready"]:
            WorkerPod().check_ready()
        case ["worker-alive"]:
            WorkerPod().check_alive()
        case ["drain", seconds] if seconds.isdecimal():
            WorkerPod().drain(int(seconds))
        case ["runner-ready"]:
            check_runner()
        case ["runner-alive"]:
            with suppress(BrokerUnavailable):
                check_runner()
        case ["gateway-alive"]:
            check_gateway()
        case _:
            raise ConfigError(f"there is no step {' '.join(arguments)!r}")


if __name__ == "__main__":
    try:
        run(sys.argv[1:])
    except (AenvError, OSError) as error:
        sys.exit(str(error))
