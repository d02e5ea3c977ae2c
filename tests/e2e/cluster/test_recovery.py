"""Redis, workers, block servers and whole nodes fail, and the records stay true."""

import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from aenv_broker.models import new_id
from aenv_client import Durability, State, errors
from tests.rigs.cluster import running_cluster
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

LOST_AFTER = 6
WAITER = "echo ran >> /runs; until [ -e /go ]; do sleep 0.2; done; cat /runs"
EMPLOYER = """
import os, sys, aenv_client
print(aenv_client.Fleet.connect(sys.argv[1]).job(lease=6).id, flush=True)
sys.stdin.read()
os._exit(1)
"""
CREATOR = """
import sys, aenv_client
print(aenv_client.Fleet.connect(sys.argv[1]).create(sys.argv[2], node=sys.argv[3]).get().id)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    with running_cluster(tmp_path_factory.mktemp("recovery"), s3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def steady(cluster):
    """Its lease lapses whenever its worker restarts, but it is not soon given up for lost."""
    return cluster.add_node(lease_seconds=2, lost_after_seconds=60)


@pytest.fixture(scope="module")
def frail(cluster):
    return cluster.add_node(lost_after_seconds=LOST_AFTER)


@pytest.fixture(autouse=True)
def nothing_is_left(cluster, steady, frail):
    yield
    eventually(lambda: steady.info() and frail.info())
    for box in cluster.fleet.sandboxes().get():
        box.kill().get()
    for snapshot in cluster.fleet.snapshots().get():
        snapshot.delete().get()
    eventually(lambda: not (steady.traces() or frail.traces() or cluster.saved()))


def python(script, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", script, *arguments], text=True, **pipes)


def begin_waiting(box):
    command = box.exec(WAITER)
    eventually(lambda: box.exec("test -e /runs").get().exit_code == 0)
    return command


def state_of(box):
    outcome = box.refresh().get(propagate=False)
    return None if isinstance(outcome, errors.AenvError) else outcome.state


def assert_final(attempt, kind, words):
    with pytest.raises(kind, match=words) as failure:
        attempt.get(60)
    assert (failure.value.retryable, failure.value.blame) == (False, "infrastructure")


@pytest.mark.long
def test_a_long_outage_of_redis_and_a_loss_of_its_data_end_nothing(cluster, fleet, frail, busybox):
    with fleet.job(lease=LOST_AFTER) as job:
        box = fleet.create(busybox, node=frail.id, job=job).get()
        (paused,) = box.fork().get()
        paused.pause(durability="repository").get()
        command = begin_waiting(box)

        with cluster.redis_down():
            time.sleep(LOST_AFTER + 1)
        eventually(frail.info)
        assert sh(box, "echo alive") == "alive"
        with cluster.redis_down(keep_data=False):
            pass
        eventually(lambda: [info.sandboxes for info in fleet.jobs().get()] == [2])

        assert (job.ended, state_of(box), state_of(paused)) == (None, State.RUNNING, State.PAUSED)
        eventually(frail.info)
        sh(box, "touch /go")
        assert command.get(60).stdout == b"ran\n"
    assert state_of(box) == state_of(paused) == State.KILLED


def test_writes_that_a_restart_of_redis_undid_are_made_good(cluster, fleet, frail, busybox):
    paused, killed = (fleet.create(busybox, node=frail.id).get() for _ in range(2))
    cluster.redis.pexpire(f"aenv:node:{frail.id}", 60_000)  # so that no lapse gives it away
    cluster.redis.save()
    paused.pause().get()
    killed.kill().get()
    with cluster.redis_down(keep_data=False):
        pass
    eventually(lambda: (state_of(paused), state_of(killed)) == (State.PAUSED, State.FAILED))


def test_a_restarted_worker_adopts_what_runs_and_removes_the_rest(cluster, fleet, steady, busybox):
    box = fleet.create(busybox, node=steady.id).get()
    process = box.spawn(WAITER).get()
    (stray := steady.folder / "vms" / new_id("vm")).mkdir()

    before = eventually(steady.info).boot_id
    with frozen(steady.pid_of("node")):  # so that nothing restarts it yet
        steady.kill("celery")
        cluster.redis.flushall()  # and not even Redis knows what it had
    eventually(lambda: (info := steady.info()) and info.boot_id != before)

    sh(box, "touch /go")
    assert process.wait().get().stdout == b"ran\n"
    assert (state_of(box), stray.exists()) == (State.RUNNING, False)


def test_a_create_whose_reply_is_lost_makes_one_sandbox(cluster, fleet, steady, busybox):
    fleet.create(busybox, node=steady.id).get().kill().get()
    earlier = set(cluster.redis.keys("aenv:claim:*"))
    with ExitStack() as deaf:
        with frozen(steady.pid_of("blocks")):
            client = python(CREATOR, cluster.redis_url, busybox, steady.id)
            (claim,) = eventually(lambda: set(cluster.redis.keys("aenv:claim:*")) - earlier)
            deaf.enter_context(frozen(client.pid))
            cluster.redis.client_kill_filter(_type="pubsub")
        result = b"celery-task-meta-" + claim.rpartition(b":")[2]
        eventually(lambda: b"SUCCESS" in (cluster.redis.get(result) or b""))
        cluster.redis.delete(claim, result)
    told = client.communicate(timeout=60)[0].strip()
    assert [box.id for box in fleet.sandboxes().get()] == [told]


def test_a_block_server_takes_only_what_has_a_vmm_with_it(fleet, frail, busybox):
    running = fleet.create(busybox, node=frail.id).get()
    sh(running, "echo kept > /dev/shm/note")
    frozen_only, saved = running.fork(2).get()
    frozen_only.pause().get()
    saved.pause(durability="node").get()
    command = begin_waiting(running)

    frail.kill("blocks")
    assert_final(command, errors.SandboxFailed, "block server")
    eventually(lambda: state_of(frozen_only) == State.FAILED)
    assert_final(frozen_only.resume(), errors.SandboxFailed, "block server")
    saved.resume().get()
    assert sh(saved, "cat /dev/shm/note") == "kept"


def test_a_dead_node_is_cleared_up_after_unasked(cluster, fleet, steady, frail, busybox, s3):
    job = python(EMPLOYER, cluster.redis_url)
    running = fleet.create(busybox, node=frail.id).get()
    sh(running, "echo kept > /dev/shm/note")
    unsaved, given_up, wanted, retained = running.fork(4).get()
    employed = fleet.create(busybox, node=frail.id, job=job.stdout.readline().strip()).get()
    for box in (wanted, retained, employed):
        box.pause(durability="repository").get()
    command = begin_waiting(running)
    with s3.down():
        snapshot = running.snapshot("unfinished").get()
        for box in (unsaved, given_up):
            box.pause(durability="node").get()
        retained.update(paused_retention=LOST_AFTER).get()
        frail.crash()
        job.communicate(timeout=60)

    try:
        with pytest.raises((errors.NodeUnavailable, errors.SandboxFailed), match=frail.id):
            command.get(60)
        eventually(lambda: state_of(running) == state_of(unsaved) == State.FAILED)
        for attempt in (running.exec("true"), running.resume(), unsaved.resume()):
            assert_final(attempt, errors.SandboxFailed, f"{frail.id} was lost")
        assert_final(running.read_file("/runs"), errors.SandboxFailed, f"{frail.id} was lost")
        eventually(lambda: not fleet.snapshots().get())
        for attempt in (fleet.create(snapshot), fleet.create("unfinished"), snapshot.uploaded()):
            assert_final(attempt, errors.SnapshotLost, "never uploaded")

        eventually(steady.info)
        eventually(lambda: state_of(given_up) == State.FAILED)
        given_up.kill().get()
        assert wanted.resume().get().node == steady.id
        assert sh(wanted, "cat /dev/shm/note") == "kept"
        eventually(lambda: state_of(retained) == State.KILLED)
        assert "retention" in retained.info.cause.message
        eventually(lambda: state_of(employed) == State.KILLED)
        assert employed.info.cause.message == "its job let its lease run out"
    finally:
        frail.start()

    # It comes back with its disk. What was saved there is found again, unless it was killed since.
    assert snapshot.uploaded().get().durability == Durability.REPOSITORY
    assert sh(fleet.create("unfinished").get(), "cat /dev/shm/note") == "kept"
    unsaved.resume().get()  # the resume that failed is not carried out now
    assert sh(unsaved, "cat /dev/shm/note") == "kept"
    eventually(lambda: cluster.saved() == {snapshot.id})
    assert state_of(running) == state_of(given_up) == State.FAILED
