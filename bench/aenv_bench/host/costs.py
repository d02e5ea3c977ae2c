"""The node's CPU for each operation, and how its starts spread over cores."""

import asyncio
import os
import statistics
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any

from aenv_bench.host import stand_in
from aenv_bench.host.cpu import NodeCpu, host_seconds, seconds_of
from aenv_bench.host.docker import local_docker
from aenv_bench.noop import noop_worker
from aenv_bench.results import Row, Samples
from aenv_bench.rig import Rig, answer, kill
from aenv_bench.series import Series
from aenv_workers.network.addresses import GATEWAY

_NO_OPS = 300
_TURNS = 16
_STARTS = 300
_SEND_A_PACKET = f"echo > /dev/udp/{GATEWAY}/9"
_NAMES = {
    "create": "Node CPU for a create and its kill",
    "alone": "- one at a time",
    "networked": "- with a command that uses the network",
    "fork": "Node CPU for a fork's child and its kill",
    "exec": "Node CPU for an exec, one at a time",
    "snapshot": "Node CPU for a snapshot of an idle guest, with its upload",
}
_TARGETS = {"create": 5, "fork": 5, "exec": 1, "snapshot": 5}
_STARTING = {"create", "alone", "networked", "fork"}
_PARALLEL = {"worker", "keeper"}
"""The roles of which a node has several processes, each with a share of the sandboxes."""


