"""An embedded stack, driven through the `aenv` command as a user would."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from aenv_broker.home import cache_from_environment
from tests.rigs.waiting import eventually

AENV = str(Path(sys.executable).with_name("aenv"))
LOOPBACK_IMAGES = {"allowed_registries": ["127.0.0.1"]}
"""So that not even a misspelt name makes a test call a real registry."""


class Embedded:
    def __init__(self, home, program=AENV):
        self.home = Path(home)
        self.program = program
        ambient = {k: v for k, v in os.environ.items() if not k.startswith("AENV_")}
        ambient["AENV_NETWORK_ENABLED"] = "false"  # see tests/conftest.py
        ambient["DOCKER_HOST"] = f"unix://{home}/no-engine"  # `aenv bench` would use the host's
        ambient.pop("PYTHONDONTWRITEBYTECODE", None)  # or a new install compiles at every start
        self.env = {**ambient, "AENV_HOME": str(home), "AENV_CACHE": str(cache_from_environment())}

    def aenv(self, *arguments, stdin=b"", env=None, timeout=900):
        self.home.parent.mkdir(parents=True, exist_ok=True)
        return subprocess.run(
            [self.program, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            cwd=self.home.parent,
            env=self.env | (env or {}),
            timeout=timeout,
        )

    def output(self, *arguments, **options):
        done = self.aenv(*arguments, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"))

    def up(self, *arguments, **config):
        """It has a gateway, or a runner, only if `config` has a section for one."""
        self.home.mkdir(parents=True, exist_ok=True)
        config = {"images": LOOPBACK_IMAGES} | config
        config["node"] = {"spare_vmms": 0} | config.get("node", {})  # tests count processes
        optional = {"gateway_enabled": "gateway" in config}
        if "runner" not in config and self.program == AENV:  # the first release has no such key
            optional["runners"] = 0
        config["stack"] = optional | config.get("stack", {})
        (self.home / "agentenv.yaml").write_text(yaml.safe_dump(config))
        self.output("up", "--detach", *arguments)
        status = self.json("status")
        self.redis_url = status["redis_url"]
        self.api_url, self.api_key = status["api_url"], status["api_key"]

    @contextmanager
    def running(self, *arguments, **config):
        try:
            self.up(*arguments, **config)
            yield self
        finally:
            self.output("down")

    def processes(self):
        """The pids that have this home in their environment or as their working folder."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                ours = f"AENV_HOME={self.home}".encode() in (
                    process / "environ"
                ).read_bytes().split(b"\0")
                if ours or (process / "cwd").readlink().is_relative_to(self.home):
                    found.append(int(process.name))
            except OSError:
                continue
        return found

    def pid_of(self, role):
        def matches(pid):
            with suppress(OSError):
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                ending = "aenv_gateway\0" if role == "gateway" else f"aenv_workers\0{role}\0"
                return command.endswith(ending.encode())

        return min(filter(matches, self.processes()))  # not a child that has yet to exec

    def kill_outright(self):
        victims = self.processes()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in victims:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        eventually(lambda: not self.processes())

    def mounts(self):
        home = str(self.home).replace(" ", r"\040") + "/"
        return [line for line in Path("/proc/mounts").read_text().splitlines() if home in line]


@contextmanager
def frozen(*pids):
    """With the forks of each, which for a node's lead worker are its other workers."""
    pids = [*pids, *(fork for pid in pids for fork in forks_of(pid))]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        # Other threads run on until the main one has had a turn on a CPU.
        eventually(lambda: all(map(_stands_still, pids)), interval=0.002)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def forks_of(pid):
    command, forks = Path(f"/proc/{pid}/cmdline").read_bytes(), []
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(OSError):
            if (
                command.endswith(b"\0celery\0")
                and Path(f"/proc/{child}/cmdline").read_bytes() == command
            ):
                forks.append(int(child))
    return forks


def _stands_still(pid):
    """One that waits in the kernel, as on a frozen block server, may never get to stop."""
    state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return state in "TDZ"
