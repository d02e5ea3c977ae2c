"""Round after round of create, fork and kill leaves a node as it was."""

import os
from pathlib import Path

import pytest
import redis

from tests.rigs.guest import sh_each
from tests.rigs.networked import host_state, namespaces_held_by, networked_node, slot_links
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.waiting import eventually

ROUNDS = int(os.environ.get("LEAK_ROUNDS", 3))


@pytest.mark.long
def test_nothing_is_left_behind(tmp_path):
    image = f"oci:{write_layout(tmp_path / 'layout', busybox_image())}"
    # With no pool, every link that exists is a sandbox's.
    with networked_node("qemu", tmp_path, network={"pool_size": 0}) as target:
        fleet, server = target.fleet, redis.Redis.from_url(target.redis_url)
        worker = fleet.nodes().get()[0].pid

        def state():
            return {
                "links and rules": host_state(),
                "namespaces": namespaces_held_by(worker),
                "cgroups": {c for c in cgroups if c.exists()},
                "mounts": [
                    m for m in Path("/proc/mounts").read_text().split() if str(tmp_path) in m
                ],
                "files": {
                    path
                    for path in target.home.rglob("*")
                    if "appendonly" not in str(path) and not path.match("cache/disk/*/*")
                },
                # A result, and the record of how a sandbox ended, must last a while.
                "lasting keys": {key for key in server.scan_iter() if server.ttl(key) == -1},
            }

        def one_round():
            boxes = [box := fleet.create(image, memory_mb=128).get(), *box.fork().get()]
            assert sh_each(boxes, "echo written > /file; sync") == ["", ""]
            assert len(slot_links()) >= 2
            for each in boxes:
                cgroups.update(cgroups_of(target.vmm_pid(each)))
            for killing in [each.kill() for each in boxes]:
                killing.get()

        cgroups = set()
        one_round()
        target.settle()
        eventually(lambda: not slot_links() and not any(c.exists() for c in cgroups))
        before, descriptors = state(), count_descriptors(worker)
        for _ in range(ROUNDS):
            one_round()
        eventually(lambda: not slot_links())
        assert state() == before
        assert len(cgroups) > 2 * ROUNDS
        assert count_descriptors(worker) < descriptors + 16  # Redis's pool may have grown


def cgroups_of(pid):
    """Those that are named for its VM."""
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "vm-" in path:
            folder = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
            assert folder.exists()
            yield folder


def count_descriptors(pid):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))
