"""What a sandbox stores follows what it has, however long it lives."""

import pytest

from tests.rigs.guest import sh, sh_each
from tests.rigs.waiting import eventually

MIB = 1 << 20
COLD = "sync; echo 3 > /proc/sys/vm/drop_caches"


def overwrite(box, size_mb):
    """Returns the file's chemd5sum. Its megabytes differ, as equal chunks are stored once."""
    return sh(box, f"dd if=/dev/urandom of=/f bs=1M count={size_mb}; sync; md5sum /f")


def stored_mb(fleet, box):
    (item,) = (item for item in fleet.store.usage().get().items if item.name == box.id)
    return item.own_bytes / MIB


def folder_mb(target, name):
    return int(target.sh(f'du -sm "$NODE/{name}" 2> /dev/null | cut -f1'))


@pytest.mark.long_in_lab
@pytest.mark.parametrize(
    ("turns", "size_mb"), [(8, 4), pytest.param(30, 16, marks=pytest.mark.long)]
)
def test_turns_that_overwrite_one_file_do_not_add_up(fleet, box, turns, size_mb):
    overwrite(box, size_mb)
    box.pause(durability="repository").get()
    first = stored_mb(fleet, box)
    for _ in range(turns):
        box.resume().get()
        chemd5sum = overwrite(box, size_mb)
        box.pause(durability="repository").get()
    fleet.store.gc().get()
    assert stored_mb(fleet, box) < 2 * first
    box.resume().get()
    assert sh(box, f"{COLD}; md5sum /f") == chemd5sum
    assert fleet.store.verify().get().clean


@pytest.mark.long_in_lab
@pytest.mark.parametrize(
    ("turns", "size_mb"), [(8, 4), pytest.param(20, 16, marks=pytest.mark.long)]
)
def test_forks_that_are_killed_at_once_leave_staging_bounded(target, box, turns, size_mb):
    target.settle()
    before, sizes = folder_mb(target, "staging"), []
    for _ in range(turns):
        chemd5sum = overwrite(box, size_mb)
        box.fork().get()[0].kill().get()
        sizes.append(folder_mb(target, "staging") - before)
    eventually(lambda: folder_mb(target, "staging") - before < 2.5 * sizes[0])
    (child,) = box.fork().get()
    assert (
        sh_each([box, child], f"md5sum /f; {COLD}; md5sum /f") == [f"{chemd5sum}\n{chemd5sum}"] * 2
    )


@pytest.mark.long_in_lab
def test_what_a_guest_deletes_is_given_back_and_left_out_of_snapshots(target, box):
    kept = sh(box, "dd if=/dev/urandom of=/kept bs=1M count=2; md5sum /kept")
    sh(box, "dd if=/dev/zero of=/f bs=1M count=48; sync")
    assert folder_mb(target, "tops") >= 50
    sh(box, "rm /f")
    eventually(lambda: folder_mb(target, "tops") < 8)

    sh(box, "dd if=/dev/zero of=/f bs=1M count=48 oflag=direct; rm /f")
    for _ in range(5):  # a slow guest's first answers may come too late
        if (snapshot := box.snapshot().get()).info.added_bytes < 40 * MIB:
            break
        sh(box, "dd if=/dev/zero of=/f bs=1M count=48 oflag=direct; rm /f")
    assert snapshot.info.added_bytes < 40 * MIB
    assert sh(box, f"{COLD}; md5sum /kept") == kept


@pytest.mark.only("qemu")
@pytest.mark.parametrize(
    ("times", "size_mb"), [(2, 16), pytest.param(8, 256, marks=pytest.mark.long)]
)
def test_fstrim_gives_it_back_at_once(target, box, times, size_mb):
    for number in range(times):
        sh(box, f"dd if=/dev/zero of=/f{number} bs=1M count={size_mb}; sync; rm /f{number}")
    sh(box, "fstrim /")
    assert folder_mb(target, "tops") < 8


@pytest.mark.only("qemu")
def test_children_that_live_long_go_on_sharing_what_their_parent_wrote(fleet, box):
    shared = sh(box, f"dd if=/dev/urandom of=/shared bs=1M count=24; {COLD}; md5sum /shared")
    children = box.fork(2).get()
    box.kill().get()
    for turn in range(9):
        sh_each(children, f"echo {turn} >> /log; sync")
        for child in children:
            child.pause(durability="repository").get()
            child.resume().get()
    for child in children:
        child.pause(durability="repository").get()
    fleet.store.gc().get()
    assert max(stored_mb(fleet, child) for child in children) < 12
    resumed = [child.resume().get() and child for child in children]
    assert sh_each(resumed, f"{COLD}; md5sum /shared") == [shared] * 2
