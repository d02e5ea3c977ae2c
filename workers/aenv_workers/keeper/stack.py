"""The embedded stack: Redis, nodes, runners, a gateway and Flower, under one supervisor."""

import asyncio
import os
import secrets
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path

from aenv_broker.concurrency import start_task
from aenv_broker.connection import connect
from aenv_broker.errors import AenvError, BrokerUnavailable, SetupError
from aenv_broker.home import Home, StackInfo, local_host, noting_refusal, read_refusal
from aenv_broker.records import NodeRecords
from aenv_broker.records.runners import RunnerRecords
from aenv_broker.settings import Settings
from aenv_workers.keeper.node import WORKER_GRACE
from aenv_workers.keeper.rotation import rotate
from aenv_workers.system.background import every
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.files import replace_file, sole_owner
from aenv_workers.system.processes import Child, Supervised, on_exit, own_command, stop_event
from aenv_workers.system.sockets import LOOPBACK, claim_port
from aenv_workers.system.tools import find_tool

_START_SECONDS = 600
_POLL_SECONDS, _ROTATING_SECONDS = 0.05, 1
_FLOWER_USER = "aenv"
_GATEWAY_GRACE, _RUNNER_GRACE = 15, 60


async def run_stack(home: Home, settings: Settings, owner: int | None = None) -> None:
    """Runs until a signal, or until the process `owner` ends."""
    stopping = stop_event()
    if owner:
        on_exit(owner, stopping.set)
    with ExitStack() as held:
        held.enter_context(sole_owner(home.lock_file, "a stack"))
        held.enter_context(noting_refusal(home.refusal_file))
        home.stack_file.unlink(missing_ok=True)
        stack = Stack(home, settings, stopping, held)
        with suppress(_Interrupted):
            await stack.run()
        if stack.refusal:
            raise stack.refusal


