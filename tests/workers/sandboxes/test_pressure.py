"""A real node that is short of memory, or of disk."""

import subprocess
from contextlib import contextmanager

import pytest

from aenv_client import Fleet, State, errors
from tests.rigs.embedded import Embedded
from tests.rigs.guest import sh, sh_each
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.waiting import eventually

MIB = 1 << 20


@pytest.fixture(scope="module")
def busybox(tmp_path_factory):
    return f"oci:{write_layout(tmp_path_factory.mktemp('layout'), busybox_image())}"


@contextmanager
def node_with(home, storage=None, **node):
    config = {
        "node": {"vmm": "qemu", **node},
        "storage": storage or {},
        "stack": {"flower_enabled": False, "gateway_enabled": False},
    }
    with Embedded(home).running(**config) as stack, Fleet.connect(stack.redis_url) as fleet:
        yield fleet


def used_mb(box):
    return box.usage().get().memory_used_bytes / MIB


def hold(box, name, size_mb):
    sh(
        box,
        f"mount -o remount,size=100% /dev/shm; fallocate -l {size_mb}M /dev/shm/{name}; "
        f"dd if=/dev/zero of=/dev/shm/{name} bs=1M count={size_mb} conv=notrunc",
    )


@pytest.mark.long
def test_paused_sandboxes_go_first_then_balloons_then_it_refuses_and_last_it_kills(
    tmp_path, busybox
):
    limits = {"memory_limit_mb": 1000, "memory_reserve_percent": 10, "memory_overcommit": 8}
    with node_with(tmp_path / "home", release_after_seconds=3600, **limits) as fleet:
        paused, caching, growing = (fleet.create(busybox, memory_mb=900).get() for _ in range(3))
        hold(paused, "a", 200)
        paused.pause().get()
        checksum = sh(
            caching, "dd if=/dev/zero of=/f bs=1M count=250; echo end >> /f; sync; tail -c 4 /f"
        )
        assert paused.refresh().get().durability == "memory"

        hold(growing, "a", 400)
        eventually(lambda: paused.refresh().get().durability != "memory" and not used_mb(paused))
        assert used_mb(caching) > 250

        hold(growing, "b", 300)
        eventually(lambda: used_mb(caching) < 150)
        assert sh(caching, "tail -c 4 /f") == checksum

        for attempt in (
            paused.resume,
            lambda: caching.fork(wait=0),
            lambda: fleet.create(busybox, memory_mb=900, wait=0),
        ):
            with pytest.raises(errors.NoCapacity, match="short of memory") as refused:
                attempt().get()
            assert refused.value.retryable
        growing.kill().get()
        paused.resume().get()
        assert sh(paused, "stat -c %s /dev/shm/a") == str(200 * MIB)

        # Three that really need more than there is.
        modest, greedy = (paused, caching), fleet.create(busybox, memory_mb=900).get()
        hold(caching, "a", 150)
        with pytest.raises(errors.NoCapacity, match="node-1 ran out of memory and ended it"):
            hold(greedy, "a", 700)
            sh(greedy, "sleep 60")
        assert greedy.refresh().get().cause.code == "no_capacity"
        assert sh_each(modest, "ls /dev/shm") == ["a", "a"]


@pytest.mark.long
def test_a_guest_that_fills_the_nodes_disk_is_the_one_to_go(root, tmp_path, busybox):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=500M", "small", disk], check=True)
    try:
        with node_with(disk / "home", {"reserve_mb": 128}, balloon_enabled=False) as fleet:
            filler, neighbour = (fleet.create(busybox, memory_mb=128).get() for _ in range(2))
            assert "0x0005" not in sh(
                neighbour, "cat /sys/bus/virtio/devices/*/device"
            )  # a balloon
            with pytest.raises(errors.DiskFull, match="had written the most"):
                filler.exec("dd if=/dev/zero of=/f bs=1M count=2000").get()
            assert filler.refresh().get().state == State.FAILED
            eventually(lambda: len(fleet.usage().get()[0].sandboxes) == 1)
            assert sh(neighbour, "dd if=/dev/zero of=/f bs=1M count=50; sync; echo fine") == "fine"
    finally:
        subprocess.run(["umount", disk], check=True)
