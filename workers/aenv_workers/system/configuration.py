"""One node's identity and settings, and where its files lie."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.connection import check_redis_url
from aenv_broker.errors import ConfigError
from aenv_broker.home import Home, cache_from_environment
from aenv_broker.settings import Settings


@dataclass(frozen=True)
class NodeLayout:
    """The files of one node."""

    folder: Path

    @classmethod
    def of(cls, home: Home, node: str) -> "NodeLayout":
        return cls(home.path / "nodes" / node)

    @property
    def lock_file(self) -> Path:
        return self.folder / "node.lock"

    @property
    def refusal_file(self) -> Path:
        """Why the node has no place in its fleet. It is not started again."""
        return self.folder / "refusal.json"

    @property
    def networked_file(self) -> Path:
        """It exists once the node's guests have had a way out."""
        return self.folder / "networked"

    @property
    def keeper_socket(self) -> Path:
        return self.folder / "keeper.sock"

    @property
    def block_socket(self) -> Path:
        return self.folder / "blocks.sock"

    @property
    def exports(self) -> Path:
        """The FUSE mount."""
        return self.folder / "exports"

    @property
    def devices(self) -> Path:
        """The ublk devices."""
        return self.folder / "devices"

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    @property
    def work(self) -> Path:
        """What clients have sent for pulls and builds, and the scratch of those."""
        return self.folder / "work"

    @property
    def records(self) -> Path:
        """Its sandboxes' records, for the next worker."""
        return self.folder / "records"

    @property
    def tops(self) -> Path:
        return self.folder / "tops"

    @property
    def staging(self) -> Path:
        return self.folder / "staging"

    @property
    def vms(self) -> Path:
        """A folder for each VMM process: its sockets, or its jail."""
        return self.folder / "vms"


@dataclass(frozen=True)
class NodeConfiguration:
    settings: Settings
    node: str
    redis_url: str
    layout: NodeLayout
    cache: Path

    @classmethod
    def of(cls, settings: Settings) -> "NodeConfiguration":
        if not settings.redis_url:
            raise ConfigError("a node needs redis_url, or AENV_REDIS_URL; `aenv up` starts a Redis")
        home = Home.from_environment()
        hostname = re.sub(r"[^a-z0-9]+", "-", socket.gethostname().lower()).strip("-")[:63]
        node = settings.node.id or hostname or "node"
        return cls(
            settings=settings,
            node=node,
            redis_url=check_redis_url(settings.redis_url),
            layout=NodeLayout.of(home, node),
            cache=cache_from_environment(),
        )
