"""A node whose guests have a way out, which leads only to a stand-in for the internet."""

import os
import re
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.rigs.cluster import Node
from tests.rigs.embedded import LOOPBACK_IMAGES
from tests.rigs.internet import NAMESERVER, Internet, sealed_namespace, sh
from tests.rigs.targets import NODE_SETTINGS, on_this_host


@contextmanager
def sealed_host():
    """Yields the `Internet`. Meanwhile this thread is in the host's namespace, and in no other."""
    if os.geteuid() != 0:
        pytest.skip("it makes network namespaces, which needs root")
    with sealed_namespace(), ExitStack() as undo:
        yield Internet(undo)


@contextmanager
def networked_node(vmm, folder, *, network=None, prepare=None, **config):
    """Yields a `Target`. `config` adds to its agentenv.yaml. `prepare(internet, undo)` is first."""
    network = {"nameservers": [NAMESERVER]} | (network or {})
    with sealed_host() as internet, ExitStack() as undo:
        if prepare:
            prepare(internet, undo)
        before = host_state()
        switch = {"AENV_NETWORK_ENABLED": "true"}
        with on_this_host(vmm, folder, switch, network=network, **config) as target:
            yield target
        assert host_state() == before


@contextmanager
def another_node(target, name, *, network, **node):
    """Beside a `networked_node`, on its host and with its repository."""
    settings = {
        "redis_url": target.redis_url,
        "node": NODE_SETTINGS | {"vmm": target.vmm, "id": name} | node,
        "storage": {"repository": str(target.home / "repository")},
        "images": LOOPBACK_IMAGES,
        "network": {"nameservers": [NAMESERVER], "pool_size": 0} | network,
    }
    added = Node(target, target.home.parent / name, settings)
    added.env["AENV_NETWORK_ENABLED"] = "true"
    try:
        added.start()
        yield added
    finally:
        added.terminate()
        added.await_exit()


def host_state():
    """The links, routes, neighbours and rules of this thread's namespace."""
    return sh("""
        ip -brief link | cut -d ' ' -f 1
        ip -4 route
        ip neighbour show nud permanent
        nft --stateless list ruleset
    """)


def slot_links():
    return set(re.findall(r"aenv[0-9a-f]{8}", sh("ip -brief link")))


def namespaces_held_by(pid):
    """By descriptor. With no mount and no process in it, a namespace lives by nothing else."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    return {name for name in held if name.startswith("net:")}
