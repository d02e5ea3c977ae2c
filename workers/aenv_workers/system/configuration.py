"""One node's identity and settings, and where its files lie."""

import math
import os
import re
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from aenv_broker.connection import check_redis_url
from aenv_broker.home import Home, cache_from_environment
from aenv_broker.settings import Settings
from aenv_broker.shards import SHARDS, WHOLE_NODE, Share


class NodeLayout:
    """The files of one node."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock_file = folder / "node.lock"
        self.refusal_file = folder / "refusal.json"
        """Why the node has no place in its fleet. It is not started again."""
        self.networked_file = folder / "networked"
        """It exists once the node's guests have had a way out."""
        self.block_socket = folder / "blocks.sock"
        self.exports = folder / "exports"
        """The FUSE mount."""
        self.devices = folder / "devices"
        """The ublk devices."""
        self.cache = folder / "cache"
        self.work = folder / "work"
        """What clients have sent for pulls and builds, and the scratch of those."""
        self.records = folder / "records"
        """Its sandboxes' records, for the next worker."""
        self.tops = folder / "tops"
        self.staging = folder / "staging"
        self.cgroups_file = folder / "cgroups"
        """It names the parents of the VMMs' cgroups, in case the keeper is killed."""
        self.cell = folder / "cell"
        """Each QEMU has its root mounted here, where only it can see that."""
        self.vms = folder / "vms"
        """A folder for each VMM process: its sockets, or its jail."""

    def is_device(self, export: Path) -> bool:
        """Asking a FUSE file would wait for the block server."""
        return export.parent == self.devices

    def worker_socket(self, index: int) -> Path:
        return self.folder / f"worker-{index}.sock"

    def launcher_socket(self, index: int) -> Path:
        """Each worker has a launcher of its own."""
        return self.folder / f"launcher-{index}.sock"

    @classmethod
    def of(cls, home: Home, node: str) -> "NodeLayout":
        return cls(home.path / "nodes" / node)


@dataclass(frozen=True)
class NodeConfiguration:
    settings: Settings
    node: str
    redis_url: str
    layout: NodeLayout
    cache: Path
    share: Share = WHOLE_NODE

    @classmethod
    def of(cls, settings: Settings) -> "NodeConfiguration":
        home = Home.from_environment()
        hostname = re.sub(r"[^a-z0-9]+", "-", socket.gethostname().lower()).strip("-")[:63]
        node = settings.node.id or hostname or "node"
        return cls(
            settings=settings,
            node=node,
            redis_url=check_redis_url(settings.require_redis_url("a node")),
            layout=NodeLayout.of(home, node),
            cache=cache_from_environment(),
            share=Share(0, settings.node.workers or usual_workers(len(os.sched_getaffinity(0)))),
        )

    def for_worker(self, index: int) -> "NodeConfiguration":
        return replace(self, share=replace(self.share, index=index))


def usual_workers(cpus: int) -> int:
    """Each costs memory, and guests need most of the CPUs. A power of two divides the shards."""
    most = min(cpus, 2 * math.isqrt(cpus), SHARDS)
    return 1 << most.bit_length() - 1