async def measure(rig: Rig) -> AsyncIterator[Row]:
    rounds, rates = range(rig.options.rounds), {}
    for cpus in dict.fromkeys((1, 2, all_cpus := len(os.sched_getaffinity(0)))):
        async with stand_in.standing_in(rig, cpus):
            count = min(_STARTS, 2 * rig.options.crowd) * min(cpus, 8)
            rates[cpus] = Samples(
                values=[await stand_in.start_and_kill(rig, count) for _ in rounds], are_rates=True
            )
            if cpus == all_cpus:
                in_the_vmm = statistics.median(
                    [await stand_in.milliseconds_in_the_vmm(rig) for _ in range(_TURNS)]
                )
                wide_on_stand_in = await _wide_fork(rig)
                on_stand_in = await _Costs(rig, in_the_vmm).measure(_TARGETS)
    await rig.start()
    costs = _Costs(rig, in_the_vmm)
    for work, row in (await costs.measure(_NAMES)).items():
        yield row.model_copy(update={"at_most": _TARGETS.get(work)})
        if work in _TARGETS:
            yield on_stand_in[work].model_copy(update={"name": f"- {work}, with a stand-in VMM"})
        if work == "create":
            yield costs.serial_part
    for row in await costs.others():
        yield row
    yield Row(
        name="Starts a second on two cores, with a stand-in VMM",
        unit="/s",
        ours=rates[2],
        baseline=rates[1],
        against="one core",
        at_least=1.6,
    )
    if all_cpus > 2:
        yield Row(name=f"- on {all_cpus} cores", unit="/s", ours=rates[all_cpus])
    real = await stand_in.start_and_kill(rig, rig.options.crowd // 4 * all_cpus)
    yield Row(name="Starts a second, with the real VMM", unit="/s", ours=Samples(values=[real]))
    name = f"Fork {rig.options.crowd // 2}"
    yield Row(name=name, ours=await _wide_fork(rig))
    yield Row(name="- with a stand-in VMM", ours=wide_on_stand_in)


async def _wide_fork(rig: Rig) -> Samples:
    forks = Series()
    async with await rig.fleet.create() as box:
        await rig.settle()
        with forks.lap():
            children = await box.fork(rig.options.crowd // 2)
        await kill(*children)
    return forks.samples


class _Costs:
    serial_part: Row

    def __init__(self, rig: Rig, in_the_vmm: float) -> None:
        self._rig, self._in_the_vmm = rig, in_the_vmm
        self._cpu = NodeCpu(rig)
        self._creates, self._execs, self._kills = Series(), Series(), Series()

    async def measure(self, chosen: Collection[str]) -> dict[str, Row]:
        rig, forks = self._rig, self._rig.options.forks
        async with await rig.fleet.create(timeout=None) as box:

            async def fork() -> None:
                await kill(*await box.fork(forks))

            async def execute() -> None:
                for _ in range(8 * _TURNS):
                    await answer(box)

            async def snapshot() -> None:
                for _ in range(_TURNS):
                    taken = await box.snapshot()
                await taken.uploaded()

            works = {
                "create": (lambda: self._create(forks), 2 * forks),
                "alone": (lambda: self._create(1, rounds=_TURNS // 2), _TURNS // 2),
                "networked": (lambda: self._create(forks, 1, _SEND_A_PACKET), forks),
                "fork": (fork, forks),
                "exec": (execute, 8 * _TURNS),
                "snapshot": (snapshot, _TURNS),
            }
            spent, no_ops = await self._take_turns({work: works[work] for work in chosen})

        def row(name: str, costs: list[Counter[str]], added: float = 0, **terms: Any) -> Row:
            ours = Samples(values=[each.total() + added for each in costs])
            roles = {
                role: statistics.median(each[role] for each in costs)
                for role in sum(costs, Counter[str]())
            }
            roles |= {"in the VMM's process": added} if added else {}
            return Row(
                name=name, ours=ours, baseline=no_ops, against="a no-op", stages=roles, **terms
            )

        serial = [
            Counter({r: ms for r, ms in each.items() if r not in _PARALLEL})
            for each in spent["create"]
        ]
        self.serial_part = row("- the part that no two starts can do at once", serial, at_most=0.7)
        return {
            work: row(_NAMES[work], costs, self._in_the_vmm * (work in _STARTING))
            for work, costs in spent.items()
        }

    async def others(self) -> list[Row]:
        idle = Samples(values=[1000 * self._cpu.idle.total()])
        return [Row(name="Node CPU in each idle second", ours=idle), *await self._beside_docker()]

    async def _take_turns(
        self, works: Mapping[str, tuple[Callable[[], Awaitable[None]], int]]
    ) -> tuple[dict[str, list[Counter[str]]], Samples]:
        spent: dict[str, list[Counter[str]]] = {name: [] for name in works}
        no_ops = []
        with noop_worker(self._rig.redis_url) as (round_trip, worker):
            for work, _ in works.values():  # which fills the pools
                await work()
            await self._cpu.calibrate()
            processes = os.getpid(), worker, self._rig.redis_pid
            for _ in range(self._rig.options.rounds):
                for name, (work, count) in works.items():
                    spent[name].append(await self._cpu.of(work, count))
                before = sum(map(seconds_of, processes))
                for _ in range(_NO_OPS):
                    round_trip()
                no_ops.append(1000 * (sum(map(seconds_of, processes)) - before) / _NO_OPS)
        return spent, Samples(values=no_ops)

    async def _create(self, callers: int, rounds: int = 2, command: str = "") -> None:
        async def call() -> None:
            for _ in range(rounds):
                async with await self._rig.fleet.create() as box:
                    if command:
                        await box.exec(command)

        await asyncio.gather(*(call() for _ in range(callers)))

    async def _cycle(self) -> None:
        for _ in range(_TURNS):
            with self._creates.lap():
                box = await self._rig.fleet.create()
            with self._execs.lap():
                await answer(box)
            with self._kills.lap():
                await box.kill()

    async def _beside_docker(self) -> list[Row]:
        """Its containers do nothing, so all the CPU that the host uses meanwhile is Docker's."""
        ours = (await self._cpu.of(self._cycle, _TURNS)).total() + self._in_the_vmm
        theirs, cpu = (Series(), Series(), Series()), None
        with local_docker(self._rig.folder) as docker:
            if docker:
                docker.take_turn(Series(), Series(), Series())
                before = host_seconds() - time.process_time()
                for _ in range(_TURNS):
                    docker.take_turn(*theirs)
                cpu = Samples(
                    values=[1000 * (host_seconds() - time.process_time() - before) / _TURNS]
                )
        against = "Docker" if cpu else None
        timed = zip(
            ("Create", "First exec", "Kill"),
            (self._creates, self._execs, self._kills),
            theirs,
            strict=True,
        )
        return [
            Row(
                name="Node CPU for a create, an exec and a kill",
                ours=Samples(values=[ours]),
                baseline=cpu,
                against=against,
            ),
            *(
                Row(name=name, ours=own.samples, baseline=cpu and its.samples, against=against)
                for name, own, its in timed
            ),
        ]
