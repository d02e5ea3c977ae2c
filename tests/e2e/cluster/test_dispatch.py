"""One client and one node: thousands of calls at once, lost replies, and parts that go away."""

import asyncio
import json
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from aenv_broker.app import RESULT_PREFIX, claim_key
from aenv_client import Fleet, State, errors
from aenv_client._transport.dispatch import Dispatcher
from tests.rigs.cluster import running_cluster
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually


@pytest.fixture(scope="module")
def alone(tmp_path_factory, s3):
    with running_cluster(tmp_path_factory.mktemp("dispatch"), s3) as cluster:
        cluster.node = cluster.add_node(lease_seconds=60)
        yield cluster


@pytest.fixture(scope="module")
def box(alone, busybox):
    return alone.fleet.create(busybox, timeout=None).get()


def connections_by_port():
    """The TCP connections that this process has made."""
    ours = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            ours.add(str(descriptor.readlink()))
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
    # By socket, as the kernel can list one twice while the table changes.
    ports = {row[9]: int(row[2][-4:], 16) for row in rows if f"socket:[{row[9]}]" in ours}
    return Counter(ports.values())


@pytest.mark.long
def test_five_thousand_operations_at_once_share_a_few_connections(alone, box):
    redis_port, node = alone.redis.get_connection_kwargs()["port"], alone.node.info()
    before, most = connections_by_port(), Counter()

    async def run(box):
        kinds = {lambda: box.exec(["true"]): 50, box.memory_usage: 1450, box.usage: 3500}
        with frozen(node.pid):
            operations = [start() for start, count in kinds.items() for _ in range(count)]
            assert not any(operation.ready() for operation in operations)
        everything = asyncio.gather(*operations)
        while not everything.done():
            most.update((connections_by_port() - before) - most)
            await asyncio.wait([everything], timeout=0.1)
        return everything.result()

    with Fleet.connect(alone.redis_url) as fleet:
        results = asyncio.run(run(fleet.sandbox(box.id).get()))
    kinds = Counter(type(result).__name__ for result in results)
    assert kinds == {"ExecResult": 50, "MemoryUsage": 1450, "SandboxUsage": 3500}
    assert 1 < most[redis_port] <= 20
    assert 1 < most[node.data_port] <= 512


@pytest.mark.parametrize("claim_too", [False, True])
def test_a_lost_reply_to_a_create_gives_one_sandbox(alone, box, busybox, monkeypatch, claim_too):
    receive, lost = Dispatcher._receive, []

    def lose_results(dispatcher, stored):
        if (meta := json.loads(stored))["status"] != "SUCCESS":
            return receive(dispatcher, stored)
        lost.append(task := meta["task_id"])
        return alone.redis.delete(RESULT_PREFIX + task, *[claim_key(task)] * claim_too)

    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "_receive", lose_results)
        created = alone.fleet.create(busybox).get(120)
    with created:
        assert (bool(lost), created.info.state) == (True, State.RUNNING)
        assert [each.id for each in alone.fleet.sandboxes().get()] == [box.id, created.id]


def test_calls_from_an_event_loop_wait_out_a_restart_of_redis_in_order(alone, box, busybox):
    async def call_during_restart():
        with alone.redis_down():
            calls = [box.pause(), box.resume(), alone.fleet.create(busybox)]
            assert not any(call.ready() for call in calls)  # so the loop did not wait for them
        return await asyncio.gather(*calls, return_exceptions=True)

    paused, resumed, created = asyncio.run(call_during_restart())
    assert (paused.state, created.kill().get().state) == (State.PAUSED, State.KILLED)
    assert resumed.state == State.RUNNING


def test_every_kind_of_call_to_a_frozen_node_ends_in_a_typed_error(alone, box, busybox):
    process = box.spawn("sleep 999").get()
    calls = [process.wait(), box.exec("touch /begun; sleep 999")]
    eventually(lambda: box.exec("test -e /begun").get().exit_code == 0)
    with frozen(alone.node.info().pid):
        calls += [box.exec("touch /late"), box.read_file("/begun"), box.fork(), box.pause()]
        calls += [alone.fleet.create(busybox, wait=0)]
        eventually(lambda: alone.redis.exists("aenv:reservations"), interval=0.01)
        alone.redis.delete(f"aenv:node:{alone.node.id}")  # rather than wait for its lease
        for call in calls:
            with pytest.raises(errors.NodeUnavailable) as failure:
                call.get(60)
            assert (failure.value.retryable, failure.value.blame) == (True, "infrastructure")
    eventually(lambda: not isinstance(box.exec("true").get(propagate=False), errors.AenvError))
    assert sh(box, "test ! -e /late; echo unharmed") == "unharmed"
    assert [each.id for each in alone.fleet.sandboxes().get()] == [box.id]
