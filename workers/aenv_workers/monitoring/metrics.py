"""A node's Prometheus metrics. Operations are counted as they end; the rest is read on demand."""

import asyncio
from collections import Counter as Tally
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from aenv_broker.errors import StorageError
from aenv_broker.lifecycle import State
from aenv_broker.rpc import WithData
from aenv_tasks.metrics import LATENCY_BUCKETS
from aenv_tasks.outcomes import Outcome
from aenv_tasks.requests import NoArguments
from aenv_workers.density.metering import measure_node
from aenv_workers.sandboxes.host import Host
from aenv_workers.sandboxes.registry import Registry
from aenv_workers.storage.block_calls import CacheCounts

_BLOCK_SERVER_SECONDS = 1  # within what the gateway waits for a node


class NodeMetrics:
    def __init__(self, host: Host, registry: Registry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._host = host
        self._registry = registry
        self.open_operations = Gauge(
            "aenv_operations_open", "Operations that have begun and not ended", registry=None
        )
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
        """From any thread."""
        operation = outcome.task.method
        self._ended.labels(operation, outcome.code, outcome.blame or "").inc()
        if outcome.queued is not None:
            self._queued.labels(operation).observe(outcome.queued)
        if outcome.seconds is not None:
            self._on_node.labels(operation).observe(outcome.seconds)
        for stage, seconds in outcome.stages.items():
            self._stages.labels(operation, stage).observe(seconds)

    async def read(self, _: NoArguments) -> WithData:
        caches = None
        with suppress(StorageError, TimeoutError):
            async with asyncio.timeout(_BLOCK_SERVER_SECONDS):
                caches = await self._host.exports.cache_counts()
        counted = (self.open_operations, self._ended, self._queued, self._on_node, self._stages)
        families = [*self._load(), *_caches(caches)]
        page = _OfNode(self._host.id, families, counted)
        return WithData(data=await asyncio.to_thread(generate_latest, page))

    def _load(self) -> Iterator[Metric]:
        host = self._host
        load = measure_node(host, list(self._registry))
        states = Tally(sandbox.state for sandbox in load.sandboxes)
        sandboxes = GaugeMetricFamily("aenv_sandboxes", "Sandboxes held", labels=["state"])
        for state in State:
            if not state.is_final:
                sandboxes.add_metric([state], states[state])
        yield sandboxes
        for name, meaning, value in (
            ("microvms", "Sandboxes that have a VMM", host.admission.microvms),
            ("microvms_limit", "node.max_microvms", host.settings.node.max_microvms),
            ("spare_vmms", "VMMs that wait for a guest", len(host.spares)),
            ("uploads_pending", "Snapshots not yet in the repository", len(host.store.uploading())),
            ("guest_memory_bytes", "Memory given to guests", load.memory_bytes),
            ("guest_memory_used_bytes", "Guests' private memory", load.memory_used_bytes),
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
    measured: list[Metric]
    counted: Iterable[Collector]

    def collect(self) -> Iterator[Metric]:
        for family in (*self.measured, *(f for each in self.counted for f in each.collect())):
            for sample in family.samples:
                sample.labels["node"] = self.node
            yield family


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
