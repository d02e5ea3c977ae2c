"""VMMs that are started ahead of need serve as well as any, and go as cleanly."""

import asyncio
import copy
import time

import pytest

from aenv_broker.egress import Egress
from aenv_broker.models import Resources
from aenv_broker.settings import Settings
from aenv_workers.machine.admission import Admission
from aenv_workers.machine.berth import Berths, Kind
from aenv_workers.machine.ledger import Ledger
from aenv_workers.machine.spares import Forecast, SparePool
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
    script = 'for vm in "$NODE"/vms/*; do [ -e "$vm/handover.json" ] || cat "$vm/pid" || :; done'
    return set(map(int, node.sh(script).split()[::2]))


def once_it_is_a_spare(node, attempt, interval=3):
    """The node learns what to keep from being asked, and fills its pool in its own time."""

    def used_spares():
        before = spares(node)
        boxes = attempt()
        if {node.vmm_pid(box) for box in boxes} <= before:
            return boxes
        return None

    return eventually(used_spares, 600, interval)


def test_a_create_takes_a_spare(node, box):
    made = []

    def create():
        for earlier in made[-1:]:
            earlier.kill().get()
        made.append(node.fleet.create(egress="closed").get())
        return made[-1:]

    (spare,) = once_it_is_a_spare(node, create)
    assert sh(spare, "echo $HOSTNAME | tee /file; sync") == spare.id
    assert box.exec(["test", "-e", "/file"]).get().exit_code == 1


def test_a_resume_fills_a_spare_with_its_own_memory_and_disk(node, box):
    def resume():
        sh(box, f"echo {(stamp := time.time_ns())} | tee /file > /dev/shm/file; sync")
        box.pause(durability="node").get()
        box.resume().get()
        assert sh(box, _READ_BACK).split() == [str(stamp)] * 2
        return [box]

    once_it_is_a_spare(node, resume)


@pytest.mark.long
def test_a_forks_children_take_spares_and_outlive_the_worker(node, box):
    children = []

    def fork():
        for earlier in children:
            earlier.kill().get()
        sh(box, "head -c 8 /dev/urandom | md5sum | tee /file > /dev/shm/file; sync")
        children[:] = box.fork(2).get()
        return children

    once_it_is_a_spare(node, fork, interval=15)  # in which even a busy host makes two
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


def test_the_forecast_follows_demand_and_shares_a_small_pool_out():
    small, usual, large = (
        Kind(Resources(memory_mb=n), 1 << 30, True, True) for n in (128, 256, 512)
    )
    forecast, closed = Forecast(), Egress(default="closed")
    for kind in (small, small, *[usual] * 16, large):
        forecast.note(kind, Egress(default="open"))
    assert forecast.wanted(32) == {small: 2, usual: 16, large: 1}
    assert forecast.wanted(6) == {small: 2, usual: 3, large: 1}
    assert not forecast.wanted(0)
    forecast.note(large, closed)
    assert forecast.egress_of(large) == closed


def pools_of(workers):
    settings, ledger = Settings(node={"spare_vmms": MOST}), Ledger(workers)
    berths = Berths(settings, layout=None, keeper=None, vmm=None, blocks=None, networks=None)
    for worker in range(workers):
        (its := copy.copy(ledger)).worker = worker  # as a fork has it, on the same memory
        yield SparePool(berths, Admission(settings.node, its))


def ask(pool, kinds):
    """One of each, so that it does not matter how quickly they come."""
    for n in range(1, kinds + 1):
        pool.take(Kind(Resources(), n << 30, True, True), Egress(default="closed"))


def shares(pools):
    for pool in pools:  # each hears of the others' demand at its next review
        pool._wanted()
    return [pool._wanted().total() for pool in pools]


def test_workers_share_the_nodes_limit_in_proportion_to_what_they_want():
    busy, quiet = pools = list(pools_of(2))
    ask(busy, 2 * MOST)
    assert shares(pools) == [MOST, 0]
    ask(quiet, MOST // 2)
    assert shares(pools) == [4, 2]
    asyncio.run(busy.clear())
    assert shares(pools) == [0, MOST // 2]


def test_more_workers_than_spares_still_use_the_whole_limit():
    for pool in (pools := list(pools_of(MOST + 2))):
        ask(pool, 1)
    assert sum(shares(pools)) == MOST
