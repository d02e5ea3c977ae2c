import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from aenv_broker.connection import connect
from aenv_broker.errors import JobEnded, NotFound, SandboxFailed, SnapshotLost
from aenv_broker.lifecycle import State
from aenv_broker.models import (
    Durability,
    JobInfo,
    Platform,
    Resources,
    SandboxInfo,
    SnapshotInfo,
)
from aenv_broker.records import SandboxRecords, SnapshotRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.sweeps import SweepRecords
from tests.rigs.redis_server import running_redis

NOW = datetime.now(UTC)
JOB = JobInfo(id="job", host="here", pid=1, created_at=NOW, lease=30)
LOSS = SandboxFailed("its node was lost")
UPLOADED = {"state": "paused", "durability": "repository", "saved_as": "paused-1"}


class Records:
    def __init__(self, redis):
        self.redis = redis
        self.jobs, self.sweeps = JobRecords(redis), SweepRecords(redis)
        self.sandboxes, self.snapshots = SandboxRecords(redis), SnapshotRecords(redis)

    async def due(self, *, after=0):
        """What a node is handed once the fleet has run for that many more seconds."""
        await self.redis.hincrbyfloat("aenv:clock", "seconds", after)
        return await self.sweeps.tick("sweeper", lost_after=20)


@pytest.fixture
def with_records(tmp_path):
    with running_redis(tmp_path) as url:

        async def run(scenario):
            async with connect(url) as client:
                await scenario(Records(client))

        yield lambda scenario: asyncio.run(run(scenario))


def sandbox(**fields):
    usual = {"id": "box", "node": "a", "state": "running", "vmm": "qemu", "source": "base"}
    terms = {"resources": Resources(), "timeout": 1, "on_timeout": "pause"}
    return SandboxInfo(**usual | fields, **terms, created_at=NOW)


def snapshot(**fields):
    platform = Platform(vmm="qemu", version="7", accelerator="tcg", architecture="any", cpu="any")
    usual = {"id": "snap-1", "sandbox": "box", "node": "a", "durability": "node", "added_bytes": 0}
    return SnapshotInfo(**usual | fields, platform=platform, resources=Resources(), created_at=NOW)


def test_a_silent_job_ends_for_good_and_is_due_until_it_has_nothing(with_records):
    async def scenario(records):
        await records.jobs.renew(JOB)
        await records.sandboxes.put(sandbox(job="job"))
        await records.snapshots.add(snapshot(job="job"))
        assert not (await records.due(after=20)).ended_jobs
        assert await records.jobs.renew(JOB) is None
        assert not (await records.due(after=20)).ended_jobs

        assert (await records.due(after=20)).ended_jobs == ["job"]
        assert not (await records.due()).ended_jobs  # one node has it in hand
        assert await records.jobs.renew(JOB) == "let its lease run out"
        with pytest.raises(JobEnded, match="let its lease run out"):
            await records.jobs.require_open("job")
        assert await records.jobs.members("job", 10) == (["box"], ["snap-1"])

        await records.sandboxes.put(sandbox(job="job", state="killed", revision=1))
        assert (await records.due(after=10)).ended_jobs == ["job"]
        await records.snapshots.drop(snapshot(job="job"))
        assert not (await records.due(after=10)).ended_jobs
        assert await records.jobs.all() == []

    with_records(scenario)


def test_an_outage_is_held_against_no_job_and_no_node(with_records):
    async def scenario(records):
        await records.sweeps.tick("a", lost_after=20)
        await records.jobs.renew(JOB)
        await records.sandboxes.put(sandbox(job="job"))
        await records.redis.hincrbyfloat("aenv:clock", "wound_at", -3600)
        assert await records.due() == ([], [], [])
        assert await records.due(after=30) == (["a"], ["job"], [])

    with_records(scenario)


def test_a_job_that_redis_has_lost_ends_unless_its_process_lives(with_records):
    async def scenario(records):
        await records.sandboxes.put(sandbox(id="one", job="job"))
        await records.sandboxes.put(sandbox(id="two", job="dead"))
        assert not (await records.due(after=20)).ended_jobs
        await records.jobs.renew(JOB)
        assert (await records.due(after=20)).ended_jobs == ["dead"]
        assert await records.jobs.all() == [JOB.model_copy(update={"sandboxes": 1})]

    with_records(scenario)


