"""A stall or a crash is blamed on whoever caused it, so that a guest cannot earn itself a retry."""

import platform
import shlex
from contextlib import contextmanager

import pytest

from aenv_client import errors
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

FREEZE_ENVD = "cd /sys/fs/cgroup; mkdir ice; echo 1 > ice/cgroup.procs; echo 1 > ice/cgroup.freeze"
UNPLUG_ENVD = """
    for device in /sys/bus/virtio/drivers/{virtio_console,vmw_vsock*}/virtio*; do
        echo ${device##*/} > ${device%/*}/unbind
    done
"""


@contextmanager
def frozen_vmm(target, box):
    pid = target.vmm_pid(box)
    target.sh(f"kill -STOP {pid}")
    try:
        yield
    finally:
        target.sh(f"kill -CONT {pid}")


def silenced(fleet, script):
    box = fleet.create().get()
    box.spawn(f"sleep 1; bash -c {shlex.quote(script)}").get()

    def is_silent():
        try:
            box.stat("/").get(timeout=5)
        except errors.WaitTimeout:
            return True
        return False

    eventually(is_silent, interval=0.5)
    return box


@pytest.mark.long_in_lab
@pytest.mark.long
def test_a_silence_is_the_guests_unless_the_host_caused_it(target, fleet, box):
    """All in one, as each of these takes a minute."""
    with frozen_vmm(target, box):
        held_up = box.exec("echo late")
        frozen, unplugged = silenced(fleet, FREEZE_ENVD), silenced(fleet, UNPLUG_ENVD)
        snapshot = frozen.snapshot().get()
        saved = unplugged.pause(durability="node").get(propagate=False)
        calls = {
            "exec": frozen.exec("true"),
            "spawn": frozen.spawn("true"),
            "read": frozen.read_file("/etc/passwd"),
            "fork": frozen.fork(),
            "disk snapshot": frozen.snapshot(disk_only=True),
            "restore": fleet.create(snapshot),
            "rollback": fleet.create().get().rollback(snapshot),
        }
        if isinstance(saved, Exception):  # Firecracker will not save a device that was unplugged
            assert (target.vmm, type(saved)) == ("firecracker", errors.GuestCrashed)
        else:
            calls["resume"] = unplugged.resume()
        outcomes = {name: type(call.get(propagate=False)) for name, call in calls.items()}
        assert outcomes == dict.fromkeys(calls, errors.GuestUnresponsive)
        assert not held_up.ready()
        assert box.usage().get().delayed_seconds > 55
    assert held_up.get().stdout == b"late\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has triple faults")
def test_a_triple_fault_is_the_guests(box):
    with pytest.raises(errors.GuestCrashed):
        box.exec("echo triple > /sys/kernel/reboot/type && echo b > /proc/sysrq-trigger").get()


@pytest.mark.long
def test_a_disk_that_the_guest_has_ruined_is_its_own_loss(box):
    sh(box, "mount -o remount,ro / || { echo u > /proc/sysrq-trigger; sleep 2; }")
    sh(box, "dd if=/dev/zero of=/dev/vda bs=4k count=1 conv=fsync")
    box.pause().get()
    with pytest.raises(errors.GuestCrashed):
        box.resume(reboot=True).get()


@pytest.mark.long
def test_a_frozen_filesystem_is_the_guests(box):
    sh(box, "fsfreeze --freeze /")
    box.spawn("echo stuck > /file").get()  # the guest stalls if this has begun, and else refuses
    with pytest.raises(errors.GuestError, match="write its disk out"):
        box.snapshot(disk_only=True).get()
