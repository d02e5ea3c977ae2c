"""The way in: connect to a fleet, or start a private one."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from celery import Celery

from aenv_broker.egress import EgressLike, as_egress
from aenv_broker.errors import BrokerUnavailable, IllegalState, InvalidRequest, NodeUnavailable
from aenv_broker.home import Home
from aenv_broker.models import BASE_TEMPLATE, JobInfo, NodeInfo, OnTimeout, new_id
from aenv_broker.records.runners import RunnerRecords
from aenv_broker.reports import NodeLoad
from aenv_broker.rpc import NoArguments
from aenv_broker.settings import load_settings
from aenv_client import _stack, lookup, signatures
from aenv_client._placement.create import create
from aenv_client._placement.drain import Drain, Drained
from aenv_client._placement.reserve import DEFAULT_WAIT
from aenv_client._transport.session import Report, Session
from aenv_client.batches import Batch
from aenv_client.batches._catalog import Catalog
from aenv_client.batches._submission import Submission
from aenv_client.builds import Builds
from aenv_client.files import AnyPath
from aenv_client.jobs import Job, cancel, close_all, job_id
from aenv_client.operation import Operation
from aenv_client.rollouts._runner import grade_apart
from aenv_client.rollouts._supply import CONCURRENCY, RETRIES, WAIT_SECONDS, RunOptions, Supply
from aenv_client.rollouts.episodes import Act, Episode, Graders, SandboxSpec, Setup, Source, Sources
from aenv_client.rollouts.grading.grader import Grade, Grader
from aenv_client.rollouts.map import Rollouts, Tasks, groups_of
from aenv_client.rollouts.task_file import declare_tasks, tasks_in
from aenv_client.sandbox import Sandbox
from aenv_client.snapshot import Snapshot
from aenv_client.store import Store
from aenv_client.templates import Template, TemplateMaker, delete_template
from aenv_client.templates._compose import ComposeBuild
from aenv_client.templates._compose_file import read_compose_file
from aenv_client.templates._context import read_dockerfile
from aenv_tasks import catalog, data_port
from aenv_tasks.catalog import BuildRequest, CreateRequest, PullRequest, TemplateRequest
from aenv_tasks.containers import Drive

T = TypeVar("T")
V = TypeVar("V")

_USAGE_SECONDS = 10
_MAX_PAGE = 1000


class _MapOptions(TypedDict, Generic[T], total=False):
    source: Sources[T]
    setup: Setup[T] | None
    forks: int
    grader: Graders[T]
    timeout: float
    concurrency: int
    retries: int
    wait: float
    name: str


class Fleet:
    """Safe to share between threads and event loops, but not across `os.fork`."""

    def __init__(self, session: Session, undo: ExitStack) -> None:
        """Use `connect` or `local`."""
        self._session = session
        self._undo = undo
        self._maker = TemplateMaker(session)
        self.store = Store(session)
        self.builds = Builds(session)
        self._open_jobs: set[Job] = set()
        undo.callback(session.close)
        undo.callback(close_all, self._open_jobs)
        self._is_closing = False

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
        settings = _stack.private(settings, keep_repository=bool(config))
        settings = settings.changed("stack", nodes=nodes)
        with ExitStack() as undo:
            home = Home(Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="aenv-"))))
            stack = _stack.start(home, settings, owner=os.getpid())
            undo.callback(_stack.stop, home)
            return cls(Session(stack.redis_url), undo.pop_all())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, KeyboardInterrupt | asyncio.CancelledError):
            self._session.abandon()
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await asyncio.to_thread(self.__exit__, _, error, __)

    def close(self) -> None:
        """Its open jobs are closed. Other sandboxes of a shared fleet live on.

        Operations that still need this process get a few seconds to end.
        """
        self._is_closing = True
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
        auto_resume: bool = False,
        paused_retention: float | None = None,
        egress: EgressLike | None = None,
        needs_network: bool = False,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        drives: Mapping[str, Drive] | None = None,
        entrypoint: bool = False,
        cmd: Sequence[str] | None = None,
        healthcheck: bool = True,
        metadata: Mapping[str, str] | None = None,
        job: Job | str | None = None,
        node: str | None = None,
        labels: Mapping[str, str] | None = None,
        wait: float = DEFAULT_WAIT,
    ) -> Operation[Sandbox]:
        """Start a sandbox from a snapshot, which fixes its size, from a template, or from an image.

        An image is pulled the first time. After `timeout` seconds the sandbox is paused, or killed
        if `on_timeout` says so. With `auto_resume`, a call to a paused sandbox resumes it; one that
        stays paused for `paused_retention` seconds is killed. `env` and `user` are its commands'
        defaults. It runs on a lightly loaded node that has all of `labels`. If those are full, it
        waits its turn for up to `wait` seconds. If its `egress` is closed only for now, say that it
        `needs_network`, so that its node can give it one.

        `drives` are mounted at their paths. With `entrypoint` it begins with the image's ENTRYPOINT
        and CMD running, or `cmd` in place of CMD, and unless `healthcheck` is off, healthy.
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
            auto_resume=auto_resume,
            paused_retention=paused_retention,
            env=env or {},
            user=user,
            drives=drives or {},
            entrypoint=entrypoint,
            cmd=cmd,
            healthcheck=healthcheck,
            metadata=metadata or {},
            labels=labels or {},
            job=job_id(job),
            egress=None if egress is None else as_egress(egress),
            needs_network=needs_network,
        )
        handle = partial(Sandbox, self._session)
        return create(self._session, request, node, wait, self._maker.pull, handle)

    @overload
    def map(
        self,
        act: Callable[[Episode[T]], Awaitable[V]],
        tasks: Tasks[T],
        **options: Unpack[_MapOptions[T]],
    ) -> Rollouts[T, V]: ...

    @overload
    def map(
        self, act: Callable[[Episode[T]], V], tasks: Tasks[T], **options: Unpack[_MapOptions[T]]
    ) -> Rollouts[T, V]: ...

    def map(
        self,
        act: Act[T, V],
        tasks: Tasks[T],
        *,
        source: Sources[T] = BASE_TEMPLATE,
        setup: Setup[T] | None = None,
        forks: int = 1,
        grader: Graders[T] = None,
        timeout: float = 3600,
        concurrency: int = CONCURRENCY,
        retries: int = RETRIES,
        wait: float = WAIT_SECONDS,
        name: str = "map",
    ) -> Rollouts[T, V]:
        """For each task, `setup(box, task)` once, then `act(episode)` in each of `forks` copies.

        Either may be `async`. `source` and `grader` may be functions of the task. Each episode
        gives one result, as it ends. Only the infrastructure's failures are retried.
        """
        if not callable(act):
            raise InvalidRequest("act must be a function of an episode")
        options = RunOptions.checked(concurrency=concurrency, retries=retries, wait=wait, name=name)
        groups = groups_of(tasks, source, setup, grader, forks, timeout)
        return Rollouts(Supply(self, options), groups, act)

    def submit(
        self,
        tasks: AnyPath | Iterable[Mapping[str, object]],
        *,
        concurrency: int = CONCURRENCY,
        retries: int = RETRIES,
        wait: float = WAIT_SECONDS,
        name: str | None = None,
        local_files: bool = True,
    ) -> Operation[Batch]:
        """Hand declared episodes over to the fleet's runners: a task file, or what its lines hold.

        Once this has ended, the batch needs neither this process nor its files. For tasks from
        someone who must not read this machine's files and images, turn `local_files` off.
        """
        if isinstance(tasks, str | os.PathLike):
            declared = tasks_in(Path(tasks).absolute(), local_files=local_files)
            usual_name = Path(tasks).name[:256]
        elif isinstance(tasks, Iterable) and not isinstance(tasks, Mapping | bytes):
            declared, usual_name = declare_tasks(tasks, local_files=local_files), "batch"
        else:
            raise InvalidRequest(f"tasks must be a path or a list, not {type(tasks).__name__}")
        terms = {"concurrency": concurrency, "retries": retries, "wait": wait}
        options = RunOptions.checked(**terms, name=usual_name if name is None else name)
        submission = Submission(self._session, self._maker.pull, options)

        async def submit(report: Report) -> Batch:
            return Batch(self._session, await submission.run(declared, (), report))

        return self._session.run_reporting(submit)

    def batch(self, batch_id: str) -> Operation[Batch]:
        """From any process."""
        request = catalog.BatchRequest.checked(batch=batch_id)

        async def find() -> Batch:
            return Batch(self._session, await Catalog(self._session).get(request.batch))

        return self._session.run(find())

    def batches(self) -> Operation[list[Batch]]:
        """Those of every client, oldest first."""

        async def find() -> list[Batch]:
            return [Batch(self._session, info) for info in await Catalog(self._session).all()]

        return self._session.run(find())

    def runners(self) -> Operation[list[str]]:
        """The names of those that are up. Without one, batches and signatures wait."""
        return self._session.read(RunnerRecords(self._session.redis).all)

    @cached_property
    def tasks(self) -> signatures.Tasks:
        """A Celery task for each operation, for `chain`, `group`, `chord` and `link`."""
        return signatures.Tasks(self.app)

    @property
    def app(self) -> Celery:
        """For Celery's calls that take one, such as `GroupResult.restore(id, app=fleet.app)`."""
        return self._session.app

    def operation(self, operation_id: str) -> Operation[Any]:
        """One that any process began, and that is under way or ended within the last hour."""
        return lookup.find(self._session, operation_id)

    def grade(
        self,
        box: Sandbox,
        grader: Grader,
        *,
        source: Source | SandboxSpec,
        wait: float = WAIT_SECONDS,
    ) -> Operation[Grade]:
        """Grade its work in a fresh sandbox from `source`, which no agent may have touched."""
        options = RunOptions.checked(concurrency=1, retries=0, wait=wait, name="grade")
        supply = Supply(self, options)
        return box._session.run(grade_apart(supply, box, grader, SandboxSpec.of(source)))

    def job(self, name: str = "", *, lease: float = 30) -> Job:
        """Begin a job. What is made with `job=` it, and any fork of that, goes when it ends.

        If this process dies, it ends `lease` seconds later.
        """
        if self._is_closing:  # or a `map` that is under way would begin one that nobody closes
            raise IllegalState("the fleet is closed")
        job = Job(self._session, name, lease, on_closed=self._open_jobs.discard)
        self._open_jobs.add(job)
        return job

    def jobs(self, *, ended: bool = False) -> Operation[list[JobInfo]]:
        """Those of every client, oldest first. `ended` adds those that ended in the last day."""
        return self._session.run(self._session.jobs.all(ended=ended))

    def cancel_job(self, job: str) -> Operation[None]:
        """As `Job.close`, by its id and from any process."""
        return self._session.run(cancel(self._session, job))

    def pull(self, reference: str, *, name: str | None = None) -> Operation[Template]:
        """Make a template of an image in a registry, or of `oci:DIR` or `docker-archive:FILE` here.

        Unlike `create`, it always asks the registry what the tag means now.
        """
        request = PullRequest.checked(reference=reference, name=name)

        async def pull(report: Report) -> Template:
            return Template(self._session, await self._maker.pull(request, report))

        return self._session.run_reporting(pull, ending_in=catalog.PULL)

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
            upload_id=new_id("context"),
            args=args or {},
            target=target,
            cache=cache,
            vcpu=vcpu,
            memory_mb=memory_mb,
            disk_mb=disk_mb,
            timeout=timeout,
            service={"start": start, "ready": ready, "ready_timeout": ready_timeout},
        )

        async def build(report: Report) -> Template:
            info = await self._maker.build(request, folder, file, report, on_log)
            return Template(self._session, info)

        return self._session.run_reporting(build, ending_in=catalog.BUILD)

    def build_compose(
        self,
        files: AnyPath | Sequence[AnyPath] = "compose.yaml",
        *,
        name: str,
        service: str | None = None,
        folder: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        cache: bool = True,
        vcpu: int | None = None,
        memory_mb: int | None = None,
        disk_mb: int | None = None,
        timeout: float = 3600,
        ready_timeout: float = 120,
        egress: EgressLike | None = None,
        on_log: Callable[[str], object] | None = None,
    ) -> Operation[Template]:
        """Make a template in which a Compose file's services are all up, and healthy.

        Later files override earlier ones. Their paths start at `folder`, by default the first
        one's, and their variables come from `env` and then from this process. Calls that name no
        service go to `service`: by default `main`, or `default`, or else the file's first.
        The services start under `egress`, and start anew for sandboxes with another policy.
        """
        given = [files] if isinstance(files, str | os.PathLike) else files
        if not (paths := [Path(file).absolute() for file in given]):
            raise InvalidRequest("name at least one Compose file")
        start = Path(folder).absolute() if folder else None
        terms = {"vcpu": vcpu, "memory_mb": memory_mb, "disk_mb": disk_mb, "timeout": timeout}
        policy = None if egress is None else as_egress(egress)

        async def build(report: Report) -> Template:
            file = await asyncio.to_thread(read_compose_file, paths, start, env or {}, service)
            making = ComposeBuild(self._session, self._maker, terms, report, on_log)
            info = await making.run(
                file, cache=cache, name=name, ready_timeout=ready_timeout, egress=policy
            )
            return Template(self._session, info)

        return self._session.run_reporting(build, ending_in=catalog.COMPOSE)

    def template(self, name: str) -> Operation[Template]:
        request = TemplateRequest.checked(template=name)
        handle = partial(Template, self._session)
        return self._session.submit_anywhere(catalog.FIND_TEMPLATE, request, handle)

    def templates(self) -> Operation[list[Template]]:
        """One for each name, pulled images among them. `base` is built in, and not listed."""
        return self._session.submit_anywhere(
            catalog.LIST_TEMPLATES,
            NoArguments(),
            lambda found: [Template(self._session, info) for info in found.templates],
        )

    def delete_template(self, name: str) -> Operation[None]:
        """As `Template.delete`, even for one that is damaged or for another architecture."""
        return delete_template(self._session, name)

    def sandbox(self, sandbox_id: str) -> Operation[Sandbox]:
        async def find() -> Sandbox:
            return Sandbox(self._session, await self._session.sandboxes.get(sandbox_id))

        return self._session.read(find)

    def sandboxes(self, *, ended: bool = False) -> Operation[list[Sandbox]]:
        """Oldest first. `ended` adds those that were killed or failed in the last day."""

        async def find() -> list[Sandbox]:
            infos = await self._session.sandboxes.all(ended=ended)
            return [Sandbox(self._session, i) for i in sorted(infos, key=lambda i: i.created_at)]

        return self._session.read(find)

    def sandbox_page(
        self, limit: int = 100, *, after: str | None = None, newest_first: bool = False
    ) -> Operation[list[Sandbox]]:
        """`after` is the `info.cursor` of the last one seen. A short page is the last."""
        if not 1 <= limit <= _MAX_PAGE:
            raise InvalidRequest(f"limit must be from 1 to {_MAX_PAGE}, not {limit}")

        async def find() -> list[Sandbox]:
            infos = await self._session.sandboxes.page(limit, after, newest_first=newest_first)
            return [Sandbox(self._session, info) for info in infos]

        return self._session.read(find)

    def snapshot(self, id_or_name: str) -> Operation[Snapshot]:
        async def find() -> Snapshot:
            return Snapshot(self._session, await self._session.snapshots.get(id_or_name))

        return self._session.read(find)

    def snapshots(self) -> Operation[list[Snapshot]]:
        async def find() -> list[Snapshot]:
            return [Snapshot(self._session, info) for info in await self._session.snapshots.all()]

        return self._session.read(find)

    def nodes(self) -> Operation[list[NodeInfo]]:
        return self._session.run(self._session.nodes.all())

    def drain(self, node: str) -> Operation[Drained]:
        """Give a node no new sandboxes, and move those that it has to other nodes.

        They keep their processes, open commands and timeouts. One that cannot move runs on.
        """
        session = self._session
        return session.run_reporting(lambda report: Drain(session, node, report).run())

    def undrain(self, node: str) -> Operation[None]:
        return self._session.run(self._session.nodes.set_draining(node, False))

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