def test_what_joins_a_job_after_its_end_is_due_at_once(with_records):
    async def scenario(records):
        await records.jobs.renew(JOB)
        await records.jobs.end("job", "was closed")
        await records.snapshots.add(snapshot(job="job"))
        assert (await records.due()).ended_jobs == ["job"]
        assert await records.jobs.endings(["job", "other"]) == {"job": "was closed"}

    with_records(scenario)


def test_a_node_that_has_a_lease_is_not_lost(with_records):
    async def scenario(records):
        await records.sweeps.watch("a", lost_after=20)
        await records.sandboxes.put(sandbox())
        await records.redis.hset("aenv:node:a", "json", "{}")
        assert not (await records.due(after=30)).lost_nodes
        assert not await records.sandboxes.write_off(sandbox(), LOSS)

    with_records(scenario)


@pytest.mark.parametrize("ender", ["sweeper", "killer"])
def test_what_others_have_ended_stays_so_whatever_epoch_its_node_has_reached(with_records, ender):
    async def scenario(records):
        boxes = records.sandboxes
        await boxes.put(sandbox())
        if ender == "sweeper":
            await boxes.write_off(sandbox(), LOSS)
        else:
            await boxes.take_over(sandbox(), "b")
            await boxes.put(sandbox(node="b", state="killed", epoch=2, revision=2))
        for epoch in (1, 2, 9):
            assert not await boxes.put(sandbox(epoch=epoch, revision=99))
        assert (await boxes.get("box")).state.is_final
        assert await boxes.all() == await boxes.owned_by("a") == []

    with_records(scenario)


def test_a_resume_that_a_lost_node_had_begun_is_undone_and_cannot_be_finished(with_records):
    async def scenario(records):
        await records.sandboxes.put(resuming := sandbox(**UPLOADED | {"state": "resuming"}))
        assert (await records.sandboxes.write_off(resuming, LOSS)).portable
        assert not await records.sandboxes.put(sandbox(state="resuming", revision=5))
        assert (await records.sandboxes.get("box")).state == State.PAUSED

    with_records(scenario)


def test_only_a_paused_uploaded_sandbox_past_its_retention_is_overdue(with_records):
    async def scenario(records):
        past, future = NOW - timedelta(minutes=1), NOW + timedelta(days=1)
        for info in (
            sandbox(id="overdue", expires_at=past, **UPLOADED),
            sandbox(id="kept", expires_at=future, **UPLOADED),
            sandbox(id="resumed", expires_at=past, **UPLOADED),
            sandbox(id="resumed", expires_at=past, epoch=2),
        ):
            await records.sandboxes.put(info)
        assert (await records.due()).overdue_sandboxes == ["overdue"]

    with_records(scenario)


def test_a_lost_snapshot_comes_back_with_its_node_and_a_deleted_one_does_not(with_records):
    async def scenario(records):
        snapshots, uploaded = records.snapshots, {"durability": Durability.REPOSITORY}
        lost, deleted, safe = snapshot(name="ready"), snapshot(id="snap-2"), snapshot(id="snap-3")
        for info in (lost, deleted, safe):
            await snapshots.add(info)
        await snapshots.drop(deleted)
        await snapshots.update(safe.model_copy(update=uploaded))
        assert await snapshots.staged_on("a") == [lost]
        for info in (lost, deleted, safe):
            await snapshots.write_off(info)
        assert [info.id for info in await snapshots.all()] == ["snap-3"]
        with pytest.raises(SnapshotLost):
            await snapshots.get("ready")

        assert await snapshots.update(lost.model_copy(update=uploaded))
        assert not await snapshots.update(deleted.model_copy(update=uploaded))
        assert (await snapshots.get("ready")).durability == Durability.REPOSITORY
        with pytest.raises(NotFound, match="there is no snapshot"):
            await snapshots.get("snap-2")

    with_records(scenario)
