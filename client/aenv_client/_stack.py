"""Starting and stopping the node's processes, whose code the client never imports."""

import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import NoReturn

from aenv_broker.errors import IllegalState, SetupError, os_errors_as
from aenv_broker.home import Home, StackInfo, cache_from_environment, read_refusal
from aenv_broker.settings import OverlaybdSettings, Settings
from aenv_broker.syscalls import open_pidfd

_START_SECONDS = 700  # longer than the supervisor's own deadlines
_STOP_SECONDS = 450
_ROLE_SECONDS = 2 * 3600  # as long as making guest files may take
_POLL_SECONDS = 0.02
_NODE_PACKAGES = (
    "blake3",
    "boto3",
    "dns",
    "flower",
    "numpy",
    "pyroute2",
    "uvloop",
    "zstandard",
)
_PORTABLE_ROLES: dict[str, tuple[str, ...]] = {"gateway": ("fastapi", "uvicorn"), "runner": ()}
"""With the packages that each needs."""
_PROGRAMS = {"gateway": "aenv_gateway", "runner": "aenv_client.runner", "bench": "aenv_bench"}

_supervisors: dict[int, subprocess.Popen[bytes]] = {}
"""Those that are our children, and so ours to reap."""


def private(settings: Settings, *, keep_repository: bool) -> Settings:
    """For a stack that serves one process.

    It keeps out of the usual repository, which only one fleet at a time may use.
    """
    own = {} if keep_repository else {"repository": None, "overlaybd": OverlaybdSettings()}
    settings = settings.model_copy(update={"storage": settings.storage.model_copy(update=own)})
    return settings.changed("stack", redis_port=0, flower_enabled=False, gateway_enabled=False)


def become(role: str, home: Home, settings: Settings, *arguments: str) -> NoReturn:
    """Replace this process with the one that has that role."""
    argv, environment = _command(role, home, settings)
    os.execve(argv[0], [*argv, *arguments], environment)


def run_role(role: str, home: Home, settings: Settings, *arguments: str) -> str:
    """Run a short-lived role, and return what it printed."""
    argv, environment = _command(role, home, settings)
    try:
        done = subprocess.run(
            [*argv, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            timeout=_ROLE_SECONDS,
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
    argv, environment = _command("stack", home, settings)
    log_file = home.logs / "stack.log"
    with os_errors_as(SetupError, f"cannot use {home.path} as AENV_HOME"):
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


def _command(role: str, home: Home, settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment of the process that has that role."""
    if role not in _PORTABLE_ROLES and sys.platform != "linux":
        raise SetupError("nodes run on Linux only; set AENV_REDIS_URL to use a remote fleet")
    if not all(map(find_spec, _PORTABLE_ROLES.get(role, _NODE_PACKAGES))):
        raise SetupError("only the client is installed: install aenv-fleet with its `node` extra")
    program = [_PROGRAMS[role]] if role in _PROGRAMS else ["aenv_workers", role]
    ours = {"AENV_HOME": str(home.path), "AENV_SETTINGS": settings.model_dump_json()}
    ours["AENV_CACHE"] = str(cache_from_environment())
    ours["OPENBLAS_NUM_THREADS"] = "1"  # the node's numpy does no linear algebra
    return [sys.executable, "-P", "-m", *program], {**os.environ, **ours}
