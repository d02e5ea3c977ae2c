"""Waiting, labels, spread forks and drains, on two small nodes."""

import json
import subprocess
import sys

import pytest

from aenv_client import Fleet, State, errors
from tests.rigs.cluster import running_cluster
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

ROOM = 3
COUNTER = 'n=0; while read line; do n=$((n + 1)); echo "$n $line" > /count; done'


@pytest.fixture(scope="module")
def pair(tmp_path_factory, s3):
    with running_cluster(tmp_path_factory.mktemp("placing"), s3) as cluster:
        small = {"max_microvms": ROOM, "outage_seconds": 3}
        cluster.first = cluster.add_node(**small, labels={"rack": "a", "disk": "ssd"})
        cluster.second = cluster.add_node(**small, labels={"rack": "b", "disk": "ssd"})
        yield cluster


@pytest.fixture
def fleet(pair):
    with Fleet.connect(pair.redis_url) as fleet:
        yield fleet
    fleet = pair.fleet
    eventually(lambda: len(fleet.nodes().get()) == 2)
    for node in fleet.nodes().get():
        fleet.undrain(node.id).get()
    all_of(box.kill() for box in fleet.sandboxes().get())
    eventually(lambda: not pair.redis.exists("aenv:reservations"), seconds=5)
    eventually(lambda: not any(node.microvms for node in fleet.nodes().get()))


def all_of(operations):
    return [operation.get(300) for operation in list(operations)]


def waiting(operation):
    eventually(lambda: operation.progress == "waiting for room" or operation.ready(), interval=0.01)
    assert not operation.ready(), operation.result
    return operation


def in_line(pair, places):
    eventually(lambda: pair.redis.zcard("aenv:line") == places, interval=0.01)


@pytest.mark.long
def test_waiters_are_served_in_turn_and_small_ones_do_not_starve_a_group(pair, fleet, busybox):
    on_a = {"labels": {"rack": "a"}}
    parent, *others = all_of(fleet.create(busybox, **on_a) for _ in range(ROOM))
    assert {box.info.node for box in (parent, *others)} == {pair.first.id}
    with pytest.raises(errors.NoCapacity, match=r"after 0\.2 s of waiting.*max_microvms"):
        fleet.create(busybox, **on_a, wait=0.2).get()
    with pytest.raises(errors.NoCapacity, match="even when empty"):
        parent.fork(ROOM + 1, wait=600).get(30)

    with Fleet.connect(pair.redis_url) as other_client, fleet.job() as job:
        group = waiting(parent.fork(2, wait=600))
        earlier = waiting(other_client.create(busybox, **on_a, wait=600))
        revoked = waiting(fleet.create(busybox, **on_a, wait=600))
        abandoned = waiting(fleet.create(busybox, **on_a, wait=600, job=job))
        later = waiting(fleet.create(busybox, **on_a, wait=600))
        revoked.revoke()
        job.close().get()
        for operation, error in ((revoked, errors.Revoked), (abandoned, errors.JobEnded)):
            with pytest.raises(error):
                operation.get(30)

        others.pop().kill().get()
        with pytest.raises(errors.NoCapacity, match="kept for those who wait"):
            parent.fork(wait=0).get()
        assert fleet.create(busybox, wait=0).get().info.node == pair.second.id
        assert not any(operation.ready() for operation in (group, earlier, later))

        others.pop().kill().get()
        children = group.get(60)
        assert [child.info.parent for child in children] == [parent.id] * 2
        children.pop().kill().get()
        earlier.get(60)
        assert not later.ready()

        with pair.redis_down():
            pass
        children.pop().kill().get()
        assert later.get(60).info.labels == on_a["labels"]


def test_a_waiter_that_dies_holds_nobody_up(pair, fleet, busybox):
    boxes = all_of(fleet.create(busybox, node=pair.first.id) for _ in range(ROOM))
    script = (
        "import sys, aenv_client\n"
        "aenv_client.Fleet.connect(sys.argv[1]).create(labels={'rack': 'a'}, wait=600).get()"
    )
    with subprocess.Popen([sys.executable, "-c", script, pair.redis_url]) as doomed:
        try:
            in_line(pair, 1)
            behind = waiting(fleet.create(busybox, labels={"rack": "a"}, wait=600))
        finally:
            doomed.kill()
    boxes[0].kill().get()
    assert behind.get(60).info.node == pair.first.id


