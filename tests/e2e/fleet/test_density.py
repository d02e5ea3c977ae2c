"""Memory that a guest does not use costs the host nothing, and what it uses is reported."""

import pytest

from tests.rigs.guest import sh, sh_each
from tests.rigs.waiting import eventually

MIB = 1 << 20


@pytest.mark.long
def test_freed_memory_goes_back_to_the_host_and_stays_out_of_snapshots(target, fleet):
    touched = (150 if target.in_lab else 1024) * MIB
    box = fleet.create(memory_mb=None if target.in_lab else 1400).get()
    idle = box.usage().get().memory_used_bytes
    sh(box, "mount -o remount,size=95% /dev/shm")
    sh(box, f"head -c 1M /dev/urandom > /m; cat $(yes /m | head -{touched >> 20}) > /dev/shm/f")
    full = box.usage().get().memory_used_bytes
    assert full - idle > 0.9 * touched

    sh(box, "rm /dev/shm/f")
    eventually(lambda: full - box.usage().get().memory_used_bytes >= 0.8 * touched, 120, 0.5)
    assert box.snapshot().get().info.added_bytes < 0.3 * touched

    pid = target.vmm_pid(box)
    box.pause(durability="node").get()
    assert target.sh(f'ls "$NODE/vms"; ls -d /proc/{pid} || true') == ""
    assert box.usage().get().memory_used_bytes == 0


@pytest.mark.only("qemu")
def test_an_idle_guest_stops_its_tick(box):
    assert sh(box, "grep -m1 '.nohz ' /proc/timer_list").split()[-1] != "0"


def test_what_is_allocated_and_used_is_reported(fleet, box):
    before = box.usage().get()
    sh(box, "head -c 8M /dev/zero > /file; sync; head -c 8M /dev/zero > /dev/shm/file")
    after, (node,) = box.usage().get(), fleet.usage().get()
    assert (after.vcpu, after.memory_bytes, after.disk_bytes) == (1, 256 * MIB, 10 << 30)
    assert after.cpu_seconds > before.cpu_seconds
    assert after.memory_used_bytes - before.memory_used_bytes > 14 * MIB
    assert 8 * MIB <= after.disk_used_bytes < 12 * MIB
    assert ([each.id for each in node.sandboxes], node.memory_bytes) == ([box.id], 256 * MIB)
    assert 0 < node.available_memory_bytes < node.host_memory_bytes


@pytest.mark.long_in_lab
def test_memory_that_forks_share_is_reported_once(fleet, box):
    sh(box, "head -c 1M /dev/urandom > /m; cat $(yes /m | head -48) > /dev/shm/f")
    children = box.fork(2).get()
    box.kill().get()

    def shared():
        private = sum(child.memory_usage().get().private_bytes for child in children)
        return fleet.usage().get()[0].memory_used_bytes - private

    before = shared()
    sh_each(children, "cat /dev/shm/f > /dev/null")
    assert 40 * MIB < shared() - before < 80 * MIB
