"""One node's settings, with what they leave open filled in."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.connection import check_redis_url
from aenv_broker.errors import ConfigError
from aenv_broker.home import Home, cache_from_environment
from aenv_broker.settings import Settings
from aenv_workers.layout import NodeLayout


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