def test_bad_terms_are_refused_by_name(pair, fleet):
    for terms in ({"wait": -1}, {"wait": float("nan")}, {"wait": None}, {"labels": {"rack": 1}}):
        with pytest.raises(errors.InvalidRequest, match=next(iter(terms))):
            fleet.create(**terms)
    with pytest.raises(errors.NodeUnavailable, match="no running node has the labels rack=z"):
        fleet.create(labels={"rack": "z"}, wait=0).get()
    with pytest.raises(errors.InvalidRequest, match="memory_mb"):
        fleet.create(memory_mb=1 << 20).get()
    with pytest.raises(errors.NotFound, match="node-9"):
        fleet.drain("node-9").get()


def test_a_spread_fork_inherits_all_that_a_local_one_does_and_comes_whole(pair, fleet, busybox):
    terms = {"metadata": {"a": "b"}, "labels": {"disk": "ssd"}, "egress": "closed"}
    terms |= {"timeout": 777, "on_timeout": "kill", "auto_resume": True, "paused_retention": 888}
    with fleet.job() as job:
        parent = fleet.create(busybox, env={"WORD": "kept"}, job=job, **terms).get()
        sh(parent, "echo memory > /dev/shm/note; echo disk > /note")
        (local,) = parent.fork().get()
        local.kill().get()
        children = parent.fork(4, spread=True).get()

        assert {child.info.node for child in children} == {pair.first.id, pair.second.id}
        assert len({child.info.fork for child in children} - {None}) == 1
        own = {"id", "node", "fork", "created_at", "started_at", "expires_at", "state", "cause"}
        own |= {"revision"}
        for child in children:
            assert child.info.model_dump(exclude=own) == local.info.model_dump(exclude=own)
            seen = sh(child, "cat /dev/shm/note /note; echo $WORD; hostname")
            assert seen.split() == ["memory", "disk", "kept", child.id]

        with pytest.raises(errors.NoCapacity, match="2 sandboxes"):
            parent.fork(2, spread=True, wait=0).get()
        assert len(fleet.sandboxes().get()) == 5
        assert fleet.snapshots().get() == []
        assert [each.id for each in fleet.jobs().get()] == [job.id]


def test_a_drain_moves_what_it_can_unnoticed_and_leaves_the_rest_running(pair, fleet, busybox):
    first, second = pair.first, pair.second
    busy, paused = all_of(
        fleet.create(busybox, node=first.id, timeout=500, paused_retention=retention)
        for retention in (0, 900)
    )
    tied = fleet.create(busybox, labels={"rack": "a"}).get()
    paused.pause().get()
    counter = busy.spawn(COUNTER, stdin=True).get()
    counter.write("one\n").get()
    command = busy.exec("echo ran >> /runs; until [ -e /go ]; do sleep 0.1; done; cat /runs")
    eventually(lambda: busy.exec("test -e /runs -a -e /count").get().exit_code == 0)
    before = [box.refresh().get() for box in (busy, paused)]

    arguments = ("node", "drain", first.id, "--json")
    with subprocess.Popen(
        [first.program, *arguments], cwd=first.home, env=first.env, stdout=subprocess.PIPE
    ) as draining:
        calls = 0
        while draining.poll() is None:
            calls += 1
            writes = [counter.write("more\n") for _ in range(50)]
            sh(busy, "echo call >> /calls")
            all_of(writes)
            assert len(busy.read_file("/calls").get().split()) == calls
        report = json.load(draining.stdout)
    assert list(report["left"]) == [tied.id], report["left"]
    assert (draining.returncode, report["moved"]) == (1, {busy.id: second.id, paused.id: second.id})
    assert sh(tied, "echo running") == "running"

    for old, box in zip(before, (busy, paused), strict=True):
        new = fleet.sandbox(box.id).get().info
        assert (new.node, new.move) == (second.id, None)
        for field in ("state", "expires_at", "started_at", "timeout"):
            assert getattr(new, field) == getattr(old, field)
    counter.write("two\n").get()
    eventually(lambda: sh(busy, "touch /go; cat /count") == f"{2 + 50 * calls} two")
    assert command.get(60).stdout == b"ran\n"
    assert paused.resume().get().node == second.id  # though its handle named the first
    assert fleet.create(busybox).get().info.node == second.id

    listed = [line.split("\t") for line in first.output("node", "list").splitlines()]
    assert [row[:2] for row in listed] == [[first.id, "draining"], [second.id, "ready"]]
    first.output("node", "undrain", first.id)
    assert fleet.create(busybox).get().info.node == first.id


