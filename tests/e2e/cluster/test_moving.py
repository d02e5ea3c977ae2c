"""Sandboxes and snapshots outlive their node, and Redis's data."""

import os
import signal
import socket

import pytest

from aenv_client import Fleet, State, errors
from aenv_workers.store.repository import Repository, snapshot_key
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

# Its count exists only in its memory.
COUNTER = 'n=0; while read line; do n=$((n + 1)); echo "$line $n"; done'


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def ask(process, word):
    process.write(f"{word}\n").get()
    heard = b""
    for chunk in process.stream():
        if f"{word} ".encode() in (heard := heard + chunk.data) and heard.endswith(b"\n"):
            return int(heard.split()[-1])
    raise AssertionError(heard)


def test_a_paused_sandbox_carries_on_after_its_node_is_destroyed(cluster, fleet, busybox):
    first = cluster.add_node(lost_after_seconds=3600)
    box, running, unwanted = (fleet.create(busybox).get() for _ in range(3))
    counter = box.spawn(COUNTER, stdin=True).get()
    assert [ask(counter, word) for word in ("one", "two")] == [1, 2]
    checksum = sh(box, "head -c 3000000 /dev/urandom > /file; md5sum /file")
    snapshot = box.snapshot("kept").get()
    snapshot.uploaded().get()
    open_command = box.exec("echo ran >> /runs; until [ -e /go ]; do sleep 0.1; done; cat /runs")
    eventually(lambda: box.exec("test -e /runs").get().exit_code == 0)
    for sandbox in (box, unwanted):
        assert sandbox.pause(durability="repository").get().portable
        # A second revision would foil a node that had begun to take it over.
        assert sandbox.logs().get().count("paused: repository") == 1

    with Fleet.connect(cluster.redis_url) as other_client:
        stale = other_client.sandbox(box.id).get()
        second = cluster.add_node()
        first.destroy()
        assert box.resume().get().node == second.id
        assert ask(counter, "three") == 3
        assert sh(stale, "touch /go; echo 3 > /proc/sys/vm/drop_caches; md5sum /file") == checksum
        assert stale.read_file("/runs").get() == b"ran\n"
    assert box.process(open_command.id).wait().get().stdout == b"ran\n"
    assert sh(fleet.create("kept").get(), "md5sum /file") == checksum

    # What was running is never rewound, and keeps a collection from guessing what it read.
    with pytest.raises(errors.NodeUnavailable, match=first.id):
        running.resume().get()
    with pytest.raises(errors.NodeUnavailable, match=running.id):
        fleet.store.gc().get()
    assert [each.kill().get().state for each in (running, unwanted)] == [State.KILLED] * 2
    snapshot.delete().get()
    assert fleet.store.gc().get().layers > 0
    assert {item.kind for item in fleet.store.usage().get().items} == {"guest files", "template"}
    assert sh(box, "echo 3 > /proc/sys/vm/drop_caches; md5sum /file") == checksum


@pytest.mark.long
def test_a_sandbox_runs_on_one_node_at_a_time(cluster, fleet, busybox):
    first, second = cluster.add_node(), cluster.add_node()
    box = fleet.create(busybox, node=first.id).get()
    command = box.exec("touch /begun; until [ -e /go ]; do sleep 0.1; done; echo done")
    eventually(lambda: box.exec("test -e /begun").get().exit_code == 0)
    box.pause().get()
    with pytest.raises(errors.SandboxMoved, match="only a paused, uploaded one moves"):
        box.resume(node=second.id).get()

    for _ in range(3):
        box.pause(durability="repository").get()
        attempts = [box.resume(node=node.id) for node in (first, second)]
        outcomes = [attempt.get(propagate=False) for attempt in attempts]
        (winner,) = (o.node for o in outcomes if not isinstance(o, errors.AenvError))
        running = [node.id for node in (first, second) if any((node.folder / "vms").iterdir())]
        assert running == [winner]

    # A node that was merely silent finds out, and leaves the sandbox alone.
    old, new = (first, second) if winner == first.id else (second, first)
    box.pause(durability="repository").get()
    with frozen(old.info().pid):
        assert box.resume().get().node == new.id
        sh(box, "touch /go")
    eventually(old.info)
    assert command.get(60).stdout == b"done\n"
    with pytest.raises(errors.SandboxMoved):
        box.resume(node=old.id).get()
    assert (box.refresh().get().node, sh(box, "echo alive")) == (new.id, "alive")


