"""Starting and stopping the node's processes, whose code the client never imports."""

import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from aenv_broker.errors import IllegalState, SetupError
from aenv_broker.home import Home, StackInfo, cache_from_environment, read_refusal
from aenv_broker.pidfd import open_pidfd
from aenv_broker.settings import OverlaybdSettings, Settings, StackSettings

_START_SECONDS = 700  # longer than the supervisor's own deadlines
_STOP_SECONDS = 450
_ROLE_SECONDS = 900
_POLL_SECONDS = 0.02
_NODE_PACKAGES = (
    "blake3",
    "boto3",
    "dns",
    "flower",
    "numpy",
    "pyroute2",
    "qemu",
    "xxhash",
    "zstandard",
)
_GATEWAY_PACKAGES = ("fastapi", "uvicorn")

_supervisors: dict[int, subprocess.Popen[bytes]] = {}
"""Those that are our children, and so ours to reap."""


def adjusted(settings: Settings, **changes: Any) -> Settings:
    """With changes to its `stack` section. None changes nothing."""
    given = {key: value for key, value in changes.items() if value is not None}
    stack = StackSettings.checked(**settings.stack.model_dump() | given)
    return settings.model_copy(update={"stack": stack})


def private(settings: Settings, *, keep_repository: bool) -> Settings:
    """For a stack that serves one process.

    It keeps out of the usual repository, which only one fleet at a time may use.
    """
    own = {} if keep_repository else {"repository": None, "overlaybd": OverlaybdSettings()}
    settings = settings.model_copy(update={"storage": settings.storage.model_copy(update=own)})
    return adjusted(settings, redis_port=0, flower_enabled=False, gateway_enabled=False)


def command(role: str, home: Home, settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of one of the node's processes."""
    _require_node()
    return [sys.executable, "-P", "-m", "aenv_workers", role], _environment(home, settings)


def gateway_command(home: Home, settings: Settings) -> tuple[list[str], dict[str, str]]:
    _require(_GATEWAY_PACKAGES)
    return [sys.executable, "-P", "-m", "aenv_gateway"], _environment(home, settings)


def bench_command(settings: Settings) -> tuple[list[str], dict[str, str]]:
    _require_node()
    home = Home.from_environment()
    return [sys.executable, "-P", "-m", "aenv_bench"], _environment(home, settings)


def run_role(role: str, home: Home, settings: Settings) -> str:
    """Run a short-lived role, and return what it printed."""
    argv, environment = command(role, home, settings)
    try:
        done = subprocess.run(
            argv, env=environment, capture_output=True, text=True, timeout=_ROLE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"{role} did not end in {_ROLE_SECONDS} s") from None
    if done.returncode:
        raise SetupError(done.stderr.strip())
    return done.stdout.strip()


def start(home: Home, settings: Settings, *, owner: int | None = None) -> StackInfo:
    """Returns when it is ready. With an `owner`, it stops when that process ends."""
    if home.running_stack():
        raise IllegalState(f"a stack is already running in {home.path}: stop it with `aenv down`")
    argv, environment = command("stack", home, settings)
    log_file = home.logs / "stack.log"
    try:
        home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.logs.mkdir(mode=0o700, exist_ok=True)
        home.refusal_file.unlink(missing_ok=True)
        with log_file.open("ab") as log:
            already_logged = log.tell()
            supervisor = subprocess.Popen(
                [*argv, str(owner)] if owner else argv,
                env=environment,
                cwd=home.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
    except OSError as error:
        raise SetupError(f"cannot use {home.path} as AENV_HOME: {error}") from None
    _supervisors[supervisor.pid] = supervisor
    try:
        deadline = time.monotonic() + _START_SECONDS
        while supervisor.poll() is None and time.monotonic() < deadline:
            if (stack := home.running_stack()) and stack.ready:
                return stack
            time.sleep(_POLL_SECONDS)
        if refusal := read_refusal(home.refusal_file):
            raise refusal
        logged = log_file.read_bytes()[already_logged:].decode(errors="replace").strip()
        raise SetupError(f"the stack did not start: {logged[-4000:]}")
    except BaseException:
        supervisor.terminate()
        supervisor.wait(_STOP_SECONDS)
        raise


def stop(home: Home) -> bool:
    """Returns whether a stack was running, once its processes and mounts are gone."""
    if not (stack := home.running_stack()):
        return False
    with suppress(ProcessLookupError):
        os.kill(stack.pid, signal.SIGTERM)
    if not await_exit(stack.pid, _STOP_SECONDS):
        raise SetupError(f"the stack has not stopped after {_STOP_SECONDS} s; see {home.logs}")
    return True


def await_exit(supervisor: int, seconds: float | None) -> bool:
    with suppress(ProcessLookupError):
        pidfd = open_pidfd(supervisor)
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(pidfd, selectors.EVENT_READ)
                if not selector.select(seconds):
                    return False
        finally:
            os.close(pidfd)
    if child := _supervisors.pop(supervisor, None):
        child.wait()
    return True


def _require_node() -> None:
    if sys.platform != "linux":
        raise SetupError("nodes run on Linux only; set AENV_REDIS_URL to use a remote fleet")
    _require(_NODE_PACKAGES)


def _require(packages: tuple[str, ...]) -> None:
    if not all(map(find_spec, packages)):
        raise SetupError("only the client is installed: install aenv-fleet with its `node` extra")


def _environment(home: Home, settings: Settings) -> dict[str, str]:
    ours = {"AENV_HOME": str(home.path), "AENV_SETTINGS": settings.model_dump_json()}
    ours["AENV_CACHE"] = str(cache_from_environment())
    # The node's numpy does no linear algebra, so it needs no threads for it.
    return {**os.environ, **ours, "OPENBLAS_NUM_THREADS": "1"}
