"""What a large fleet costs Redis, beside one a tenth of its size: `python -m benchmarks.scale`.

The nodes and sandboxes are simulated: they are only records, written and read by the product's own
code, in two real Redis servers. The cost of a call is the CPU time that Redis spent on it, which
other work on the host disturbs less than it does the clock. `--real` measures a real node.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import redis

from aenv_client import Fleet
from tests.rigs.embedded import Embedded
from tests.rigs.redis_server import running_redis
from tests.rigs.simulation import RECORDS_A_NODE, WORKLOADS, Simulation
from tests.rigs.targets import prepare_cache

_CALLS = 100
_IDLE_SECONDS = 20


async def simulate(nodes: int, rounds: int) -> None:
    async with AsyncExitStack() as undo:
        fleets = []
        for size in (nodes // 10, nodes):
            folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
            url = undo.enter_context(running_redis(folder))
            fleets.append(await undo.enter_async_context(Simulation.of(url, size)))
        small, large = (f"{f.size} nodes, {f.size * RECORDS_A_NODE:,} records, µs" for f in fleets)
        print(f"Redis holds {fleets[1].bytes_a_record:,.0f} bytes for each record\n")
        print(f"| Call | {small} | {large} | Ratio |\n|---|--:|--:|--:|")
        for name, workload in WORKLOADS.items():
            # In turn, so that both meet the same disturbances.
            pairs = [
                [(await fleet.measure(workload, _CALLS)).cpu_seconds * 1e6 for fleet in fleets]
                for _ in range(rounds)
            ]
            few, many = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {name} | {few:.0f} | {many:.0f} | {many / few:.2f} |", flush=True)


def measure_a_real_node() -> None:
    """Celery's messages, claims, results and events are all counted."""
    prepare_cache()
    stack_settings = {"flower_enabled": False, "gateway_enabled": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        Embedded(Path(folder) / "home").running(stack=stack_settings) as stack,
        Fleet.connect(stack.redis_url) as fleet,
        redis.Redis.from_url(stack.redis_url) as server,
    ):
        box = fleet.create(memory_mb=256).get()
        idle, _, seconds = _cost(server, lambda: time.sleep(_IDLE_SECONDS), 1)
        print(f"An idle node, with Redis's own upkeep: {idle / seconds * 1e6:.0f} µs a second\n")
        print("| Call | Redis's CPU, µs | Bytes kept |\n|---|--:|--:|")
        calls: dict[str, tuple[Callable[[], object], int]] = {
            "exec": (lambda: box.exec(["true"]).get(), 500),
            "create and kill": (lambda: fleet.create(memory_mb=256).get().kill().get(), 50),
        }
        for name, (call, times) in calls.items():
            call()
            cpu, kept, took = _cost(server, call, times)
            print(f"| {name} | {(cpu - idle * took / seconds) * 1e6:.0f} | {kept:.0f} |")


def _cost(server: Any, call: Callable[[], object], times: int) -> tuple[float, float, float]:
    """Of one call: Redis's CPU seconds, the bytes that its keys grew by, and the seconds."""

    def stored_bytes() -> int:
        return sum(server.memory_usage(key, samples=0) or 0 for key in server.scan_iter())

    def cpu_seconds() -> float:
        used = server.info("cpu")
        return float(used["used_cpu_user"] + used["used_cpu_sys"])

    stored, cpu, started = stored_bytes(), cpu_seconds(), time.monotonic()
    for _ in range(times):
        call()
    cpu, seconds = cpu_seconds() - cpu, time.monotonic() - started
    return cpu / times, (stored_bytes() - stored) / times, seconds / times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--real", action="store_true")
    arguments = parser.parse_args()
    if arguments.nodes < 100:
        parser.error("--nodes must be 100 or more, so that the small fleet has every kind of node")
    if arguments.real:
        measure_a_real_node()
    else:
        asyncio.run(simulate(arguments.nodes, arguments.rounds))


if __name__ == "__main__":
    main()
