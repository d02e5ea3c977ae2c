"""A node with several worker processes is one node to its callers."""

import fcntl
import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from aenv_broker.shards import Share
from aenv_client import Fleet, errors
from aenv_workers.system.files import open_fd
from tests.rigs import head_start, targets
from tests.rigs.embedded import Embedded, forks_of, frozen
from tests.rigs.guest import sh, sh_each
from tests.rigs.redis_server import running_redis
from tests.rigs.waiting import eventually

WORKERS, MICROVMS = 3, 6
worker_of = Share(workers=WORKERS).worker_of


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    node = {"workers": WORKERS, "max_microvms": MICROVMS, "lease_seconds": 8}
    with targets.qemu(tmp_path_factory.mktemp("workers"), node=node) as target:
        yield target


@pytest.fixture
def fleet(target):
    yield target.fleet
    for box in target.fleet.sandboxes().get():
        box.kill().get()


def one_for_each_worker(fleet, *source):
    boxes = {}
    while len(boxes) < WORKERS:
        box = fleet.create(*source).get()
        if boxes.setdefault(worker_of(box.id), box) is not box:
            box.kill().get()
    return list(boxes.values())


def test_a_snapshot_and_the_data_port_reach_every_workers_sandboxes(fleet):
    parent = fleet.create().get()
    sh(parent, "echo kept > /dev/shm/file")
    snapshot = parent.snapshot().get()
    parent.kill().get()
    boxes = one_for_each_worker(fleet, snapshot)
    snapshot.delete().get()
    assert [box.read_file("/dev/shm/file").get() for box in boxes] == [b"kept\n"] * WORKERS
    (node,) = fleet.usage().get()
    assert {each.id for each in node.sandboxes} == {box.id for box in boxes}


def test_the_limit_is_the_whole_nodes(fleet):
    first, *_ = one_for_each_worker(fleet)
    with pytest.raises(errors.NoCapacity):
        first.fork(MICROVMS - WORKERS + 1).get()
    assert len(first.fork(MICROVMS - WORKERS).get()) == MICROVMS - WORKERS


def test_every_sandbox_outlives_the_death_of_any_worker(fleet):
    boxes, (before,) = one_for_each_worker(fleet), fleet.nodes().get()
    sh_each(boxes, "hostname > /dev/shm/file")
    os.kill(forks_of(before.pid)[-1], signal.SIGKILL)
    eventually(lambda: [n for n in fleet.nodes().get() if n.boot_id != before.boot_id], 180)
    assert sh_each(boxes, "cat /dev/shm/file") == [box.id for box in boxes]


def test_a_node_is_down_while_any_of_its_workers_stands_still(fleet):
    (node,) = fleet.nodes().get()
    with frozen(forks_of(node.pid)[0]):
        eventually(lambda: not fleet.nodes().get())
    eventually(lambda: fleet.nodes().get())


@pytest.mark.long
def test_a_stop_saves_the_pauses_of_a_worker_that_stood_still(tmp_path):
    stack = Embedded(head_start.give_to_home(tmp_path / "home"))
    config = {
        "node": targets.NODE_SETTINGS | {"workers": WORKERS},
        "stack": {"flower_enabled": False},
    }
    with stack.running(**config), Fleet.connect(stack.redis_url) as fleet:
        paused = [box.id for box in one_for_each_worker(fleet) if box.pause().get()]
        os.kill(forks_of(fleet.nodes().get()[0].pid)[0], signal.SIGSTOP)
    with stack.running(**config), Fleet.connect(stack.redis_url) as fleet:
        for box in (fleet.sandbox(id_).get() for id_ in paused):
            box.resume().get()
            assert sh(box, "hostname") == box.id


def files_open_in(pid):
    files = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            files.add(descriptor.readlink())
    return files


def test_no_workers_vmm_gets_a_descriptor_that_the_keeper_inherited(tmp_path):
    """`aenv worker` becomes the keeper, and so has whatever its caller left open."""
    node = Embedded(head_start.give_to_home(tmp_path / "home"))
    (stray := tmp_path / "stray").mkdir()
    with ExitStack() as undo:
        url = undo.enter_context(running_redis(tmp_path))
        own = {"id": targets.NODE, "vmm": "qemu", "workers": WORKERS, "spare_vmms": 0}
        config = {"redis_url": url, "node": targets.NODE_SETTINGS | own}
        (node.home / "agentenv.yaml").write_text(yaml.safe_dump(config))
        with open_fd(stray, os.O_DIRECTORY) as fd:  # a low number would be overwritten in a VMM
            undo.callback(os.close, inherited := fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 100))
        command = [node.program, "worker"]
        keeper = subprocess.Popen(command, cwd=node.home, env=node.env, pass_fds=[inherited])
        undo.callback(keeper.wait, 120)
        undo.callback(keeper.terminate)
        fleet = undo.enter_context(Fleet.connect(url))
        eventually(lambda: keeper.poll() or fleet.nodes().get())
        assert stray in files_open_in(keeper.pid)

        one_for_each_worker(fleet)
        vmms = [file.read_text().split()[0] for file in node.home.glob("nodes/*/vms/*/pid")]
        assert [stray in files_open_in(pid) for pid in vmms] == [False] * WORKERS