class Stack:
    def __init__(
        self, home: Home, settings: Settings, stopping: asyncio.Event, held: ExitStack
    ) -> None:
        self._home = home
        self._settings = settings
        self._stopping = stopping
        self._redis_password = _secret(home.path / "redis.password")
        self._flower_password = _secret(home.path / "flower.password")
        self._redis_port = claim_port(settings.stack.redis_port, held)
        self._flower_port = claim_port(settings.stack.flower_port, held)
        gateway_port = settings.gateway.port if settings.stack.gateway_enabled else 0
        self._gateway = settings.gateway.model_copy(update={"port": claim_port(gateway_port, held)})
        self._redis_url = f"redis://:{self._redis_password}@{LOOPBACK}:{self._redis_port}/0"
        prefix = settings.node.id or "node"
        self._nodes = [f"{prefix}-{number + 1}" for number in range(settings.stack.nodes)]
        self._redis_pid: int | None = None
        self._logged_before: dict[str, int] = {}
        """How much of each log is from earlier runs."""
        self._ready = False
        self.refusal: AenvError | None = None

    async def run(self) -> None:
        self._home.logs.mkdir(exist_ok=True)
        async with AsyncExitStack() as undo:
            undo.callback(self._home.stack_file.unlink, missing_ok=True)
            undo.callback(start_task(every(_ROTATING_SECONDS, self._rotate_logs)).cancel)
            redis = await undo.enter_async_context(Supervised("Redis", self._start_redis, 30))
            client = await undo.enter_async_context(connect(self._redis_url))
            records = NodeRecords(client)
            await self._until(records.all, {"redis": redis})
            for node in self._nodes:  # a lease may be left from a stack that crashed
                await records.withdraw(node)

            nodes = {node: self._supervise_node(node) for node in self._nodes}
            for node_keeper in nodes.values():
                await node_keeper.__aenter__()
            undo.push_async_callback(_stop_together, list(nodes.values()))
            names = (f"runner-{number + 1}" for number in range(self._settings.stack.runners))
            runners = {
                name: Supervised(name, partial(self._start_runner, name), _RUNNER_GRACE)
                for name in names
            }
            for runner in runners.values():
                await runner.__aenter__()
            undo.push_async_callback(_stop_together, list(runners.values()))
            if self._settings.stack.gateway_enabled:
                gateway = Supervised("the gateway", self._start_gateway, _GATEWAY_GRACE)
                await undo.enter_async_context(gateway)
                serves = partial(_accepts, local_host(self._gateway.listen), self._gateway.port)
                await self._until(serves, {"gateway": gateway, **nodes})
            await self._until(partial(self._nodes_serve, records), nodes)
            await self._until(partial(_run, RunnerRecords(client), len(runners)), runners)

            if self._settings.stack.flower_enabled:
                flower = await undo.enter_async_context(Supervised("Flower", self._start_flower, 0))
                serves = partial(_accepts, LOOPBACK, self._flower_port)
                await self._until(serves, {"flower": flower})
            self._ready = True
            self._write_stack_file()
            await self._stopping.wait()

    async def _until(
        self, check: Callable[[], Awaitable[object]], children: dict[str, Supervised]
    ) -> None:
        """Wait for `check` to pass. Restarting would not mend a child that exits meanwhile."""
        for _ in range(int(_START_SECONDS / _POLL_SECONDS)):
            with suppress(BrokerUnavailable, OSError):
                await check()
                return
            if self._stopping.is_set():
                raise _Interrupted
            for name, child in children.items():
                if child.exits:
                    logged = (self._home.logs / f"{name}.log").read_bytes()
                    log = logged[self._logged_before[name] :].decode(errors="replace")
                    raise SetupError("\n".join((f"{name} did not start:", *log.splitlines()[-10:])))
            await asyncio.sleep(_POLL_SECONDS)
        raise SetupError(f"the stack was not up after {_START_SECONDS} s; see {self._home.logs}")

    async def _rotate_logs(self) -> None:
        for log in self._home.logs.glob("*.log"):
            rotate(log, self._settings.stack.log_mb << 20)

    async def _nodes_serve(self, records: NodeRecords) -> None:
        if not {node.id for node in await records.all()}.issuperset(self._nodes):
            raise ConnectionRefusedError

    def _write_stack_file(self) -> None:
        flower_url = f"http://{LOOPBACK}:{self._flower_port}"
        api_url = self._gateway.url()
        info = StackInfo(
            pid=os.getpid(),
            ready=self._ready,
            redis_url=self._redis_url,
            redis_pid=self._redis_pid,
            flower_url=flower_url if self._settings.stack.flower_enabled else None,
            flower_user=_FLOWER_USER,
            flower_password=self._flower_password,
            nodes=self._nodes,
            base_template=self._gateway.base_template,
            api_url=api_url if self._settings.stack.gateway_enabled else None,
            api_key=self._gateway.api_key,
            api_certificate=self._gateway.tls_certificate,
            api_ca=self._gateway.tls_ca,
        )
        replace_file(self._home.stack_file, info.model_dump_json().encode())

    def _start(self, name: str, argv: Sequence[str], cwd: Path, **environment: str) -> Child:
        # Children get their settings from us alone. Secrets stay off command lines.
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("CELERY_", "FLOWER_"))
        }
        with (self._home.logs / f"{name}.log").open("ab") as log:
            self._logged_before.setdefault(name, log.tell())
            return Child(
                argv,
                orphan_signal=signal.SIGTERM,
                cwd=cwd,
                env=inherited | environment,
                stdout=log,
                stderr=log,
            )

    def _start_redis(self) -> Child:
        folder = self._home.path / "redis"
        folder.mkdir(mode=0o700, exist_ok=True)
        configuration = (
            f"bind {LOOPBACK}",
            f"port {self._redis_port}",
            f"requirepass {self._redis_password}",
            "appendonly yes",
            "auto-aof-rewrite-min-size 16mb",
            'save ""',
            "client-output-buffer-limit pubsub 256mb 0 0",  # a result can be tens of megabytes
        )
        replace_file(folder / "redis.conf", "\n".join(configuration).encode())
        server = find_tool("redis-server", "redis-server")
        child = self._start("redis", [server, "redis.conf"], folder)
        self._redis_pid = child.pid
        self._write_stack_file()
        return child

    def _supervise_node(self, node: str) -> Supervised:
        first_port = self._settings.node.data_port
        own = {"id": node, "data_port": first_port and first_port + self._nodes.index(node)}
        settings = self._child_settings(node=self._settings.node.model_copy(update=own))

        def start() -> Child:
            return self._start(node, own_command("node"), self._home.path, AENV_SETTINGS=settings)

        def exited() -> None:
            if refusal := read_refusal(NodeLayout.of(self._home, node).refusal_file):
                self.refusal = refusal
                self._stopping.set()

        return Supervised(node, start, WORKER_GRACE + 60, exited)

    def _start_gateway(self) -> Child:
        settings = self._child_settings(gateway=self._gateway)
        argv = [sys.executable, "-P", "-m", "aenv_gateway"]
        return self._start("gateway", argv, self._home.path, AENV_SETTINGS=settings)

    def _start_runner(self, name: str) -> Child:
        (scratch := self._home.path / "tmp").mkdir(mode=0o700, exist_ok=True)
        argv = [sys.executable, "-P", "-m", "aenv_client.runner"]
        ours = {"AENV_SETTINGS": self._child_settings(), "TMPDIR": str(scratch)}
        return self._start(name, argv, self._home.path, **ours)

    def _start_flower(self) -> Child:
        return self._start(
            "flower",
            own_command("flower"),
            self._home.logs,
            AENV_SETTINGS=self._child_settings(),
            FLOWER_PORT=str(self._flower_port),
            FLOWER_BASIC_AUTH=f"{_FLOWER_USER}:{self._flower_password}",
        )

    def _child_settings(self, **changes: object) -> str:
        changes["redis_url"] = self._redis_url
        return self._settings.model_copy(update=changes).model_dump_json()


class _Interrupted(Exception):
    """The stack was told to stop before it was up."""


async def _accepts(host: str, port: int) -> None:
    _, writer = await asyncio.open_connection(host, port)
    writer.close()


async def _run(runners: RunnerRecords, count: int) -> None:
    if len(await runners.all()) < count:
        raise ConnectionRefusedError


async def _stop_together(children: list[Supervised]) -> None:
    await asyncio.gather(*(child.__aexit__() for child in children))


def _secret(file: Path) -> str:
    if not file.exists():
        replace_file(file, secrets.token_hex(16).encode(), durable=True)
    return file.read_text()
