"""The lab as a test sees it: a context manager that runs scripts."""

import logging
import os
import platform
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from aenv_broker.errors import SetupError
from aenv_workers.boot_files.kernel import ensure_kernel
from tests.rigs.lab.binaries import ensure_binaries
from tests.rigs.lab.channel import Channel
from tests.rigs.lab.machine import LabError, Machine
from tests.rigs.paths import CHECKOUT

logger = logging.getLogger(__name__)

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BOOT_TIMEOUT = 90
# The agent enforces a script's timeout. This much later, the lab itself must have hung.
_REPLY_GRACE = 30


class Lab:
    """A throwaway host with /dev/kvm, /dev/fuse, cgroup v2, and a tmpfs at /lab for state.

    It sees this machine's files at their own paths, and its changes to them stay inside. It
    caches what it has seen, so write a file before the lab first looks for it.

    Each of `ports` on our 127.0.0.1 leads to a service that listens on 0.0.0.0 in the lab.
    Nothing leads out.
    """

    def __init__(
        self,
        workdir: Path,
        cache: Path,
        ports: Sequence[int] = (),
        memory_mb: int = 6144,
        cpus: int = 2,
    ) -> None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            raise SetupError("the lab runs this host's own programs, so it needs x86-64 Linux")
        workdir.mkdir(parents=True, exist_ok=True)
        self._machine = Machine(workdir, ensure_kernel(cache), ports, memory_mb, cpus)
        binaries = ensure_binaries(cache).resolve()
        self._env = {
            "PATH": f"{binaries}:{Path(sys.executable).parent}:{_SYSTEM_PATH}",
            "HOME": "/root",
            "LANG": "C.UTF-8",
            "AENV_CACHE": str(cache.resolve()),
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),  # so that it runs the code under test
        }

    def __enter__(self) -> Self:
        try:
            try:
                self._boot()
            except TimeoutError:
                logger.warning("%s", self._machine.failure("the lab hung, and will boot again"))
                self._boot()
        except (TimeoutError, ConnectionError) as error:
            raise self._machine.failure(f"the lab did not boot: {error}") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def run(
        self, script: str, timeout: float = 60, env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Run a bash script as root, in the checkout. `env` adds to a minimal environment.

        After `timeout` its process group is killed, and `subprocess.TimeoutExpired` is raised.
        """
        request = {
            "script": script,
            "timeout": timeout,
            "env": {**self._env, **(env or {})},
            "cwd": str(CHECKOUT),
        }
        try:
            reply = self._channel.call(request, timeout + _REPLY_GRACE)
        except OSError as error:
            raise self._machine.failure(f"the lab did not answer: {error!r}") from error
        if "error" in reply:
            raise LabError(reply["error"])
        output = reply["stdout"], reply["stderr"]
        if reply["timed_out"]:
            raise subprocess.TimeoutExpired(script, timeout, *output)
        return subprocess.CompletedProcess(script, reply["returncode"], *output)

    def _boot(self) -> None:
        with ExitStack() as stack:
            line = stack.enter_context(self._machine.running())
            self._channel = stack.enter_context(closing(Channel(line, _BOOT_TIMEOUT)))
            self._running = stack.pop_all()
