"""A bug of ours is logged with its traceback, and is the infrastructure's failure at once."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from aenv_client import Fleet, errors
from aenv_client._transport.routing import Liveness
from aenv_tasks.catalog import Forked
from aenv_workers.guest.link import SILENCE_SECONDS
from tests.rigs import head_start
from tests.rigs.embedded import Embedded
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually


def write_part_of_a_block(box):
    """The C code leaves that to Python."""
    return box.exec("dd if=/dev/zero of=/dev/vda bs=512 count=1 seek=9M oflag=direct", user="root")


ON_THE_NODE = {
    "aenv_workers.guest.protocol:ReplyDecoder.feed": lambda box: box.exec("true"),
    "aenv_workers.vmm.qemu.driver:QemuVm._execute": lambda box: box.pause(),
    "aenv_tasks.runner:TaskRunner._claim": lambda box: box.exec("true"),
    "aenv_workers.store.publishing:Publisher.publish": lambda box: box.pause(
        durability="repository"
    ),
    "aenv_workers.blockserver.disk:Disk.write": write_part_of_a_block,
    "aenv_workers.blockserver.disk:Disk.read_into": write_part_of_a_block,
    # This one ends the thread that answers every miss.
    "aenv_workers.blockserver.fuse:FuseFolder._answer": write_part_of_a_block,
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    stack = Embedded(head_start.give_to_home(tmp_path_factory.mktemp("bugs") / "home"))
    stack.env |= {
        "PYTHONPATH": str(Path(__file__).with_name("bugs")),
        "BUGS": " ".join(ON_THE_NODE),
        "BUG_FOLDER": str(stack.home.parent),
    }
    node = {"vmm": "qemu", "default_resources": {"memory_mb": 256}}
    with stack.running(node=node, stack={"flower_enabled": False}):
        yield stack


@pytest.fixture
def fleet(stack):
    with Fleet.connect(stack.redis_url) as fleet:
        yield fleet


@pytest.fixture
def box(fleet):
    box = fleet.create().get()
    yield box
    box.kill().get()


@contextmanager
def switched_on(stack, bug):
    (switch := stack.home.parent / bug).touch()
    try:
        yield
    finally:
        switch.unlink()


def assert_is_ours(operation):
    with pytest.raises(errors.AenvError) as failure:
        operation.get(timeout=SILENCE_SECONDS - 1)
    assert failure.value.blame == "infrastructure"
    assert not isinstance(failure.value, errors.DeadlineExceeded)


def tracebacks_of_bugs(stack):
    lines = (stack.home / "logs/node-1.log").read_text().splitlines()
    return [json.loads(line)["traceback"] for line in lines if " planted_bug" in line]


@pytest.mark.parametrize("bug", ON_THE_NODE, ids=lambda bug: bug.partition(":")[2])
def test_on_the_node(stack, fleet, box, bug):
    before = len(tracebacks_of_bugs(stack))
    with switched_on(stack, bug):
        assert_is_ours(ON_THE_NODE[bug](box))
    assert "ZeroDivisionError" in eventually(lambda: tracebacks_of_bugs(stack)[before:])[0]


def test_a_sandbox_outlives_a_bug_in_its_link(stack, box):
    sh(box, "echo kept > /tmp/file")
    with switched_on(stack, next(iter(ON_THE_NODE))):
        assert_is_ours(box.exec("true"))
    assert sh(box, "cat /tmp/file") == "kept"


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (Forked, "model_validate", lambda box: box.fork()),
        (Liveness, "look", lambda box: box.exec("sleep 300")),
        (Liveness, "watching", lambda box: box.stat("/")),
    ],
    ids=["taking a result", "checking on a task", "calling the data port"],
)
def test_in_the_client(box, monkeypatch, caplog, owner, name, call):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_: 1 / 0)
        assert_is_ours(call(box))
    assert "Traceback" in caplog.text
    assert "ZeroDivisionError" in caplog.text
