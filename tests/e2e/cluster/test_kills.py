"""Parts are killed at seeded random moments of snapshots, uploads, compactions and collections."""

import os
import random
import time
from contextlib import suppress

import pytest

from aenv_client import AenvError
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

SEED = int(os.environ.get("KILLS_SEED", 1))
ROUNDS = int(os.environ.get("KILLS_ROUNDS", 1))
"""Each round kills each part once in each phase."""


def succeeds(attempt):
    with suppress(AenvError):
        return attempt().get(120)
    return None


def kill(part, node, s3):
    if part == "s3":
        with s3.down():
            return
    before = node.info().boot_id
    node.kill(part)
    if part == "celery":
        eventually(lambda: (info := node.info()) and info.boot_id != before)


@pytest.mark.long
def test_the_store_stays_clean_and_keeps_all_that_was_reported(cluster, fleet, busybox, s3):
    rng, node = random.Random(SEED), cluster.add_node()
    durable, box = {}, fleet.create(busybox).get()

    def fill():
        return sh(box, "head -c 6000000 /dev/urandom > /file; sync; md5sum /file")

    def timed(operation):
        started = time.monotonic()
        return operation.get(), time.monotonic() - started

    # How long each phase takes here, so that the kills fall inside it on any machine.
    cluster.settle(node)
    fill()
    snapshot, snapshot_seconds = timed(box.snapshot())
    _, upload_seconds = timed(snapshot.uploaded())
    snapshot.delete().get()
    _, gc_seconds = timed(fleet.store.gc())
    seconds = {"snapshot": snapshot_seconds, "upload": upload_seconds, "gc": gc_seconds}

    trials = [(phase, part) for phase in seconds for part in ("celery", "blocks", "s3")] * ROUNDS
    rng.shuffle(trials)
    for phase, part in trials:
        checksum = fill()
        if phase == "gc":  # with something to collect, and an upload beside it
            litter = box.fork().get()[0]
            sh(litter, "head -c 3000000 /dev/urandom > /litter; sync")
            litter.pause(durability="repository").get()
            litter.kill().get()
        taking = box.snapshot()
        if phase != "snapshot":
            taking.get()
        collecting = fleet.store.gc() if phase == "gc" else None
        time.sleep(rng.uniform(0, seconds[phase]))
        kill(part, node, s3)

        if collecting:
            collecting.get(120, propagate=False)
        if (taken := succeeds(lambda: taking)) and succeeds(taken.uploaded):  # noqa: B023
            durable[taken.id] = checksum
        found = eventually(lambda: succeeds(fleet.store.verify))
        assert found.clean, (phase, part, found)
        if not succeeds(lambda: box.exec("true")):  # noqa: B023
            box = eventually(lambda: succeeds(lambda: fleet.create(busybox)))

    box.kill().get()
    cluster.settle(node)
    fleet.store.gc().get()
    assert fleet.store.verify().get().clean
    assert fleet.store.usage().get().unreferenced_bytes == 0
    assert len(durable) >= 6 * ROUNDS  # only a kill in the snapshot itself may lose it
    node.destroy()
    node.await_lapse()
    cluster.add_node()
    for snapshot, checksum in durable.items():
        with fleet.create(snapshot).get() as restored:
            assert sh(restored, "echo 3 > /proc/sys/vm/drop_caches; md5sum /file") == checksum


@pytest.mark.long
def test_a_compaction_that_is_killed_loses_nothing(cluster, fleet, busybox, s3):
    """Each kill comes a seeded moment after a merge has been seen to begin."""
    rng, node, box = random.Random(SEED), cluster.add_node(lease_seconds=30), None
    check = "echo 3 > /proc/sys/vm/drop_caches; cat /file /dev/shm/file | md5sum"
    turn = """for file in /file /dev/shm/file; do
        dd if=/dev/urandom of=$file bs=1M count=12 seek=%d conv=notrunc; done; sync"""

    phases, parts = ("running", "paused", "stored"), ("celery", "blocks", "s3")
    rng.shuffle(trials := [(phase, part) for phase in phases for part in parts] * ROUNDS)
    for phase, part in trials:
        box = eventually(lambda: succeeds(lambda: fleet.create(busybox)))
        sh(box, turn % 0)
        (earlier := box.snapshot().get()).uploaded().get()
        if phase == "stored":  # what it inherits and deletes is left for a collection
            box.kill().get()
            box = fleet.create(earlier).get()
            checksum = sh(box, f"truncate -s 6M /file; fstrim /; {check}")
        else:
            checksum = sh(box, f"{turn % 4}; {check}")
        earlier.delete().get()
        if phase == "running":
            later = box.snapshot().get()
        else:
            box.pause(durability="node" if phase == "paused" else "repository").get()
        collecting = fleet.store.gc() if phase == "stored" else None
        eventually(lambda: any(node.folder.glob("work/merge-*")), interval=0.001)
        time.sleep(rng.expovariate(1 / 0.05))
        kill(part, node, s3)

        if collecting:
            collecting.get(120, propagate=False)
        assert eventually(lambda: succeeds(fleet.store.gc))
        assert fleet.store.verify().get().clean, (phase, part)
        if phase != "running":
            eventually(lambda: succeeds(box.resume))  # noqa: B023
        elif part == "blocks":  # which takes every VMM with it
            box = eventually(lambda: succeeds(lambda: fleet.create(later)))  # noqa: B023
        assert sh(box, check) == checksum, (phase, part)
        with box.fork().get()[0] as child:
            assert sh(child, check) == checksum, (phase, part)
        box.kill().get()
        for snapshot in fleet.snapshots().get():
            snapshot.delete().get()
    eventually(lambda: not any(node.folder.glob("staging/layer-*")))
    fleet.store.gc().get()
    assert fleet.store.usage().get().unreferenced_bytes == 0
