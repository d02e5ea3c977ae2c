"""The way in: connect to a fleet, or start a private one."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self

from aenv_broker.egress import EgressLike, as_egress
from aenv_broker.errors import AenvError, BrokerUnavailable, IllegalState, NodeUnavailable, NotFound
from aenv_broker.home import Home
from aenv_broker.models import BASE_TEMPLATE, Durability, NodeInfo, OnTimeout, SnapshotInfo, new_id
from aenv_broker.settings import load_settings
from aenv_broker.usage import NodeLoad
from aenv_client import _stack
from aenv_client._build_context import read_dockerfile
from aenv_client._local_images import LocalImage
from aenv_client._making import Maker
from aenv_client._operation import Operation
from aenv_client._sandbox import AnyPath, Sandbox
from aenv_client._session import Session
from aenv_client._snapshot import Snapshot
from aenv_client._store import Store
from aenv_client._template import Template, delete_template
from aenv_tasks import catalog, data_port
from aenv_tasks.requests import CreateRequest, NoArguments, StoredSnapshotRequest
from aenv_tasks.template_requests import BuildRequest, PullRequest, TemplateRequest

_USAGE_SECONDS = 10
_INDEX_TRIES, _INDEX_INTERVAL = 50, 0.2


class Fleet:
    """Safe to share between threads and event loops, but not across `os.fork`."""

    def __init__(self, session: Session, undo: ExitStack) -> None:
        """Use `connect` or `local`."""
        self._session = session
        self._undo = undo
        self._maker = Maker(session)
        self.store = Store(session)
        undo.callback(session.close)

    @classmethod
    def connect(cls, redis_url: str | None = None) -> Self:
        """By default to `AENV_REDIS_URL`, else to the stack that `aenv up` started."""
        return cls(Session(redis_url or find_redis_url()), ExitStack())

    @classmethod
    def local(
        cls, *, nodes: int | None = None, config: str | os.PathLike[str] | None = None
    ) -> Self:
        """Start a private stack. Closing the fleet stops it, and deletes all that it stored.

        Only a `config` that is given here can make it use a repository other than its own.
        """
        settings = load_settings(Path(config) if config else None)
        settings = settings if config else _stack.with_own_repository(settings)
        settings = _stack.adjusted(settings, nodes=nodes, redis_port=0, flower_enabled=False)
        with ExitStack() as undo:
            home = Home(Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="aenv-"))))
            stack = _stack.start(home, settings, owner=os.getpid())
            undo.callback(_stack.stop, home)
            return cls(Session(stack.redis_url), undo.pop_all())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Sandboxes of a shared fleet live on."""
        self._undo.close()

    def create(
        self,
        source: str | Snapshot | Template = BASE_TEMPLATE,
        *,
        vcpu: int | None = None,
        memory_mb: int | None = None,
        disk_mb: int | None = None,
        timeout: float | None = 600,
        on_timeout: OnTimeout = "pause",
        egress: EgressLike | None = None,
        node: str | None = None,
    ) -> Operation[Sandbox]:
        """Start a sandbox from a snapshot, which fixes its size, from a template, or from an image.

        An image is pulled the first time. After `timeout` seconds the sandbox is paused, or killed
        if `on_timeout` says so. By default it runs on the least loaded node.
        """
        may_pull = not isinstance(source, Template)
        if isinstance(source, Snapshot | Template):
            source = source.id if isinstance(source, Snapshot) else source.name
        request = CreateRequest.checked(
            sandbox=new_id("sb"),
            source=source,
            may_pull=may_pull,
            vcpu=vcpu,
            memory_mb=memory_mb,
            disk_mb=disk_mb,
            timeout=timeout,
            on_timeout=on_timeout,
            egress=None if egress is None else as_egress(egress),
        )
        return self._session.begin(partial(self._place_and_send, request, node))

    def pull(self, reference: str, *, name: str | None = None) -> Operation[Template]:
        """Make a template of an image in a registry, or of `oci:DIR` or `docker-archive:FILE` here.

        Unlike `create`, it always asks the registry what the tag means now.
        """
        request = PullRequest.checked(reference=reference, name=name)

        async def pull(operation: Operation[Template]) -> Template:
            return Template(self._session, await self._maker.pull(request, operation._report))

        return self._session.run_reporting(pull)

    def build(
        self,
        context: AnyPath = ".",
        *,
        name: str,
        dockerfile: AnyPath | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        cache: bool = True,
        vcpu: int | None = None,
        memory_mb: int | None = None,
        disk_mb: int | None = None,
        timeout: float = 3600,
        start: str | None = None,
        ready: str | None = None,
        ready_timeout: float = 120,
        on_log: Callable[[str], object] | None = None,
    ) -> Operation[Template]:
        """Make a template of a Dockerfile, by default the one in `context`.

        Its sandboxes begin with the command `start` already running, as it was once the command
        `ready` had succeeded. `on_log` is given the build's output as it comes, in another thread.
        """
        folder = Path(context).absolute()
        file = Path(dockerfile).absolute() if dockerfile else folder / "Dockerfile"
        request = BuildRequest.checked(
            name=name,
            dockerfile=read_dockerfile(file),
            parcel=new_id("context"),
            args=args or {},
            target=target,
            cache=cache,
            vcpu=vcpu,
            memory_mb=memory_mb,
            disk_mb=disk_mb,
            timeout=timeout,
            service={"start": start, "ready": ready, "ready_timeout": ready_timeout},
        )

        async def build(operation: Operation[Template]) -> Template:
            info = await self._maker.build(request, folder, file, operation._report, on_log)
            return Template(self._session, info)

        return self._session.run_reporting(build)

    def template(self, name: str) -> Operation[Template]:
        request = TemplateRequest.checked(template=name)

        async def find() -> Template:
            return Template(self._session, await self._session.ask(catalog.FIND_TEMPLATE, request))

        return self._session.run(find())

    def templates(self) -> Operation[list[Template]]:
        """One for each name, pulled images among them. `base` is built in, and not listed."""

        async def find() -> list[Template]:
            found = await self._session.ask(catalog.LIST_TEMPLATES, NoArguments())
            return [Template(self._session, info) for info in found.templates]

        return self._session.run(find())

    def delete_template(self, name: str) -> Operation[None]:
        """As `Template.delete`, even for one that is damaged or for another architecture."""
        return delete_template(self._session, name)

    def sandbox(self, sandbox_id: str) -> Operation[Sandbox]:
        async def find() -> Sandbox:
            return Sandbox(self._session, await self._session.sandboxes.get(sandbox_id))

        return self._session.run(find())

    def sandboxes(self, *, ended: bool = False) -> Operation[list[Sandbox]]:
        """Oldest first. `ended` adds those that were killed or failed in the last day."""

        async def find() -> list[Sandbox]:
            infos = await self._session.sandboxes.all(ended=ended)
            return [Sandbox(self._session, i) for i in sorted(infos, key=lambda i: i.created_at)]

        return self._session.run(find())

    def snapshot(self, id_or_name: str) -> Operation[Snapshot]:
        async def find() -> Snapshot:
            return Snapshot(self._session, await self._session.snapshots.get(id_or_name))

        return self._session.run(find())

    def snapshots(self) -> Operation[list[Snapshot]]:
        async def find() -> list[Snapshot]:
            return [Snapshot(self._session, info) for info in await self._session.snapshots.all()]

        return self._session.run(find())

    def nodes(self) -> Operation[list[NodeInfo]]:
        return self._session.run(self._session.nodes.all())

    def usage(self) -> Operation[list[NodeLoad]]:
        """What each node that answers, and each of its sandboxes, has been given and uses."""

        async def ask(node: NodeInfo) -> NodeLoad | None:
            with suppress(NodeUnavailable, TimeoutError):
                async with asyncio.timeout(_USAGE_SECONDS):
                    return await self._session.data.call(
                        node.id, data_port.READ_LOAD, NoArguments()
                    )
            return None

        async def ask_all() -> list[NodeLoad]:
            loads = await asyncio.gather(*map(ask, await self._session.nodes.all()))
            return [load for load in loads if load]

        return self._session.run(ask_all())

    async def _place_and_send(
        self, request: CreateRequest, chosen: str | None, operation: Operation[Sandbox]
    ) -> None:
        session, task, source = self._session, catalog.CREATE, request.source
        place = partial(
            session.nodes.place, request.sandbox, prefer=chosen or "", only_preferred=bool(chosen)
        )
        if LocalImage.parse(source):
            pulled = await self._maker.pull(
                PullRequest(reference=source), operation._report, chosen
            )
            source, node = pulled.name, await place()
        elif snapshot := await self._find_snapshot(source):
            task, source = catalog.RESTORE, snapshot.id
            uploaded = snapshot.durability == Durability.REPOSITORY
            if chosen and chosen != snapshot.node and not uploaded:
                await session.ask(
                    catalog.AWAIT_UPLOAD, StoredSnapshotRequest(snapshot=source), snapshot.node
                )
            node = await place(
                platform=None if chosen else snapshot.platform,  # a chosen node refuses for itself
                prefer=chosen or snapshot.node,
                only_preferred=bool(chosen) or not uploaded,
            )
        else:
            node = await place()
        request = request.model_copy(update={"source": source})

        def give_back(_: AenvError) -> None:
            with suppress(IllegalState):  # the fleet is closed, and the reservation will lapse
                session.run(session.nodes.unreserve(node, request.sandbox))

        operation.then(lambda _: None, on_error=give_back)
        await asyncio.to_thread(
            session.send, operation, task, request, node, partial(Sandbox, session)
        )

    async def _find_snapshot(self, source: str) -> SnapshotInfo | None:
        if source == BASE_TEMPLATE:
            return None
        try:
            return await self._session.snapshots.get(source)
        except NotFound:
            if await self._await_index():  # or the name would be taken for an image's
                return await self._find_snapshot(source)
            if source.startswith("snap-") and ":" not in source:
                raise
            return None

    async def _await_index(self) -> bool:
        """Returns whether Redis had yet to be filled from the repository."""
        session = self._session
        for tries in range(_INDEX_TRIES):
            if await session.snapshots.is_indexed():
                return tries > 0
            await asyncio.sleep(_INDEX_INTERVAL)
        await session.nodes.any()
        raise NodeUnavailable("Redis has lost its data, and no node has listed the repository yet")


def find_redis_url() -> str:
    if url := os.environ.get("AENV_REDIS_URL"):
        return url
    home = Home.from_environment()
    if stack := home.running_stack():
        return stack.redis_url
    if url := load_settings().redis_url:
        return url
    raise BrokerUnavailable(
        f"no stack is running in {home.path}: start one with `aenv up`, or set AENV_REDIS_URL"
    )
