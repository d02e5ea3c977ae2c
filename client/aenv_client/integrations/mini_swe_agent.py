"""mini-swe-agent's commands, run in a microVM.

mini --environment-class aenv_client.integrations.mini_swe_agent.AenvEnvironment \\
    -c mini.yaml -c environment.image=python:3.12
"""

import asyncio
import hashlib
import os
import socket
import weakref
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any, Self, TypeVar

from minisweagent.exceptions import Submitted
from minisweagent.utils.serialize import recursive_merge
from pydantic import Field, model_validator

from aenv_broker.egress import EgressLike
from aenv_broker.errors import (
    AenvError,
    GuestCrashed,
    GuestError,
    GuestUnresponsive,
    InvalidRequest,
    NotFound,
)
from aenv_broker.schema import Request, Seconds
from aenv_client import Fleet, Sandbox
from aenv_client.integrations._entrypoints import may_have_entrypoint
from aenv_client.integrations._fleet import shared_fleet
from aenv_client.integrations._losses import LossTracker
from aenv_client.integrations._sizing import Size, size_for
from aenv_client.integrations._transcript import KEPT_BYTES, Transcript
from aenv_tasks.collecting import CUT_NOTICE

__all__ = ["AenvEnvironment", "AenvEnvironmentConfig"]

T = TypeVar("T")

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
# One pipe for both streams keeps them in the order that they were written.
_MERGING_STREAMS = ("/bin/sh", "-c", 'exec "$@" 2>&1', "sh")
_WAITING = ("sleep", "infinity")
_PREPARE = 'mkdir -p -- "$0" && uname -snrm && uname -v'


class AenvEnvironmentConfig(Request):
    """An unknown key is an error: to ignore Docker's `run_args` could leave a network open."""

    image: str | None = None
    """An image, a template or a snapshot."""
    dockerfile: Path | None = None
    """Instead of `image`. Its folder is the build's context."""
    cwd: str = ""
    env: dict[str, str] = Field(default_factory=dict)
    forward_env: list[str] = Field(default_factory=list)
    """Variables of this process that commands also get. `env` wins over them."""
    user: str | None = None
    interpreter: list[str] = Field(default=["bash", "-lc"], min_length=1)
    timeout: Seconds = 30
    """For each command."""
    startup_timeout: Seconds = 1800
    """For the build, and again for the wait for room, the pull and the boot."""
    sandbox_timeout: Seconds | None = None
    vcpu: int | None = None
    memory_mb: int | None = None
    disk_mb: int | None = None
    egress: EgressLike | None = None
    labels: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.image is None) == (self.dockerfile is None):
            raise ValueError("give the environment either an image or a dockerfile")
        return self


