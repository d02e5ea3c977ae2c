import json
import shlex

import pytest

from aenv_client import State, errors
from tests.rigs.guest import Interpreter, sh, sh_each
from tests.rigs.waiting import eventually


def test_children_continue_the_parents_process_and_then_differ(target, box):
    parent = Interpreter.start(box)
    secret = parent("(secret := os.urandom(8).hex())")
    children = box.fork(target.forks).get()
    assert {child.info.parent for child in children} == {box.id}

    inheritors = [parent.inherited_by(child) for child in children]
    assert [ask("secret") for ask in inheritors] == [secret] * target.forks
    inheritors[0]("secret = 'changed'")
    assert [parent("secret"), inheritors[1]("secret")] == [secret] * 2

    family = [box, *children]
    assert sh_each(family, "echo $HOSTNAME") == [member.id for member in family]
    assert len(set(sh_each(family, "od -An -tx8 -N16 /dev/urandom"))) == len(family)
    assert len({ask("os.urandom(8).hex()") for ask in inheritors}) == target.forks


@pytest.mark.long_in_lab
def test_each_child_reads_back_its_own_disk(fleet, box):
    sh(box, "echo parent > /file")  # unsynced: it reaches the children through memory
    children = box.fork(2).get()
    assert sh_each(children, "cat /file; echo $HOSTNAME > /file; sync") == ["parent"] * 2
    read_from_disk = "sync; echo 3 > /proc/sys/vm/drop_caches; cat /file"
    assert sh_each([box, *children], read_from_disk) == ["parent", *(c.id for c in children)]
    assert fleet.create().get().exec(["test", "-e", "/file"]).get().exit_code == 1


@pytest.mark.long_in_lab
def test_forks_of_forks_outlive_their_ancestors(box):
    for generation in range(3):
        sh(box, f"echo {generation} | tee -a /dev/shm/line >> /line; sync")
        (child,) = box.fork().get()
        box.kill().get()
        box = child
    assert sh(box, "echo 3 > /proc/sys/vm/drop_caches; cat /line /dev/shm/line").split() == [
        *"012012"
    ]


@pytest.mark.long_in_lab
def test_memory_that_a_child_gives_back_stays_intact_for_the_others(target, fleet, box):
    fill = "for i in $(seq 12); do cat /dev/shm/seed; done > /dev/shm/"
    sh(box, f"head -c 4M /dev/urandom > /dev/shm/seed; {fill}freed")
    sums = sh(box, "cd /dev/shm; md5sum seed freed")
    giver, sibling = box.fork(2).get()

    sh(giver, "dd if=/dev/zero of=/dev/shm/freed bs=1M count=48 conv=notrunc 2>&1")
    held = giver.memory_usage().get().private_bytes
    sh(giver, "rm /dev/shm/freed")
    if target.vmm == "firecracker":  # before 1.14 it takes memory back only through its balloon
        jail = shlex.quote(str(target.vm_folder(giver)))
        inflate = "curl -sf --unix-socket api.sock -X PATCH http://localhost/balloon -d "
        target.sh(f"cd {jail}/*/*/root; {inflate}{shlex.quote(json.dumps({'amount_mib': 150}))}")
    eventually(lambda: giver.memory_usage().get().private_bytes < held - (16 << 20), 120)

    assert sh_each([sibling, box], "cd /dev/shm; md5sum seed freed") == [sums] * 2
    restored = fleet.create(giver.snapshot().get()).get()
    assert sh(restored, "cd /dev/shm; md5sum seed") == sums.splitlines()[0]


def test_a_fork_that_cannot_be_made_whole_is_refused_and_harms_nothing(fleet, box):
    for count, cause in [(0, "count"), (-1, "count"), (1.5, "count"), (17, "fork_max_count")]:
        with pytest.raises(errors.InvalidRequest, match=cause):
            box.fork(count).get()
    assert [each.id for each in fleet.sandboxes().get()] == [box.id]
    assert box.refresh().get().state == State.RUNNING
    assert sh(box, "echo fine") == "fine"


@pytest.mark.only("qemu")
def test_a_fork_beyond_the_nodes_capacity_is_refused_whole(fleet, box):
    box.fork(12).get()
    with pytest.raises(errors.NoCapacity, match="max_microvms") as refused:
        box.fork(12, wait=0).get()
    assert refused.value.retryable
    assert len(box.fork(11).get()) == 11
    with pytest.raises(errors.NoCapacity):
        fleet.create(wait=0).get()
