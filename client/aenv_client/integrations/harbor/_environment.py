"""Harbor's `BaseEnvironment`, on a sandbox."""

import asyncio
import codecs
import hashlib
import logging
import re
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from uuid import UUID

from harbor.environments.base import (
    BaseEnvironment,
    ExecResult,
    OutputCallback,
    SandboxBuildFailedError,
)
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from aenv_broker.egress import Default, Egress
from aenv_broker.errors import AenvError, IllegalState, NotFound, ServiceExited
from aenv_broker.schema import MAX_SECONDS
from aenv_client import Drive, Fleet, Job, Operation, Process, Sandbox, Template
from aenv_client.integrations._entrypoints import may_have_entrypoint
from aenv_client.integrations._fleet import shared_fleet
from aenv_client.integrations._losses import EpisodeLost, LossTracker
from aenv_client.integrations._sizing import Size, size_for
from aenv_client.integrations._transcript import Transcript
from aenv_client.integrations.harbor._compose import MemoryLimits, Project, log_mounts
from aenv_client.integrations.harbor._downloads import download
from aenv_client.integrations.harbor._scoring import losses_of
from aenv_tasks.collecting import CUT_NOTICE
from aenv_tasks.containers import process_of

_USUAL_DISK_MB = 10 << 10
_SIDECARS = (1, 1024)  # vCPUs and MiB, for the guest's kernel and the services that have no limit
_READY_SECONDS = 120
_WAITING = ("sh", "-c", "sleep infinity")
_STREAMS = ("stdout", "stderr")

_builds: dict[tuple[object, ...], Operation[Template]] = {}
"""A job builds each task once. The next job does so again, from the cache, as a base may change."""
_limits: dict[str, MemoryLimits] = {}


class AenvOptions(EnvironmentOptions):
    labels: dict[str, str] = Field(
        default_factory=dict, description="Run only on nodes that have all of these."
    )
    egress: Default = Field(
        default="node", description="The network of a task that has no network_mode."
    )