def test_all_that_is_durable_is_listed_again_after_redis_is_emptied(cluster, fleet, busybox):
    first = cluster.add_node(lost_after_seconds=6)
    box = fleet.create(fleet.pull(busybox, name="tools:1").get()).get()
    for content, name in (("old", "ready"), ("new", "ready"), ("kept", "gone"), ("lost", "gone")):
        sh(box, f"echo {content} > /file")
        (last := box.snapshot(name).get()).uploaded().get()
    last.delete().get()
    box.pause(durability="repository").get()
    before = [snapshot.info for snapshot in fleet.snapshots().get()]
    assert [info.name for info in before] == [None, "ready", None]

    cluster.redis.flushall()
    eventually(lambda: [snapshot.info for snapshot in fleet.snapshots().get()] == before)

    first.destroy()
    cluster.redis.flushall()
    cluster.add_node()
    assert [snapshot.info for snapshot in fleet.snapshots().get()] == before
    assert [template.name for template in fleet.templates().get()] == [busybox, "tools:1"]
    assert sh(fleet.create("ready").get(), "cat /file") == "new"
    woken = fleet.sandbox(box.id).get()
    woken.resume().get()
    assert sh(woken, "cat /file") == "lost"


@pytest.mark.long
def test_an_incompatible_node_refuses_by_name_and_loses_nothing(cluster, fleet, busybox):
    first = cluster.add_node()
    box = fleet.create(busybox).get()
    (snapshot := box.snapshot().get()).uploaded().get()
    saved_as = box.pause(durability="repository").get().saved_as
    first.destroy()

    repository = Repository(cluster.bucket)
    for manifest in map(repository.manifest, (snapshot.id, saved_as)):
        foreign = {"platform": manifest.platform.model_copy(update={"cpu": "Another/1/1"})}
        for kind in ("snapshot", "sandbox"):
            record = getattr(manifest, kind)
            foreign[kind] = record and record.model_copy(update={"platform": foreign["platform"]})
        repository.put(snapshot_key(manifest.id), manifest.model_copy(update=foreign))
    cluster.redis.flushall()
    second = cluster.add_node()

    attempts = [
        *(fleet.create(snapshot.id, node=node) for node in (None, second.id)),
        *(box.resume(node=node) for node in (None, second.id)),
    ]
    for attempt in attempts:
        with pytest.raises(errors.IncompatibleSnapshot, match=r"Another/1/1, and .* runs qemu"):
            attempt.get()
    assert box.refresh().get().portable


@pytest.mark.long
def test_a_resume_elsewhere_survives_a_change_to_its_record(cluster, fleet, s3):
    cluster.add_node()
    box = fleet.create().get()
    box.pause(durability="repository").get()
    second = cluster.add_node()
    with s3.frozen():
        resuming = box.resume(node=second.id)
        eventually(s3.has_unread_request)  # so it has read the record, and now wants the manifest
        box.set_timeout(900).get()
    assert (resuming.get().node, resuming.get().timeout) == (second.id, 900)


@pytest.mark.long
def test_a_node_that_is_lost_or_stopped_during_a_resume_loses_nothing(cluster, fleet, busybox, s3):
    first = cluster.add_node()
    box = fleet.create(busybox).get()
    sh(box, "echo kept > /dev/shm/note")
    box.pause(durability="repository").get()

    def begin_resuming():
        resuming = box.resume()
        eventually(lambda: box.refresh().get().state == State.RESUMING, interval=0.01)
        return resuming

    with frozen(first.pid_of("blocks")):
        begin_resuming()
        port = first.info().data_port
        first.terminate()
        eventually(lambda: not listens(port))  # so it has begun to stop
    first.await_exit()
    assert box.refresh().get().portable

    first.start()
    second = cluster.add_node()
    os.kill(first.pid_of("blocks"), signal.SIGSTOP)
    interrupted = begin_resuming()
    first.destroy()
    with pytest.raises(errors.NodeUnavailable, match="may have begun"):
        interrupted.get()
    assert box.resume().get().node == second.id
    assert sh(box, "cat /dev/shm/note") == "kept"

    # Killed while its saved state cannot be deleted, it must still stay dead.
    box.pause(durability="repository").get()
    with s3.down():
        box.kill().get()
        second.terminate()
        second.await_exit()
    cluster.redis.flushall()
    second.start()
    assert fleet.sandboxes().get() == []
