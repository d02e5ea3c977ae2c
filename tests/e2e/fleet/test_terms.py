"""What a sandbox is given at its start: variables, metadata, waking and retention."""

import pytest

from aenv_client import State, errors
from tests.rigs.waiting import eventually

pytestmark = pytest.mark.only("qemu")


def test_forks_inherit_variables_and_metadata_and_then_change_alone(fleet):
    box = fleet.create(env={"WHO": "a b=c"}, metadata={"run": "7", "é": ""}).get()
    (child,) = box.fork().get()
    assert child.exec("echo $WHO").get().stdout == b"a b=c\n"
    assert child.exec("echo $WHO", env={"WHO": "me"}).get().stdout == b"me\n"
    assert child.update(metadata={"run": None, "new": "1"}).get().metadata == {"é": "", "new": "1"}
    assert box.refresh().get().metadata == {"run": "7", "é": ""}
    assert fleet.create().get().exec("echo $WHO").get().stdout == b"\n"


def test_metadata_has_a_limit_however_it_is_reached(fleet):
    with pytest.raises(errors.InvalidRequest, match="metadata"):
        fleet.create(metadata={"key": "x" * 70_000})
    box = fleet.create(metadata={"one": "x" * 40_000}).get()
    with pytest.raises(errors.InvalidRequest, match="metadata"):
        box.update(metadata={"two": "x" * 40_000}).get()
    assert list(box.refresh().get().metadata) == ["one"]


@pytest.mark.parametrize("durability", ["memory", "repository"])
def test_the_next_calls_wake_a_sandbox_that_asked_for_it(fleet, durability):
    box = fleet.create(auto_resume=True).get()
    box.pause(durability=durability).get()
    box.usage().get()
    assert box.refresh().get().state == State.PAUSED
    calls = [box.exec(["true"]), box.read_file("/etc/hostname"), box.exec(["true"]), box.fork()]
    for call in calls:
        call.get()

    box.update(auto_resume=False).get()
    box.pause().get()
    with pytest.raises(errors.SandboxPaused):
        box.exec(["true"]).get()


def test_retention_runs_only_while_paused(fleet):
    box = fleet.create(timeout=None, paused_retention=600).get()
    assert box.pause().get().expires_at
    assert not box.update(paused_retention="forever").get().expires_at
    box.update(paused_retention=600).get()
    assert not box.resume().get().expires_at
    box.update(paused_retention=0.5).get()
    box.pause(durability="node").get()
    eventually(lambda: box.refresh().get().state == State.KILLED)
    assert "retention" in box.info.cause.message


def test_pages_cover_every_sandbox_once_in_either_order(fleet, box):
    box.fork(4).get()
    everyone = [each.id for each in fleet.sandboxes().get()]
    for newest_first in (False, True):
        seen, after = [], None
        while page := fleet.sandbox_page(2, after=after, newest_first=newest_first).get():
            seen += [each.id for each in page]
            after = page[-1].info.cursor
        assert seen == (everyone[::-1] if newest_first else everyone)
    with pytest.raises(errors.InvalidRequest):
        fleet.sandbox_page(after="nonsense").get()