class AenvEnvironment(BaseEnvironment):
    """Its sandbox belongs to a job of its own, and so cannot outlive `stop` or this process."""

    options_model = AenvOptions
    options: AenvOptions

    _job: Job | None = None
    _sandbox: Sandbox | None = None
    _running_at_start: Collection[str] = ()
    _context_id: UUID | None = None

    @property
    def context_id(self) -> UUID | None:
        return self._context_id

    @context_id.setter
    def context_id(self, trial: UUID | None) -> None:
        """Holds the tracker for the whole trial, even a regrade, which never starts this."""
        self._context_id, self._losses = trial, losses_of(trial)

    @staticmethod
    def type() -> str:
        return "aenv"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True,
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """Nodes overcommit, so a size is a limit and never a reservation."""
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            nodes = shared_fleet().nodes().get()
        except AenvError as error:
            raise SystemExit(f"aenv: {error}") from error
        if not nodes:
            raise SystemExit("aenv: the fleet has no node that is up")

    @property
    def sandbox(self) -> Sandbox:
        """For an agent that wants to snapshot, roll back or fork."""
        if not self._sandbox:
            raise IllegalState("the environment is not running")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        self._losses.require_intact()
        try:
            await self._start(force_build)
        except BaseException as error:  # Harbor's timeout too: no agent has had a hand in it
            self._losses.lose(error)
            raise

    async def _start(self, force_build: bool) -> None:
        try:
            fleet = await asyncio.to_thread(shared_fleet)
            self._job = fleet.job(f"harbor {_as_name(self.session_id)}")
            self._sandbox = await self._launch(fleet, force_build)
            if self._uses_compose:
                self._running_at_start = {p.process.id for p in await self._sandbox.processes()}
            await self._make_folders()
            await self._upload_environment_dir_after_start()
        except AenvError as error:
            if error.blame == "caller":
                raise SandboxBuildFailedError(str(error)) from error
            raise self._losses.lose(error) from error

    async def stop(self, delete: bool) -> None:
        """Unless it is to be deleted, it is kept as a snapshot."""
        job, sandbox = self._job, self._sandbox
        self._job = self._sandbox = None
        if not job:
            return
        try:
            async with job:
                if sandbox:
                    await self._losses.review(sandbox)
                if sandbox and not delete:
                    await self._keep(sandbox)
        except AenvError as error:  # the job's lease sees to it
            self.logger.warning("Could not close %s: %s", job.id, error)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self._run(
            ["bash", "-c", command],
            timeout_sec,
            self._resolve_user(user),
            env=self._merge_env(env),
            cwd=cwd or self.task_env_config.workdir,
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """A sidecar gets none of the task's settings, and need not have bash."""
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        argv = ["sh", "-c", command]
        return await self._run(argv, timeout_sec, user, env=env, cwd=cwd, service=service)

    async def stop_service(self, service: str) -> None:
        with self._losses.watching():
            process = self.sandbox.process(process_of(service))
            await process.kill()
            await process.wait()

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with self._losses.watching():
            await self.sandbox.upload(source_path, target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(source_path, Path(target_path), service, may_be_link=False)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(source_dir, Path(target_dir), service, may_be_link=True)

    async def attach(self) -> None:
        """In a child, as this process must live on for the sandbox to."""
        aenv = sys.executable, "-c", "from aenv_client.cli import main; main()"
        cwd = ("--cwd", workdir) if (workdir := self.task_env_config.workdir) else ()
        shell = await asyncio.create_subprocess_exec(*aenv, "shell", *cwd, self.sandbox.id)
        await shell.wait()

    @asynccontextmanager
    async def phase(self, *, opened: bool) -> AsyncIterator[None]:
        """It is `opened` if it asks for the public network, which the task as a whole may not."""
        async with AsyncExitStack() as undo:
            if opened:
                await self._set_egress(Egress(default="open"))
                undo.push_async_callback(self._set_egress, self._egress(self.network_policy))
            async with self._losses.timing(self.sandbox):
                yield

    async def _download(
        self, source: str, target: Path, service: str | None, *, may_be_link: bool
    ) -> None:
        sidecar = None if self.is_main_service(service) else service
        try:
            with self._losses.watching():
                copying = download(self.sandbox, source, target, sidecar, may_be_link=may_be_link)
                for refusal in await copying:
                    self.logger.warning("Left out of %s: %s", source, refusal)
        except ServiceExited as error:
            # Docker would copy it. Harbor would grade its absence, which no agent caused.
            if sidecar and process_of(sidecar) not in self._running_at_start:
                raise self._losses.lose(error) from error
            raise

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self._host_mounts:
            raise ValueError("aenv cannot mount this machine's folders in a sandbox")

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._set_egress(self._egress(network_policy))

    async def _set_egress(self, egress: Egress) -> None:
        with self._losses.watching():
            await self.sandbox.set_egress(egress)

    def _egress(self, policy: NetworkPolicy) -> Egress:
        if policy.network_mode != NetworkMode.PUBLIC:
            return Egress(allow=policy.allowed_hosts, default="closed")
        is_written = "network_mode" in self.task_env_config.model_fields_set
        return Egress(default="open" if is_written else self.options.egress)

    @cached_property
    def _losses(self) -> LossTracker:
        return losses_of(self.context_id)

    async def _sizes(
        self, fleet: Fleet, source: str | None, limits: MemoryLimits | None = None
    ) -> dict[str, Any]:
        cpus, disk_mb = self._effective_cpus, self._effective_storage_mb or 0
        asked = Size(int(cpus) if cpus else None, self._effective_memory_mb)
        if limits:  # the task's size is that of `main` alone, and its file may change that
            of_main = asked.vcpu, limits.main_mb or None
            asked = Size(
                *(own and own + more for own, more in zip(of_main, _SIDECARS, strict=True))
            )
        size = await size_for(fleet, asked, source, self.options.labels)
        return {
            "vcpu": size.vcpu,
            "memory_mb": size.memory_mb and size.memory_mb + (limits.others_mb if limits else 0),
            # Unwritten space is free, and a small figure may leave no room for the image itself.
            "disk_mb": disk_mb if disk_mb > _USUAL_DISK_MB else None,
        }

    async def _launch(self, fleet: Fleet, force_build: bool) -> Sandbox:
        folder, image = self.environment_dir, self.task_env_config.docker_image
        is_prebuilt = should_use_prebuilt_docker_image(
            folder, docker_image=image, force_build=force_build
        )
        if is_prebuilt and not self._uses_compose:
            return await self._create(fleet, str(image), await self._sizes(fleet, image))
        tag = await asyncio.to_thread(lambda: self.environment_id)
        build: Callable[..., Operation[Template]] = partial(fleet.build, folder)
        limits = None
        if self._uses_compose:
            project = self._project(is_prebuilt)
            tag = hashlib.sha256(ascii((tag, project.identity())).encode()).hexdigest()[:32]
            if not (limits := _limits.get(tag)):
                limits = _limits[tag] = await asyncio.to_thread(project.memory_limits)
            seconds = max(_READY_SECONDS, self.task_env_config.build_timeout_sec / 2)
            egress = self._egress(self.network_policy)
            build = partial(project.build, fleet, egress=egress, ready_timeout=seconds)
        sizes = await self._sizes(fleet, None, limits)
        name = f"harbor/{_as_name(self.environment_name)}:{tag}"
        key = fleet, self.trial_paths.trial_dir.parent, name, force_build, *sizes.values()
        if key not in _builds or _builds[key].failed():
            log = partial(_log_build, self.logger)
            _builds[key] = build(name=name, cache=not force_build, on_log=log, **sizes)
        template = await _builds[key]
        try:
            return await self._create(fleet, template, sizes)
        except NotFound as error:  # someone has deleted it, so the next trial builds it again
            _builds.pop(key, None)
            raise self._losses.lose(error) from error

    def _project(self, is_prebuilt: bool) -> Project:
        folder, env = self.environment_dir.resolve(), self._startup_env()
        cpus, memory_mb = self._effective_cpus, self._effective_memory_mb
        mounts = log_mounts(self._mount_targets(writable_only=True))
        harbors = ComposeInfraEnvVars(
            main_image_name=f"hb__{self.environment_id}",
            context_dir=str(folder),
            prebuilt_image_name=self.task_env_config.docker_image if is_prebuilt else None,
            cpus=cpus,
            memory=f"{memory_mb}M" if memory_mb else None,
        ).to_env_dict() | legacy_log_mount_env_vars(mounts, host_value="source")
        limits = {"cpus": cpus, "mem_limit": memory_mb and f"{memory_mb}m"}
        policies = self.network_policy, *self._phase_network_policies
        return Project(
            folder=folder,
            files=self._compose_files,
            variables=env | harbors,
            is_prebuilt=is_prebuilt,
            limits={key: value for key, value in limits.items() if value},
            settings={"environment": env, "volumes": mounts},
            is_restricted=any(each.network_mode != NetworkMode.PUBLIC for each in policies),
        )

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir.resolve() / COMPOSE_FILE_NAME
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    async def _create(self, fleet: Fleet, source: str | Template, sizes: dict[str, Any]) -> Sandbox:
        phases = (phase for phase in self._phase_network_policies if phase != self.network_policy)
        return await fleet.create(
            source,
            **sizes,
            **await self._startup(fleet, source if isinstance(source, str) else source.name),
            timeout=None,
            egress=self._egress(self.network_policy),
            needs_network=any(self._egress(phase).needs_network for phase in phases),
            env=None if self._uses_compose else self._startup_env(),
            metadata={"harbor.task": self.environment_name, "harbor.session": self.session_id},
            labels=self.options.labels,
            job=self._job,
            wait=MAX_SECONDS,  # Harbor gives up first, and ending the job ends the wait
        )

    async def _startup(self, fleet: Fleet, source: str) -> dict[str, Any]:
        """Under Docker the folders for logs are mounted by the time that an ENTRYPOINT runs."""
        if not await may_have_entrypoint(fleet, source):
            return {}
        logs = dict.fromkeys(self._mount_targets(writable_only=True), Drive())
        return {"entrypoint": True, "cmd": _WAITING, "drives": logs}

    async def _run(
        self, command: list[str], timeout_sec: int | None, user: str | int | None, **options: Any
    ) -> ExecResult:
        began = await self._losses.mark(self.sandbox) if timeout_sec else None
        with self._losses.watching():
            name = None if user is None else str(user)
            spawning = self.sandbox.spawn(
                command, timeout=timeout_sec or None, user=name, **options
            )
            try:
                if result := await _follow(await spawning, self._output_callback()):
                    return result
            except ServiceExited as error:  # as `docker compose exec` reports it
                return ExecResult(stdout="", stderr=f"{error}\n", return_code=1)
            except asyncio.CancelledError:
                # Or an agent that is out of time would work on, and see the tests arrive.
                # If the fleet cannot kill it, the fleet may be what used up the time: note that.
                with suppress(AenvError, EpisodeLost), self._losses.watching():
                    await (await spawning).kill()
                raise
        if began:
            await self._losses.review_timeout(self.sandbox, began)
            self._losses.require_intact()
        raise RuntimeError(f"Command timed out after {timeout_sec} seconds")

    async def _make_folders(self) -> None:
        command = f"mkdir -p -- {shlex.quote(self.task_env_config.workdir or '/')}"
        if not self._uses_compose and (logs := self._mount_targets(writable_only=True)):
            command += f" && {self._ensure_dirs_command(logs)}"
        if (done := await self.exec(command, cwd="/", user="root")).return_code:
            raise SandboxBuildFailedError(
                f"the image cannot run `{command}` in bash: {done.stderr}"
            )

    async def _keep(self, sandbox: Sandbox) -> None:
        try:
            snapshot = await sandbox.snapshot(f"harbor-{_as_name(self.session_id)}")
        except AenvError as error:  # which is no reason to void the trial
            self.logger.warning("Could not keep %s: %s", sandbox.id, error)
        else:
            self.logger.info("Kept %s: aenv snapshot restore %s", self.session_id, snapshot.id)


def _log_build(logger: logging.Logger, text: str) -> None:
    logger.debug(text.rstrip())


def _as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "-", text)[-90:]


async def _follow(process: Process, on_output: OutputCallback | None) -> ExecResult | None:
    """None if it timed out."""
    kept = {name: Transcript() for name in _STREAMS}
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in _STREAMS}
    async for chunk in (stream := process.stream()):
        kept[chunk.stream].add(chunk.data)
        if on_output and (text := decoders[chunk.stream].decode(chunk.data)):
            await on_output(text, chunk.stream)
    assert stream.exit
    if stream.exit.timed_out:
        return None
    if stream.exit.truncated:
        kept["stderr"].add(CUT_NOTICE)
    return ExecResult(
        stdout=str(kept["stdout"]), stderr=str(kept["stderr"]), return_code=stream.exit.exit_code
    )