def test_a_sandbox_that_cannot_be_uploaded_runs_on_where_it_was(pair, fleet, busybox, s3):
    box = fleet.create(busybox, node=pair.first.id).get()
    sh(box, "echo kept > /dev/shm/note")
    with s3.down():
        drained = fleet.drain(pair.first.id).get(120)
    assert (drained.moved, drained.left[box.id].code) == ({}, "repository_unavailable")
    assert sh(box, "cat /dev/shm/note") == "kept"
    assert box.refresh().get().node == pair.first.id


@pytest.mark.long
def test_a_sandbox_runs_on_if_whoever_was_moving_it_goes_away(pair, fleet, busybox):
    box = fleet.create(busybox, node=pair.first.id).get()
    expires_at = box.info.expires_at
    with frozen(pair.first.info().pid), Fleet.connect(pair.redis_url) as operator:
        operator.drain(pair.first.id)
        eventually(lambda: pair.redis.exists("aenv:reservations"), interval=0.01)
        operator.nodes().get()
        operator._session.abandon()  # as Ctrl-C does; or closing would wait for the drain
    eventually(lambda: box.refresh().get().move)
    assert sh(box, "echo on") == "on"
    info = box.refresh().get()
    assert (info.node, info.move, info.expires_at) == (pair.first.id, None, expires_at)


def overstate_room(pair, node):
    """As if its last heartbeat were out of date. The next one mends it."""
    room = json.loads(pair.redis.hget("aenv:rooms", node.id))
    room["load"] |= {"microvms": 0, "allocated_mb": 0, "pressure": 0}
    transaction = pair.redis.pipeline().hset("aenv:rooms", node.id, json.dumps(room))
    for tag in room["tags"]:
        transaction.zadd(f"aenv:pool:{tag}", {node.id: 0})
    transaction.execute()


def test_a_node_that_refuses_leads_to_another(pair, fleet, busybox):
    first, second = pair.first, pair.second
    mover, asleep = all_of(fleet.create(busybox, node=node.id) for node in (second, first))
    asleep.pause(durability="repository").get()
    all_of(fleet.create(busybox, node=first.id) for _ in range(ROOM))

    with frozen(first.info().pid):
        overstate_room(pair, first)
        creation = fleet.create(busybox, wait=0)
        eventually(lambda: b"node-1" in b"".join(pair.redis.hvals("aenv:reservations")), 8, 0.01)
    assert creation.get().info.node == second.id
    assert asleep.resume().get().node == second.id
    all_of(box.kill() for box in (creation.get(), asleep))

    # With no other to go to, one that has been paused for a move runs on where it was.
    with frozen(first.info().pid):
        overstate_room(pair, first)
        draining = fleet.drain(second.id)
        eventually(lambda: mover.refresh().get().move, interval=0.01)
    drained = draining.get()
    assert (drained.moved, drained.left[mover.id].code) == ({}, "no_capacity")
    info = mover.refresh().get()
    assert (info.state, info.node, sh(mover, "echo on")) == (State.RUNNING, second.id, "on")


def test_a_node_that_dies_before_it_begins_a_create_leads_to_another(pair, fleet, busybox):
    box = fleet.create(busybox, node=pair.second.id).get()
    with frozen(pair.first.info().pid):
        creation = fleet.create(busybox)
        eventually(lambda: b"node-1" in b"".join(pair.redis.hvals("aenv:reservations")), 8, 0.01)
        assert creation.get(300).info.node == pair.second.id
    eventually(pair.first.info)
    witness = fleet.create(busybox, node=pair.first.id).get()  # so its queue has been read
    assert {each.id for each in fleet.sandboxes().get()} == {box.id, creation.get().id, witness.id}
