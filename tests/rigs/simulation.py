"""A large fleet of records, and the calls whose cost must not grow with it.

A workload prepares some calls, yields them to be measured, and puts the fleet back as it was.
"""

import asyncio
import random
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from aenv_broker.models import JobInfo, new_id
from aenv_broker.records.clock import ENDED_SECONDS
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Demand
from aenv_broker.records.rooms import Load
from aenv_broker.records.sweeps import SweepRecords
from tests.rigs.paper_fleet import PLATFORM, PaperFleet, node_info, sandbox_ids, sandbox_info

RECORDS_A_NODE = 500
_RUNNING, _ENDED = 100, 100  # of those; the rest are paused
_MAX_MICROVMS, _ZONES, _JOBS_A_NODE, _SOURCES = 512, 4, 5, 50
_LONG = 6 * 3600  # so that nothing lapses unless a workload has it do so


class Cost(NamedTuple):
    cpu_seconds: float
    commands: float
    """Those that scripts call, too."""


class Simulation(PaperFleet):
    @classmethod
    @asynccontextmanager
    async def of(cls, url, size, records_a_node=RECORDS_A_NODE):
        async with cls.empty(url) as fleet:
            fleet.size, fleet.rng, fleet.cursors = size, random.Random(1), []
            fleet.jobs, fleet.sweeps = JobRecords(fleet.redis), SweepRecords(fleet.redis)
            before = (await fleet.redis.info("memory"))["used_memory"]
            for number in range(size):
                await fleet._populate(number, records_a_node)
            grown = (await fleet.redis.info("memory"))["used_memory"] - before
            fleet.bytes_a_record = grown / (size * records_a_node)
            yield fleet

    async def measure(self, workload, count):
        async with workload(self, count) as calls:
            before = await self.redis.info()
            for call in calls:
                await call()
            after = await self.redis.info()
        cpu = sum(after[name] - before[name] for name in ("used_cpu_user", "used_cpu_sys"))
        commands = after["total_commands_processed"] - before["total_commands_processed"]
        return Cost(cpu / count, commands / count)

    def some_node(self):
        return self.rng.randrange(self.size)

    def load(self):
        microvms = _RUNNING + self.rng.randrange(8)
        return Load(microvms, 512 * microvms, max_allocated_mb=1 << 20, default_mb=512)

    async def beat(self, number):
        labels = {"zone": f"zone-{number % _ZONES}", "host": f"host-{number}"}
        info = node_info(f"node-{number}", _MAX_MICROVMS, labels=labels)
        await self.nodes.renew(info, "key", self.load(), _LONG)

    async def begin_job(self, lease):
        process = {"host": "trainer", "pid": 1, "created_at": datetime.now(UTC)}
        await self.jobs.renew(info := JobInfo(id=new_id("job"), lease=lease, **process))
        return info

    async def put(self, info, **changes):
        info = info.model_copy(update=changes | {"revision": info.revision + 1})
        await self.sandboxes.put(info.model_validate(dict(info)), self.load())
        return info

    async def new_records(self, count, **fields):
        fresh = (sandbox_info(i, f"node-{self.some_node()}", **fields) for i in sandbox_ids(count))
        return [await self.put(info) for info in fresh]

    async def erase(self, infos):
        for info in infos:
            await self.put(info, state="killed", expires_at=None, durability=None)
            await self.redis.delete(f"aenv:sandbox:{info.id}", f"aenv:history:{info.id}")
            await self.redis.zrem("aenv:ended", info.id)

    async def _populate(self, number, records):
        node, share = f"node-{number}", records / RECORDS_A_NODE
        await self.beat(number)
        await self.sweeps.watch(node, _LONG)
        jobs = [(await self.begin_job(_LONG)).id for _ in range(_JOBS_A_NODE)]
        states = [{}] * int(_RUNNING * share) + [{"state": "killed"}] * int(_ENDED * share)
        states += [paused_until(_LONG)] * (records - len(states))
        infos = [
            sandbox_info(sandbox, node, job=self.rng.choice(jobs), **state)
            for sandbox, state in zip(sandbox_ids(records), states, strict=True)
        ]
        self.cursors.append(infos[0].cursor)
        await asyncio.gather(*(self.sandboxes.put(info) for info in infos))


def paused_until(seconds):
    saved = {"state": "paused", "durability": "repository", "saved_as": new_id("paused")}
    return saved | {"expires_at": datetime.now(UTC) + timedelta(seconds=seconds)}


def placing(size, terms=lambda fleet: {}):
    @asynccontextmanager
    async def workload(fleet, count):
        async def place(demand):
            assert len((await fleet.placement.ask(demand)).nodes) == size

        demands = [Demand(sandbox_ids(size), 512, **terms(fleet)) for _ in range(count)]
        yield [partial(place, demand) for demand in demands]
        for demand in demands:
            await fleet.placement.unreserve(demand.sandboxes)

    return workload


