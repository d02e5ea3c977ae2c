import asyncio
from datetime import UTC, datetime

import pytest

from aenv_broker.connection import connect
from aenv_broker.errors import SandboxFailed
from aenv_broker.lifecycle import MOVES, State
from aenv_broker.models import NodeInfo, Platform, Resources, SandboxInfo
from aenv_broker.records import NodeRecords, SandboxRecords
from aenv_broker.records.rooms import Load
from tests.rigs.redis_server import running_redis

PLATFORM = Platform(vmm="qemu", version="7.2", accelerator="tcg", architecture="any", cpu="any")


@pytest.fixture
def with_redis(tmp_path):
    with running_redis(tmp_path) as url:

        async def run(scenario):
            async with connect(url) as client:
                await scenario(client)

        yield lambda scenario: asyncio.run(run(scenario))


def sandbox(**fields):
    usual = {"id": "box", "node": "a", "vmm": "qemu", "source": "base", "resources": Resources()}
    return SandboxInfo(
        **usual | fields, created_at=datetime.now(UTC), timeout=1, on_timeout="pause"
    )


def node(name, room, platform=PLATFORM):
    address = {"data_host": "127.0.0.1", "data_port": 1}
    return NodeInfo(id=name, boot_id="boot", pid=1, platform=platform, max_microvms=room, **address)


def test_kill_is_a_move_from_every_state_that_has_not_ended():
    assert set(MOVES) == set(State)
    cannot = {state for state in State if State.KILLING not in MOVES[state]}
    assert cannot == {State.KILLING, State.KILLED, State.FAILED}
    assert {state for state in State if state.is_final} == {State.KILLED, State.FAILED}


def test_a_late_write_or_an_old_owner_cannot_change_a_record(with_redis):
    async def scenario(client):
        records = SandboxRecords(client)
        assert await records.put(sandbox(state="running", epoch=2, revision=10))
        assert await records.put(sandbox(state="resuming", epoch=2, revision=9))
        assert await records.put(sandbox(state="killed", epoch=1, revision=99))
        assert not await records.put(sandbox(state="killed", node="b", epoch=2, revision=99))
        assert [info.state for info in await records.all()] == [State.RUNNING]

        await records.put(sandbox(state="killed", epoch=2, revision=11))
        assert await records.all() == await records.owned_by("a") == []
        assert [info.state for info in await records.all(ended=True)] == [State.KILLED]

    with_redis(scenario)


def test_one_node_wins_a_portable_sandbox_and_its_old_owner_is_refused(with_redis):
    async def scenario(client):
        records = SandboxRecords(client)
        await NodeRecords(client).renew(node("a", room=1), "key", Load(), lease=60)
        await records.put(paused := sandbox(state="paused", durability="repository"))
        outcomes = await asyncio.gather(*(records.take_over(paused, name) for name in "bcd"))
        (winner,) = filter(None, outcomes)
        assert not await records.put(sandbox(state="resuming", epoch=2, revision=5))
        assert await records.owned_by(winner.node) == [winner]
        assert (await records.owned_by("a"), await records.taken_from("a")) == ([], ["box"])

    with_redis(scenario)


def test_any_other_sandbox_is_taken_only_from_a_node_that_is_down(with_redis):
    async def scenario(client):
        records, nodes = SandboxRecords(client), NodeRecords(client)
        await nodes.renew(node("a", room=1), "key", Load(), lease=60)
        await records.put(running := sandbox(state="running"))
        assert not await records.take_over(running, "b")
        await nodes.withdraw("a")
        assert (await records.take_over(running, "b")).node == "b"

    with_redis(scenario)


def test_a_failure_gives_way_only_to_a_saved_pause_that_is_no_older(with_redis):
    def saved(epoch, **fields):
        return sandbox(state="paused", durability="node", saved_as="p", epoch=epoch, **fields)

    async def scenario(client):
        records, loss = SandboxRecords(client), SandboxFailed("its node was lost")
        await records.put(running := sandbox(state="running", epoch=2))
        await records.write_off(running, loss)
        assert not await records.put(saved(1))  # it has run on since
        assert not await records.put(sandbox(state="paused", durability="memory", epoch=2))
        await records.put(paused := saved(2, revision=3))
        assert await records.all(ended=True) == await records.owned_by("a") == [paused]
        assert await client.ttl("aenv:sandbox:box") == -1

        await records.write_off(paused, loss)
        await records.give_up("box")
        assert not await records.put(paused)

        # Its owner found this very state to be missing, but knew of no later one.
        await records.put(saved(1, id="two").model_copy(update={"state": State.FAILED}))
        await records.put(saved(1, id="two"))
        assert await records.all() == []
        await records.put(later := saved(3, id="two", node="b"))
        assert await records.all() == [later]

    with_redis(scenario)


def test_a_task_can_be_cancelled_at_any_step_of_a_request(with_redis):
    async def scenario(client):
        async def ask_for_a_while():
            for _ in range(1000):
                await client.ping()

        for steps in range(12):
            assert await client.echo("in step") == "in step"
            asking = asyncio.create_task(ask_for_a_while())
            for _ in range(steps):
                await asyncio.sleep(0)
            asking.cancel()
            await asyncio.wait([asking])
            assert asking.cancelled()

    with_redis(scenario)


def test_a_jobs_killed_sandboxes_are_forgotten_first_and_only_beyond_a_thousand(with_redis):
    async def scenario(client):
        records = SandboxRecords(client)
        await records.put(sandbox(id="alone", state="killed"))
        await records.put(sandbox(id="failed", state="failed", job="job"))
        for number in range(1010):
            await records.put(sandbox(id=f"box-{number}", state="killed", job="job"))
        assert len(await records.all(ended=True)) == 1012  # as all are new
        await client.zadd("aenv:ended-in-jobs", {f"box-{n}": n for n in range(1010)})
        for number in range(1010, 1020):
            await records.put(sandbox(id=f"box-{number}", state="killed", job="job"))
        kept = {info.id for info in await records.all(ended=True)}
        assert kept == {"alone", "failed", *(f"box-{number}" for number in range(20, 1020))}
        assert await client.exists("aenv:sandbox:box-0", "aenv:history:box-0") == 0

    with_redis(scenario)
