"""Nodes and sandboxes that are only records in a real Redis, for placement and for scale."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime

from aenv_broker.connection import connect
from aenv_broker.models import NodeInfo, Platform, Resources, SandboxInfo, new_id
from aenv_broker.records import NodeRecords, SandboxRecords
from aenv_broker.records.placement import Demand, Placement
from aenv_broker.records.rooms import Load

PLATFORM = Platform(vmm="qemu", version="7.2", accelerator="tcg", architecture="any", cpu="any")


def sandbox_ids(count):
    return [new_id("sb") for _ in range(count)]


def node_info(name, max_microvms, **fields):
    usual = {"boot_id": "boot", "pid": 1, "data_host": "127.0.0.1", "data_port": 1}
    fields = usual | {"platform": PLATFORM} | fields
    return NodeInfo(id=name, max_microvms=max_microvms, **fields)


def sandbox_info(sandbox, node, **fields):
    usual = {"state": "running", "vmm": "qemu", "source": "base", "platform": PLATFORM}
    usual |= {"resources": Resources(), "timeout": 600, "on_timeout": "pause"}
    return SandboxInfo(id=sandbox, node=node, created_at=datetime.now(UTC), **usual | fields)


class PaperFleet:
    def __init__(self, redis):
        self.redis = redis
        self.nodes = NodeRecords(redis)
        self.sandboxes = SandboxRecords(redis)
        self.placement = Placement(redis)

    @classmethod
    @asynccontextmanager
    async def empty(cls, url):
        async with connect(url) as redis:
            await redis.flushall()
            yield cls(redis)

    async def add(self, name, max_microvms, *, labels=None, platform=PLATFORM, **load):
        """Or give it another heartbeat."""
        info = node_info(name, max_microvms, labels=labels or {}, platform=platform)
        await self.nodes.renew(info, "key", Load(**load), lease=3600)

    async def store(self, sandbox, node, *, microvms, **fields):
        await self.sandboxes.put(sandbox_info(sandbox, node, **fields), Load(microvms))

    async def place(self, count=1, **terms):
        """Returns the nodes' names, joined."""
        return "".join((await self.placement.ask(Demand(sandbox_ids(count), **terms))).nodes)
