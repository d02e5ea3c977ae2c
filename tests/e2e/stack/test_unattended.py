"""A stack that nobody looks after."""

import errno
import gzip
import os
import shutil

import pytest

from aenv_client import SandboxSpec, State, errors
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh
from tests.rigs.small_node import node_with, small_disk
from tests.rigs.waiting import eventually

MIB = 1 << 20
SMALL = {"default_resources": {"memory_mb": 128}}


def litter(box, size_mb=6):
    sh(box, f"dd if=/dev/urandom of=/f bs=1M count={size_mb}; sync")
    box.pause(durability="repository").get()


def fill(disk):
    with (
        pytest.raises(OSError, match=os.strerror(errno.ENOSPC)),
        (disk / "filler").open("ab", 0) as file,
    ):
        for _ in range(1 << 20):
            file.write(bytes(64 << 10))


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """All of its home, Redis and the repository too, is on one small disk."""
    if os.geteuid():
        pytest.skip("it mounts a filesystem, which needs root")
    with (
        small_disk(folder := tmp_path_factory.mktemp("cramped"), 400) as disk,
        node_with(folder, {"reserve_mb": 64}, disk / "home", **SMALL) as node,
    ):
        node.disk = disk
        yield node


@pytest.mark.parametrize("episodes", [16, pytest.param(100, marks=pytest.mark.long)])
def test_a_batch_that_writes_more_than_the_disk_holds_finishes(cramped, episodes):
    def act(episode):
        litter(episode.box, 16)

    results = list(cramped.fleet.map(act, range(episodes), source=cramped.image, concurrency=2))
    assert [result.failure for result in results] == [None] * episodes
    assert sum(len(result.retried) for result in results) == 0


def test_a_guest_that_fills_the_disk_is_to_blame_and_its_neighbour_is_unharmed(cramped):
    def act(episode):
        episode.box.exec("dd if=/dev/zero of=/f bs=1M count=2000").get()

    cramped.fleet.store.gc().get()
    with cramped.fleet.create(cramped.image).get() as neighbour:
        (result,) = cramped.fleet.map(act, [0], source=SandboxSpec(cramped.image))
        assert (result.failure.blame, result.retried) == ("guest", ())
        assert isinstance(result.failure.error, errors.GuestTooLarge)
        assert sh(neighbour, "dd if=/dev/zero of=/f bs=1M count=20; sync; echo fine") == "fine"


def test_a_guest_waits_while_something_else_has_filled_the_disk(cramped):
    with cramped.fleet.create(cramped.image).get() as box:
        free = shutil.disk_usage(cramped.disk).free
        (filler := cramped.disk / "filler").write_bytes(bytes(free - 16 * MIB))
        try:
            writing = box.exec("dd if=/dev/zero of=/f bs=1M count=200 oflag=direct", timeout=12)
            eventually(lambda: box.usage().get().waited_seconds > 13)
        finally:
            filler.unlink()
        assert (writing.get().exit_code, writing.get().timed_out) == (0, False)


def test_gc_frees_a_repository_that_has_no_free_byte(root, tmp_path):
    with (
        small_disk(tmp_path, 900) as disk,
        node_with(tmp_path, {"repository": str(disk)}, **SMALL) as node,
    ):
        litter(box := node.fleet.create(node.image).get())
        box.kill().get()
        eventually((disk / "upkeep/ballast").exists)
        with frozen(node.stack.pid_of("celery")):  # or it would collect as the disk fills
            fill(disk)
            assert shutil.disk_usage(disk).free == 0
        assert "freed" in node.stack.output("store", "gc")
        assert shutil.disk_usage(disk).free > 8 * MIB
        assert node.fleet.store.verify().get().clean


def test_garbage_goes_on_schedule_but_a_forgotten_sandbox_only_when_pruned(tmp_path):
    with node_with(tmp_path, {"gc_interval_seconds": 2}, release_after_seconds=0, **SMALL) as node:
        fleet, stack = node.fleet, node.stack
        garbage, paused, forgotten, revived = (fleet.create(node.image).get() for _ in range(4))
        litter(garbage)
        paused.pause().get()
        sh(forgotten, "dd if=/dev/urandom of=/f bs=1M count=4; sync")
        for box in forgotten, revived:
            box.set_timeout(0.1).get()
        eventually(lambda: all(box.refresh().get().portable for box in (forgotten, revived)))
        revived.resume(timeout=600).get()
        before = fleet.store.usage().get().total_bytes
        garbage.kill().get()
        eventually(lambda: fleet.store.usage().get().total_bytes < before - 10 * MIB)

        held = stack.json("status")["timed_out"]
        assert held["sandboxes"] == 1 and held["saved_bytes"] > 8 * MIB
        assert "1 paused sandboxes hold" in stack.output("status")
        assert "timed out" in stack.output("store", "du")
        assert 8 * MIB < fleet.store.usage().get().timed_out_bytes < held["saved_bytes"]

        assert b"such as 7d" in stack.aenv("store", "prune", "--older-than", "7").stderr
        assert stack.output("store", "prune", "--older-than", "1h") == ""
        assert stack.output("store", "prune", "--older-than", "0s", "--dry-run") == forgotten.id
        assert stack.output("store", "prune", "--older-than", "0s") == forgotten.id
        states = [box.refresh().get().state for box in (forgotten, paused, revived)]
        assert states == [State.KILLED, State.PAUSED, State.RUNNING]
        assert stack.json("status")["timed_out"] == {"sandboxes": 0, "saved_bytes": 0}

        log = stack.home / "logs/node-1.log"
        for number in range(5):
            with log.open("ab") as lines:
                lines.write(b"%d\n" % number * (4 * MIB))
            eventually(lambda: log.stat().st_size < MIB)
        paused.kill().get()
        eventually(lambda: b"kill succeeded" in log.read_bytes())
        kept = sorted(log.parent.glob("node-1.log.*"))
        assert [b"4\n4\n" in gzip.decompress(f.read_bytes()) for f in kept] == [True, False, False]
