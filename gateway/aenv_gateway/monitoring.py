"""The routes for monitoring: `/health`, and `/metrics` for Prometheus."""

import asyncio
from collections.abc import Iterable
from contextlib import closing, suppress
from typing import Any, Literal

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from aenv_broker import rpc
from aenv_broker.app import queue_depths
from aenv_broker.errors import AenvError, BrokerUnavailable
from aenv_broker.records import NodeRecords, SandboxRecords
from aenv_broker.records.collections import CollectionRecords
from aenv_broker.rpc import NoArguments
from aenv_broker.schema import Model
from aenv_gateway.context import Context
from aenv_gateway.request_log import REQUEST_METRICS
from aenv_tasks.data_connection import open_data_connection
from aenv_tasks.data_port import READ_NODE_METRICS

router = APIRouter()

_REDIS_SECONDS = _NODE_SECONDS = 3  # together within the 10 s that Prometheus waits by default
_TEXT_FORMAT = "text/plain; version=0.0.4"


class Health(Model):
    status: Literal["ok"]


@router.get("/health", responses={503: {"description": "Redis cannot be reached."}})
async def health(gateway: Context) -> Health:
    """Whether this gateway can serve. It needs no key."""
    await gateway.redis.ping()
    return Health(status="ok")


@router.get("/metrics", include_in_schema=False)
async def metrics(gateway: Context, only: Literal["fleet", "gateway"] | None = None) -> Response:
    """One scrape for the whole fleet: every node's metrics, the queues, and this gateway's own."""
    pages = [] if only == "gateway" else await _fleet_pages(gateway.redis)
    if only != "fleet":
        pages.append(generate_latest(REQUEST_METRICS))
    return Response(await asyncio.to_thread(_merged, pages), media_type=_TEXT_FORMAT)


async def _fleet_pages(redis: Any) -> list[bytes]:
    # Not `Fleet`: it gives out no node's data key, and its calls would run on past the deadline.
    ours, records = CollectorRegistry(), NodeRecords(redis)
    redis_up = Gauge("aenv_redis_up", "Whether Redis answered", registry=ours)
    node_up = Gauge("aenv_node_up", "Whether a node with a lease answered", ["node"], registry=ours)
    depth = Gauge("aenv_queue_depth", "Tasks that wait in Redis", ["node", "lane"], registry=ours)
    try:
        async with asyncio.timeout(_REDIS_SECONDS):
            timed_out = await SandboxRecords(redis).count_timed_out()
            gc_age = await CollectionRecords(redis).seconds_since_success()
            nodes = [node.id for node in await records.all()]
            depths = await queue_depths(redis, nodes)
    except (BrokerUnavailable, TimeoutError):
        return [generate_latest(ours)]
    redis_up.set(1)
    for name, meaning, value in (
        ("timed_out_sandboxes", "Sandboxes that their timeouts paused", timed_out.sandboxes),
        ("timed_out_bytes", "What those stored, before compression", timed_out.saved_bytes),
        ("gc_age_seconds", "Since garbage was last collected", gc_age),
    ):
        Gauge(f"aenv_{name}", meaning, registry=ours).set(value)
    for queue, tasks in depths.items():
        depth.labels(*queue).set(tasks)
    pages = await asyncio.gather(*(_node_page(records, node) for node in nodes))
    for node, page in zip(nodes, pages, strict=True):
        node_up.labels(node).set(bool(page))
    return [generate_latest(ours), *pages]


async def _node_page(records: NodeRecords, node: str) -> bytes:
    """Empty if it is silent. The connection is its own, so that it waits behind no stream."""
    with suppress(AenvError, OSError):
        async with asyncio.timeout(_NODE_SECONDS):
            streams = await open_data_connection(*await records.data_access(node))
            with closing(streams[1]):
                return (await rpc.call(streams, READ_NODE_METRICS, NoArguments())).data
    return b""


def _merged(pages: Iterable[bytes]) -> bytes:
    """The format wants all of a family's samples together, under one HELP and one TYPE line."""
    families: dict[bytes, list[bytes]] = {}
    for page in pages:
        for block in (b"\n" + page).split(b"\n# HELP ")[1:]:
            help_line, type_line, *samples = block.splitlines()
            name = help_line.partition(b" ")[0]
            families.setdefault(name, [b"# HELP " + help_line, type_line]).extend(samples)
    return b"".join(line + b"\n" for lines in families.values() for line in lines)