class AenvEnvironment:
    """Its sandbox goes at `cleanup`, with the last reference to it, or with this process."""

    def __init__(
        self, *, config_class: type[AenvEnvironmentConfig] = AenvEnvironmentConfig, **config: Any
    ) -> None:
        self.config = config_class.checked(**config)
        self._losses = LossTracker()
        try:
            with ExitStack() as undo:
                fleet = shared_fleet()
                self._job = undo.enter_context(fleet.job("mini-swe-agent"))
                self.sandbox = self._start(fleet)
                self._uname = self._prepare()
                undo.pop_all()
        except AenvError as error:
            if error.blame == "caller":
                raise
            raise self._losses.lose(error) from error
        # mini-swe-agent's runners never call `cleanup`: they drop the environment.
        weakref.finalize(self, self._job.close).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup()

    def cleanup(self) -> None:
        self._job.close().get()

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """The model sees what it caused. Any other failure raises `EpisodeLost`, ending the run."""
        output, command = Transcript(), action.get("command", "")
        try:
            with self._losses.watching():
                code = self._run(command, cwd, timeout or self.config.timeout, output)
            _submit_if_asked(code, output)
        except Submitted:
            self._review()
            raise
        except (GuestCrashed, GuestUnresponsive):
            raise
        except (GuestError, InvalidRequest, NotFound, TimeoutExpired) as error:
            self._review()
            return {
                "output": str(output),
                "returncode": -1,
                "exception_info": f"The command did not run to its end: {error}",
                "extra": {"exception_type": type(error).__name__, "exception": str(error)},
            }
        if code:
            self._review()
        return {"output": str(output), "returncode": code, "exception_info": ""}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """`system`, `machine` and the like describe the guest."""
        return dict(recursive_merge(self.config.model_dump(), self._uname, kwargs))

    def serialize(self) -> dict[str, Any]:
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{type(self).__module__}.{type(self).__name__}",
        }
        return {"info": {"config": config, "sandbox_id": self.sandbox.id}}

    def _review(self) -> None:
        """Raises `EpisodeLost` if the fleet has failed the run, even in a way that no call met."""
        _wait_for(self._losses.review(self.sandbox))
        self._losses.require_intact()

    def _start(self, fleet: Fleet) -> Sandbox:
        config = self.config
        sizing = size_for(fleet, Size(config.vcpu, config.memory_mb), config.image, config.labels)
        sizes: dict[str, Any] = {**_wait_for(sizing)._asdict(), "disk_mb": config.disk_mb}
        source = config.image or ""
        if config.dockerfile:
            file = config.dockerfile.absolute()
            identity = os.fsencode(f"{socket.gethostname()}:{file}:{sizes}")
            source = f"mini-swe-agent:{hashlib.sha256(identity).hexdigest()[:32]}"
            fleet.build(
                file.parent, name=source, dockerfile=file, timeout=config.startup_timeout, **sizes
            ).get()
        entrypoint = _wait_for(may_have_entrypoint(fleet, source))
        return fleet.create(
            source,
            **sizes,
            entrypoint=entrypoint,
            cmd=_WAITING if entrypoint else None,
            healthcheck=False,  # `docker run` does not wait for one
            timeout=config.sandbox_timeout,
            on_timeout="kill",
            egress=config.egress,
            labels=config.labels,
            job=self._job,
            wait=config.startup_timeout,
        ).get(config.startup_timeout)

    def _prepare(self) -> dict[str, str]:
        """Makes `cwd`, as `docker run --workdir` does. Returns the fields of `platform.uname`."""
        command = ["/bin/sh", "-c", _PREPARE, self.config.cwd or "/"]
        done = self.sandbox.exec(command, cwd="/", user="root").get()
        first, _, version = done.stdout.decode(errors="replace").partition("\n")
        if done.exit_code or len(first.split()) != 4:
            problem = done.stderr.decode(errors="replace").strip()
            raise InvalidRequest(f"the image cannot run sh, mkdir and uname: {problem}")
        names = dict(zip(("system", "node", "release", "machine"), first.split(), strict=True))
        return names | {"version": version.strip(), "processor": names["machine"]}

    def _run(self, command: str, cwd: str, timeout: float, output: Transcript) -> int:
        config, began = self.config, _wait_for(self._losses.mark(self.sandbox))
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        process = self.sandbox.spawn(
            [*_MERGING_STREAMS, *config.interpreter, command],
            timeout=timeout,
            env=forwarded | config.env,
            cwd=cwd or config.cwd or None,
            user=config.user,
        ).get()
        try:
            for chunk in (stream := process.stream()):
                output.add(chunk.data)
        except KeyboardInterrupt:  # `mini` carries on after Ctrl-C
            process.kill()
            raise
        assert stream.exit
        if stream.exit.truncated:
            output.add(CUT_NOTICE)
        if stream.exit.timed_out:
            _wait_for(self._losses.review_timeout(self.sandbox, began))
            raise TimeoutExpired(command, timeout)
        return stream.exit.exit_code


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    """In another thread, as this one may have an event loop of its own."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


def _submit_if_asked(exit_code: int, output: Transcript) -> None:
    first, _, submission = str(output).lstrip().partition("\n")
    if exit_code or first.strip() != _SUBMIT:
        return
    if output.omitted:
        raise InvalidRequest(f"a submission may have {KEPT_BYTES >> 20} MiB")
    extra = {"exit_status": "Submitted", "submission": submission}
    raise Submitted({"role": "exit", "content": submission, "extra": extra})