def particular(fleet):
    zone, source = f"zone-{fleet.rng.randrange(_ZONES)}", f"image-{fleet.rng.randrange(_SOURCES)}"
    return {"labels": {"zone": zone}, "platform": PLATFORM, "source": source}


@asynccontextmanager
async def placing_behind_a_waiter(fleet, count):
    async def refused(demand):
        assert (await fleet.placement.ask(demand)).behind

    await fleet.placement.stand("waiter", Demand([]).kind, 1)
    await fleet.redis.expire("aenv:waiter:waiter", _LONG)
    yield [partial(refused, Demand([sandbox])) for sandbox in sandbox_ids(count)]
    await fleet.placement.leave("waiter")


@asynccontextmanager
async def listing(fleet, count):
    async def page(cursor):
        assert len(await fleet.sandboxes.page(100, cursor, newest_first=False)) == 100

    first_half = fleet.cursors[: fleet.size // 2]
    yield [partial(page, fleet.rng.choice(first_half)) for _ in range(count)]


@asynccontextmanager
async def changing_state(fleet, count):
    infos = await fleet.new_records(count)
    yield [partial(fleet.put, info, **paused_until(_LONG)) for info in infos]
    await fleet.erase(info.model_copy(update={"revision": 9}) for info in infos)


@asynccontextmanager
async def expiring_records(fleet, count):
    """Each call ends one sandbox, which trims the index, and finds an old record gone."""

    async def end(info, old):
        await fleet.redis.zadd("aenv:ended", {old.id: time.time() - 2 * ENDED_SECONDS})
        await fleet.redis.pexpire(f"aenv:sandbox:{old.id}", 0)
        await fleet.put(info, state="killed")

    infos, olds = await fleet.new_records(count), await fleet.new_records(count, state="killed")
    yield [partial(end, info, old) for info, old in zip(infos, olds, strict=True)]
    assert not any(await fleet.redis.zmscore("aenv:ended", [old.id for old in olds]))
    await fleet.erase(infos + olds)


@asynccontextmanager
async def expiring_reservations(fleet, count):
    async def lapse(sandbox):
        await fleet.redis.zadd("aenv:reservation-ends", {sandbox: 1})
        await fleet.beat(fleet.some_node())

    await fleet.placement.ask(Demand(ids := sandbox_ids(count), 512))
    yield [partial(lapse, sandbox) for sandbox in ids]
    assert not await fleet.redis.exists("aenv:reservations")


@asynccontextmanager
async def heartbeats(fleet, count):
    yield [partial(fleet.beat, fleet.some_node()) for _ in range(count)]


@asynccontextmanager
async def renewing_a_job(fleet, count):
    info = await fleet.begin_job(_LONG)
    yield [partial(fleet.jobs.renew, info)] * count
    await fleet.jobs.end(info.id, "was closed")


@asynccontextmanager
async def idle_sweeps(fleet, count):
    async def sweep():
        assert not any(await fleet.sweeps.tick(f"node-{fleet.some_node()}", _LONG))

    yield [sweep] * count


@asynccontextmanager
async def busy_sweeps(fleet, count):
    """Each call finds a lost node, a job whose lease has run out, and an overdue sandbox."""

    async def sweep(info):
        due = fleet.redis.pipeline().zadd("aenv:watched", {"lost": -1})
        await due.zadd("aenv:jobs", {info.job: -1}).zadd("aenv:retained", {info.id: 1}).execute()
        found = await fleet.sweeps.tick(f"node-{fleet.some_node()}", _LONG)
        assert found.lost_nodes and info.job in found.ended_jobs
        assert info.id in found.overdue_sandboxes

    infos = []
    for _ in range(count):
        job = await fleet.begin_job(_LONG)
        infos += await fleet.new_records(1, job=job.id, **paused_until(_LONG))
    yield [partial(sweep, info) for info in infos]
    await fleet.erase(infos)
    await fleet.sweeps.unwatch("lost")
    for info in infos:
        await fleet.jobs.end(info.job, "was closed")


WORKLOADS = {
    "Place a sandbox": placing(1),
    "Place one by label, platform and locality": placing(1, particular),
    "Place a group of 16": placing(16),
    "Be told to wait in line": placing_behind_a_waiter,
    "List a page of 100": listing,
    "Store a change of state": changing_state,
    "End a sandbox, and expire an old record": expiring_records,
    "Renew a node's lease": heartbeats,
    "Renew one, and expire a reservation": expiring_reservations,
    "Renew a job's lease": renewing_a_job,
    "Sweep, with nothing due": idle_sweeps,
    "Sweep up a node, a job and a paused sandbox": busy_sweeps,
}
