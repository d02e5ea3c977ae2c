"""A node's Prometheus metrics. Operations are counted as they end; the rest is read on demand."""

import asyncio
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from aenv_broker.errors import StorageError
from aenv_broker.lifecycle import State
from aenv_broker.reports import NodeLoad
from aenv_broker.rpc import NoArguments, WithData
from aenv_broker.settings import NodeSettings
from aenv_tasks.data_port import LATENCY_BUCKETS
from aenv_tasks.outcomes import Outcome
from aenv_workers.blockserver.calls import CacheCounts
from aenv_workers.blockserver.client import BlockClient
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.spares import SparePool
from aenv_workers.store.snapshots import SnapshotStore
from aenv_workers.worker import calls
from aenv_workers.worker.peers import Peers

_BLOCK_SERVER_SECONDS = 1  # within what the gateway waits for a node


class WorkerMetrics:
    def __init__(self, spares: SparePool, store: SnapshotStore) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.open_operations = _gauge("operations_open", "Operations that have begun and not ended")
        self._spares = _gauge("spare_vmms", "VMMs that wait for a guest")
        self._spares.set_function(spares.__len__)
        self._uploads = _gauge("uploads_pending", "Snapshots not yet in the repository")
        self._uploads.set_function(lambda: len(store.uploading()))
        self._ended = Counter(
            "aenv_operations",
            "Operations that have ended, by `ok` or their error's code",
            ["operation", "outcome", "blame"],
            registry=None,
        )
        self._queued = _latency("aenv_operation_queue_seconds", "From the client to the node")
        self._on_node = _latency("aenv_operation_seconds", "On the node")
        self._stages = _latency("aenv_operation_stage_seconds", "In one stage", "stage")

    def observe(self, outcome: Outcome) -> None:
        operation = outcome.task.method
        self._ended.labels(operation, outcome.code, outcome.blame or "").inc()
        if outcome.queued is not None:
            self._queued.labels(operation).observe(outcome.queued)
        if outcome.seconds is not None:
            self._on_node.labels(operation).observe(outcome.seconds)
        for stage, seconds in outcome.stages.items():
            self._stages.labels(operation, stage).observe(seconds)

    async def count(self, _: NoArguments) -> calls.Counts:
        gauges = self.open_operations, self._spares, self._uploads
        return calls.Counts(
            families=[
                calls.Family(
                    name=family.name,
                    meaning=family.documentation,
                    kind=family.type,
                    samples=[sample[:3] for sample in family.samples],
                )
                for each in (*gauges, self._ended, self._queued, self._on_node, self._stages)
                for family in each.collect()
            ]
        )


@dataclass(frozen=True)
class NodeMetrics:
    """Any worker can give them, for the whole node."""

    _measure: Callable[[], Awaitable[NodeLoad]]
    _peers: Peers
    _admission: Admission
    _blocks: BlockClient
    _settings: NodeSettings
    _is_repository_up: Callable[[], bool]

    async def read(self, _: NoArguments) -> WithData:
        asked = self._measure(), self._peers.ask_all(calls.COUNT), self._count_caches()
        load, shares, caches = await asyncio.gather(*asked)
        page = _OfNode(load.node, [*self._gauges(load), *_caches(caches), *_summed(shares)])
        return WithData(data=await asyncio.to_thread(generate_latest, page))

    async def _count_caches(self) -> CacheCounts | None:
        with suppress(StorageError, TimeoutError):
            async with asyncio.timeout(_BLOCK_SERVER_SECONDS):
                return await self._blocks.cache_counts()
        return None

    def _gauges(self, load: NodeLoad) -> Iterator[Metric]:
        states = Tally(sandbox.state for sandbox in load.sandboxes)
        sandboxes = GaugeMetricFamily("aenv_sandboxes", "Sandboxes held", labels=["state"])
        for state in State:
            if not state.is_final:
                sandboxes.add_metric([state], states[state])
        yield sandboxes
        waiting = sum(each.is_waiting and each.state == State.RUNNING for each in load.sandboxes)
        for name, meaning, value in (
            ("microvms", "Sandboxes that have a VMM", self._admission.microvms),
            ("sandboxes_waiting", "Running sandboxes that the node keeps still", waiting),
            ("repository_up", "Whether the repository answers", self._is_repository_up()),
            ("host_disk_bytes", "The node's disk", load.host_disk_bytes),
            ("microvms_limit", "node.max_microvms", self._settings.max_microvms),
            ("guest_memory_bytes", "Memory given to guests", load.memory_bytes),
            (
                "guest_memory_used_bytes",
                "Memory that guests use, shared pages included",
                load.memory_used_bytes,
            ),
            ("host_memory_bytes", "The node's memory", load.host_memory_bytes),
            ("host_memory_available_bytes", "Memory that is left", load.available_memory_bytes),
            ("host_disk_available_bytes", "Disk that is left", load.available_disk_bytes),
            (
                "memory_overcommit_ratio",
                "Memory given to guests, over the node's",
                load.memory_bytes / load.host_memory_bytes,
            ),
            ("cpu_overcommit_ratio", "vCPUs, over the node's CPUs", load.vcpu / load.host_cpus),
        ):
            yield GaugeMetricFamily(f"aenv_{name}", meaning, value)


@dataclass(frozen=True)
class _OfNode(Collector):
    node: str
    families: list[Metric]

    def collect(self) -> Iterator[Metric]:
        for family in self.families:
            for sample in family.samples:
                sample.labels["node"] = self.node
            yield family


def _summed(shares: list[calls.Counts]) -> Iterator[Metric]:
    for alike in zip(*(share.families for share in shares), strict=True):
        totals: defaultdict[tuple[str, frozenset[tuple[str, str]]], float] = defaultdict(float)
        for name, labels, value in (sample for family in alike for sample in family.samples):
            totals[name, frozenset(labels.items())] += value
        family = Metric(alike[0].name, alike[0].meaning, alike[0].kind)
        for (name, pairs), value in totals.items():
            family.add_sample(name, dict(pairs), value)
        yield family


def _gauge(name: str, meaning: str) -> Gauge:
    return Gauge(f"aenv_{name}", meaning, registry=None)


def _latency(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(name, meaning, ["operation", *labels], buckets=LATENCY_BUCKETS, registry=None)


def _caches(counts: CacheCounts | None) -> Iterator[Metric]:
    yield GaugeMetricFamily("aenv_block_server_up", "Whether it answered", int(bool(counts)))
    for kind, name, meaning, field in (
        (CounterMetricFamily, "hits", "Chunks read from the node's cache", "hits"),
        (CounterMetricFamily, "misses", "Chunks that a reader waited for", "misses"),
        (CounterMetricFamily, "prefetches", "Chunks fetched ahead of a reader", "prefetches"),
        (CounterMetricFamily, "fetched_bytes", "Read from the repository", "fetched_bytes"),
        (GaugeMetricFamily, "bytes", "What the cache holds", "cached_bytes"),
    ):
        family = kind(f"aenv_cache_{name}", meaning, labels=["cache"])
        for cache, count in counts or ():
            family.add_metric([cache], getattr(count, field))
        yield family
