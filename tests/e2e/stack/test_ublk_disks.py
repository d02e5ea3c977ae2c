"""Guests on ublk devices."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from aenv_workers.blockserver.ublk.disks import why_unavailable
from tests.rigs.guest import sh
from tests.rigs.targets import in_the_lab
from tests.rigs.waiting import eventually

pytestmark = pytest.mark.long

_ONE_MIB = "bs=64k count=16 status=none"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with in_the_lab(tmp_path_factory.mktemp("ublk"), storage={"export": "ublk"}) as lab:
        yield lab


def disk_of(lab, box):
    """The kind of file that its VMM was given, and its device id."""
    return lab.sh(f"stat -c '%F,%Hr:%Lr' /proc/{lab.vmm_pid(box)}/root/disk").split(",")


def overwrite(box):
    """Past the guest's cache, so that the bytes are only in the host's. Returns their digest."""
    copy = f"dd if=/dev/shm/data of=/data oflag=direct conv=notrunc {_ONE_MIB}"
    return sh(box, f"head -c 1M /dev/urandom > /dev/shm/data; {copy}; md5sum < /dev/shm/data")


def digest(box):
    return sh(box, f"dd if=/data iflag=direct {_ONE_MIB} | md5sum")


def test_unsynced_writes_cross_forks_and_no_device_is_left(lab):
    box = lab.fleet.create().get()
    kind, device = disk_of(lab, box)
    assert kind == "block special file"
    name = Path(lab.sh(f"readlink /sys/dev/block/{device}")).name
    assert re.fullmatch(r"ublkb\d+", name)

    first = overwrite(box)
    (child,) = box.fork().get()
    assert digest(child) == first

    second = overwrite(child)
    snapshot = child.snapshot().get()
    restored = lab.fleet.create(snapshot.id).get()
    assert disk_of(lab, restored)[0] == "block special file"
    assert [digest(restored), digest(box)] == [second, first]

    numbers = lab.sh('ls "$NODE/devices"').replace("ublkb", "").split()
    assert name.removeprefix("ublkb") in numbers
    for each in (box, child, restored):
        each.kill().get()
    eventually(lambda: not lab.sh('ls "$NODE/devices"'))
    remaining = "ls /sys/block /sys/class/ublk-char"
    eventually(lambda: set(numbers).isdisjoint(re.findall(r"ublk.(\d+)", lab.sh(remaining))))


def test_the_storage_tests_that_need_ublk(lab):
    script = (
        f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {shlex.quote(sys.executable)} -m pytest -v --tb=short "
        "--noconftest -p no:cacheprovider --basetemp /lab/storage-tests -k ublk "
        "tests/workers/blockserver/test_exports.py tests/workers/blockserver/test_ublk.py"
    )
    done = lab.run_on_host(script, 600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[ublk] PASSED" in done.stdout
    assert "SKIPPED" not in done.stdout


# On a host that has ublk they are collected as usual.
test_the_storage_tests_that_need_ublk.__test__ = why_unavailable() is not None
