"""VMMs that are started ahead of need serve as well as any, and go as cleanly."""

import time
from datetime import UTC, datetime

import pytest

from aenv_broker.models import Platform, Resources
from aenv_workers.machine.spares import Forecast, Kind
from aenv_workers.store.formats import Manifest
from aenv_workers.templates.service import BASE_DEFAULTS
from tests.rigs import targets
from tests.rigs.guest import sh, sh_each
from tests.rigs.waiting import eventually

MOST = 6
_READ_BACK = "sync; echo 3 > /proc/sys/vm/drop_caches; cat /file /dev/shm/file"


@pytest.fixture(
    scope="module", params=["qemu", pytest.param("firecracker", marks=pytest.mark.long)]
)
def node(request, tmp_path_factory):
    start = getattr(targets, request.param)
    with start(tmp_path_factory.mktemp("spares"), node={"spare_vmms": MOST}) as target:
        yield target


@pytest.fixture
def box(node):
    yield node.fleet.create().get()
    for killing in [box.kill() for box in node.fleet.sandboxes().get()]:
        killing.get()


def spares(node):
    """Their pids. A VMM that has a guest has a handover file."""
    script = 'for vm in "$NODE"/vms/*; do test -e "$vm/handover.json" || cat "$vm/pid" || :; done'
    return set(map(int, node.sh(script).split()))


def once_it_is_a_spare(node, attempt):
    """The node learns what to keep from being asked, and fills its pool in its own time."""

    def used_spares():
        before = spares(node)
        boxes = attempt()
        if {node.vmm_pid(box) for box in boxes} <= before:
            return boxes
        return None

    return eventually(used_spares, 600, 3)


def memory_file(node, box):
    return node.sh(f"grep -o '\"memory\":\"[^\"]*' '{node.vm_folder(box)}/handover.json'")


def test_a_create_takes_a_spare_and_shares_its_templates_memory(node, box):
    made = []

    def create():
        for earlier in made[-1:]:
            earlier.kill().get()
        made.append(node.fleet.create(egress="closed").get())
        return made[-1:]

    (spare,) = once_it_is_a_spare(node, create)
    assert sh(spare, "echo $HOSTNAME | tee /file; sync") == spare.id
    assert memory_file(node, spare) == memory_file(node, box)
    assert box.exec(["test", "-e", "/file"]).get().exit_code == 1


def test_a_resume_fills_a_blank_spare_with_its_own_memory_and_disk(node, box):
    def resume():
        sh(box, f"echo {(stamp := time.time_ns())} | tee /file > /dev/shm/file; sync")
        box.pause(durability="node").get()
        box.resume().get()
        assert sh(box, _READ_BACK).split() == [str(stamp)] * 2
        return [box]

    once_it_is_a_spare(node, resume)


def test_a_forks_children_share_one_blank_file_and_outlive_the_worker(node, box):
    children = []

    def fork():
        for earlier in children:
            earlier.kill().get()
        sh(box, "head -c 8 /dev/urandom | md5sum | tee /file > /dev/shm/file; sync")
        children[:] = box.fork(2).get()
        return children

    once_it_is_a_spare(node, fork)
    assert len({memory_file(node, child) for child in children}) == 1
    assert len(spares(node)) <= MOST
    node.restart_worker()
    assert not spares(node)
    assert sh_each(children, _READ_BACK) == [sh(box, _READ_BACK)] * 2
    assert sh_each(children, "echo $HOSTNAME > /file; sync; cat /file") == [c.id for c in children]


def test_a_spare_that_has_died_costs_no_create(node, box):
    def create_after_their_death():
        node.sh(f"kill -KILL {' '.join(map(str, eventually(lambda: spares(node))))}")
        return node.fleet.create().get()

    assert sh(create_after_their_death(), "echo alive") == "alive"


def manifest(id_, memory_mb=256):
    return Manifest(
        id=id_,
        created_at=datetime.now(UTC),
        platform=Platform(vmm="qemu", version="", accelerator="tcg", architecture="any", cpu=""),
        resources=Resources(memory_mb=memory_mb),
        balloon=True,
        defaults=BASE_DEFAULTS,
        disk_bytes=1 << 30,
        disk=(),
        memory=(f"layer-{id_}",),
        device_state=b"",
        added_bytes=0,
    )


def test_the_forecast_follows_demand_and_shares_a_small_pool_out():
    template, fork, taken = map(manifest, ("template-1", "fork-1", "snap-1"))
    forecast = Forecast()
    for state in (template, template, *[fork] * 16, taken):
        forecast.note(state)
    blank, litter = Kind.blank_for(template), Kind.blank_for(fork)
    assert forecast.wanted(32) == {Kind.of(template): 2, litter: 16, blank: 1}
    assert forecast.wanted(6) == {Kind.of(template): 2, litter: 3, blank: 1}

    forecast.note(taken)
    assert forecast.wanted(32)[Kind.of(taken)]
    assert not forecast.wanted(0)
