"""Rollbacks, and saving a disk without its memory."""

import pytest

from aenv_client import State, errors
from tests.rigs.waiting import eventually

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def said(box, command):
    result = box.exec(command).get()
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


@pytest.mark.parametrize("before", [None, "memory", "repository"])
@pytest.mark.long_in_lab
def test_a_rollback_keeps_the_id_and_brings_back_disk_and_processes(fleet, box, before):
    box.write_file("/state", "early").get()
    cat = box.spawn(["cat"], stdin=True).get()
    snapshot = box.snapshot().get()
    cat.kill().get()
    box.write_file("/state", "late").get()
    interrupted = box.exec("touch /began; sleep 600")
    eventually(lambda: box.exec("test -e /began").get().exit_code == 0)
    if before:
        box.pause(durability=before).get()

    assert box.rollback(snapshot).get().state == State.RUNNING
    with pytest.raises(errors.SandboxReset):
        interrupted.get()
    assert said(box, "cat /state; hostname; ls /began 2>&- || true") == f"early{box.id}"
    cat.write(b"alive").get()
    cat.close_stdin().get()
    assert cat.wait().get().stdout == b"alive"
    assert [each.id for each in fleet.sandboxes().get()] == [box.id]


@pytest.mark.only("qemu")
def test_a_rollback_that_cannot_be_done_changes_nothing(fleet, box):
    larger = fleet.create(memory_mb=384).get().snapshot().get()
    box.write_file("/state", "kept").get()
    with pytest.raises(errors.IncompatibleSnapshot):
        box.rollback(larger).get()
    with pytest.raises(errors.NotFound):
        box.rollback("no-such-snapshot").get()
    assert said(box, "cat /state") == "kept"


@pytest.mark.long_in_lab
def test_a_disk_only_pause_keeps_unsynced_files_and_boots_at_another_size(fleet):
    box = fleet.create(env={"KEPT": "too"}).get()
    boot = said(box, f"echo unsynced > /state; {BOOT_ID}")
    interrupted = box.exec("echo once >> /runs; sleep 600")
    eventually(lambda: box.exec("test -e /runs").get().exit_code == 0)

    assert box.pause(disk_only=True, durability="repository").get().disk_only
    with pytest.raises(errors.SandboxReset):
        interrupted.get()
    info = box.resume(memory_mb=384).get()
    assert (info.resources.memory_mb, info.disk_only) == (384, False)
    assert said(box, BOOT_ID) != boot
    after = said(box, "cat /state /runs; echo $KEPT; hostname").split()
    assert after == ["unsynced", "once", "too", box.id]
    (child,) = box.fork().get()
    assert said(child, "cat /state") == "unsynced"


@pytest.mark.only("qemu")
@pytest.mark.long
def test_a_reboot_and_a_disk_only_snapshot_leave_the_memory_behind(fleet, box):
    boot = said(box, f"echo unsynced > /state; {BOOT_ID}")
    snapshot = box.snapshot(disk_only=True, description="cold").get()
    assert (snapshot.info.disk_only, snapshot.info.description) == (True, "cold")
    assert said(box, BOOT_ID) == boot
    copy = fleet.create(snapshot, memory_mb=384).get()
    box.pause().get()
    with pytest.raises(errors.IncompatibleSnapshot):
        box.resume(memory_mb=384).get()
    box.resume(reboot=True).get()
    for each in (box, copy):
        assert said(each, "cat /state") == "unsynced"
        assert said(each, BOOT_ID) != boot
    snapshot.uploaded().get()
    assert fleet.store.verify().get().clean


@pytest.mark.only("qemu")
@pytest.mark.long
def test_a_diff_lists_what_changed_however_it_was_disguised(fleet, box):
    said(box, "mkdir -p /w/old; cd /w; echo 1 | tee same disguised moded old/file > /dev/null")
    box.spawn("until [ -e /w/done ]; do sleep .1; done; echo late > /w/late").get()
    snapshot = box.snapshot().get()
    said(box, "cd /w; cp -p disguised /dev/shm/; echo 2 > disguised; chmod +x moded; rm -r old")
    said(box, "cd /w; touch -r /dev/shm/disguised disguised; cat same; ln -s same 'é link'")
    said(box, "touch /w/done; until [ -s /w/late ]; do sleep .1; done")

    assert [(change.kind, change.path) for change in box.diff(snapshot).get()] == [
        ("modified", "/w/disguised"),
        ("added", "/w/done"),
        ("added", "/w/late"),
        ("modified", "/w/moded"),
        ("deleted", "/w/old"),
        ("deleted", "/w/old/file"),
        ("added", "/w/é link"),
    ]
    assert [each.id for each in fleet.sandboxes().get()] == [box.id]
