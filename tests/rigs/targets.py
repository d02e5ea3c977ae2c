"""A running node for each driver, with a way to look at and meddle with its host."""

import json
import os
import platform
import shlex
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from aenv_broker.home import cache_from_environment
from aenv_broker.settings import GuestSettings
from aenv_client import Fleet
from aenv_client.errors import BrokerUnavailable
from aenv_workers.boot_files import sets
from aenv_workers.system.sockets import claim_port
from tests.rigs import head_start
from tests.rigs.embedded import LOOPBACK_IMAGES, Embedded, frozen
from tests.rigs.internet import NAMESERVER
from tests.rigs.lab import Lab
from tests.rigs.waiting import eventually

NODE = "node-1"
# Idle paused sandboxes are not released behind a test's back.
NODE_SETTINGS = {
    "default_resources": {"memory_mb": 256},
    "release_after_seconds": 3600,
    "lease_seconds": 30,  # outlasts a restart of the worker, even on a busy host
    "max_microvms": 24,
    "spare_vmms": int(os.environ.get("SPARE_VMMS", 0)),  # many tests count VMMs and their files
}


@dataclass
class Target:
    vmm: str
    fleet: Fleet
    redis_url: str
    home: Path
    run_on_host: Callable[[str], subprocess.CompletedProcess]
    restarting: Callable[[], AbstractContextManager]
    """Within it Redis and the node stay down once they are ended. Afterwards both start again."""
    in_lab: bool = False

    @property
    def node_folder(self):
        return self.home / "nodes" / NODE

    @property
    def forks(self):
        """How wide a wide fork is. The lab emulates two machines, one inside the other."""
        return 4 if self.in_lab else 16

    def sh(self, script):
        """Run a script on the node's host, with $NODE set to the node's folder."""
        done = self.run_on_host(f"set -e; NODE={shlex.quote(str(self.node_folder))}; {script}")
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def vm_folder(self, box):
        search = f'grep -l \'"owner":"{box.id}"\' "$NODE"/vms/*/handover.json'
        # The first grep fails, even with a match, if another VMM's folder goes meanwhile.
        return Path(self.sh(f"{search} | grep .")).parent

    def vmm_pid(self, box):
        return int(self.sh(f"cat {shlex.quote(str(self.vm_folder(box)))}/pid").split()[0])

    def stored_bytes(self):
        """In staging and in the repository together."""
        sizes = self.sh('du -s --block-size=1 "$NODE/staging" "$NODE/../../repository" || true')
        return sum(int(line.split()[0]) for line in sizes.splitlines())

    def settle(self):
        """Wait for the uploads to finish, and for their staged copies to go."""
        eventually(lambda: not self.sh('find "$NODE/staging" -name "*.manifest"'), 300)

    def restart_worker(self):
        (before,) = self.fleet.nodes().get()
        self.sh(f"kill -KILL {before.pid}")
        eventually(
            lambda: [n for n in self.fleet.nodes().get() if n.boot_id != before.boot_id], 180
        )


@contextmanager
def on_this_host(vmm, folder, env=None, *, node=None, **config):
    def run(script):
        return subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=120)

    # An awkward name, too long for a socket's address.
    stack = Embedded(folder / ("a home, with spaces " + "and length " * 8).strip())
    head_start.give_to_home(stack.home)
    stack.env |= env or {}
    node = {**NODE_SETTINGS, "vmm": vmm, **(node or {})}
    config = {"node": node, "stack": {"flower_enabled": False, "gateway_enabled": False}, **config}
    with stack.running(**config), Fleet.connect(stack.redis_url) as fleet:
        yield Target(
            vmm, fleet, stack.redis_url, stack.home, run, lambda: frozen(stack.pid_of("stack"))
        )


@contextmanager
def in_the_lab(folder, *, node=None, **config):
    """Redis and `aenv worker` run in the lab. The client runs here, as it would on another host.

    The lab has no route out. Its guests reach only a stand-in for the internet, inside it.
    """
    cache, home = prepare_cache(), head_start.give_to_home(folder / "home")
    home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        redis_port, data_port = claim_port(0, undo), claim_port(0, undo)
        lab = undo.enter_context(Lab(folder, cache, ports=(redis_port, data_port)))
        redis_url = f"redis://:lab-password@127.0.0.1:{redis_port}/0"
        reachable = {"listen": "0.0.0.0", "advertise": "127.0.0.1", "data_port": data_port}
        own = {"id": NODE, "vmm": "firecracker", "lease_seconds": 90}
        node = NODE_SETTINGS | reachable | own | (node or {})
        start_both = f"""
            cd /lab
            redis-server --port {redis_port} --requirepass lab-password --save '' --daemonize yes
            AENV_HOME=/lab/home setsid aenv worker >> node.log 2>&1 &
        """

        @contextmanager
        def restarting():
            try:
                yield
            finally:
                lab.run(start_both)

        started = lab.run(
            f"""
            set -e
            setsid python -m tests.rigs.internet > /lab/internet.log 2>&1 &
            cd /lab; echo "$CONFIG" > agentenv.yaml; cp -r "$FIRST_HOME" home
            {start_both}
            """,
            env={
                "CONFIG": json.dumps(
                    {
                        "redis_url": redis_url,
                        "node": node,
                        "images": LOOPBACK_IMAGES,
                        "network": {"nameservers": [NAMESERVER], "pool_size": 4},
                        **config,
                    }
                ),
                "FIRST_HOME": str(home),
            },
            timeout=300,
        )
        assert started.returncode == 0, started.stderr
        undo.callback(lambda: (folder / "node.log").write_text(lab.run("cat /lab/node.log").stdout))
        fleet = undo.enter_context(eventually(lambda: _try_to_connect(redis_url)))
        eventually(lambda: fleet.nodes().get(), 600, 1)
        yield Target(
            "firecracker", fleet, redis_url, Path("/lab/home"), lab.run, restarting, in_lab=True
        )


def qemu(folder, **options):
    return on_this_host("qemu", folder, **options)


def firecracker(folder, **options):
    if Embedded(folder / "doctor").aenv("doctor", "--json").stdout.count(b'"vmm": "firecracker"'):
        return on_this_host("firecracker", folder, **options)
    if platform.machine() != "x86_64":
        pytest.skip("Firecracker cannot run on this host, and the lab needs x86-64")
    return in_the_lab(folder, **options)


def prepare_cache():
    """The lab cannot reach a package mirror, so what its guests boot is made here."""
    cache = cache_from_environment()
    for recipe in (sets.boot_recipe(), sets.base_recipe(), sets.native_recipe()):
        recipe.make(cache, GuestSettings())
    return cache


def _try_to_connect(redis_url):
    with suppress(BrokerUnavailable):
        return Fleet.connect(redis_url)
    return None
