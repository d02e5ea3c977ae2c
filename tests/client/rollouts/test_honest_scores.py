"""Ways in which an agent could dodge its score, or be given one that it did not earn."""

import asyncio
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from aenv_client import AenvError, Egress, Grader, SandboxSpec
from aenv_client.errors import GuestError, InvalidRequest, NotFound
from aenv_client.files.info import FileInfo
from aenv_client.integrations._losses import EpisodeLost, LossTracker
from aenv_client.rollouts.grading.trees import Scope, Tree, changes_between
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh

FOLDER, FILE = 0o40755, 0o100644


def tree(*entries):
    made = Tree(Scope(["/w"], hidden=["/w/tests/key"], exclude=[], max_entries=9, max_bytes=9))
    for path, mode, owner, inode in [("/w", FOLDER, 0, 1), *entries]:
        made.add(FileInfo(path, mode, 1, owner, owner, 0, 0, inode, 0, *[None] * 5, {}))
    return made


def test_a_file_that_came_with_a_renamed_folder_is_copied_though_its_size_and_time_match():
    trusted, agents = (tree(("/w/a", FOLDER, 0, n), ("/w/a/f", FILE, 0, n + 1)) for n in (2, 4))
    assert [entry.path for entry in changes_between(trusted, agents).written] == ["/w/a/f"]


def test_an_agent_does_not_own_the_folder_that_it_made_for_a_hidden_file():
    (made,) = changes_between(tree(), tree(("/w/tests", 0o40777, 1000, 2))).written
    assert (made.mode, made.uid, made.gid) == (FOLDER, 0, 0)


def test_deleting_the_graders_folder_is_the_agents_fault_and_a_wrong_one_is_not(fleet, busybox):
    def act(episode):
        sh(episode.box, "rm -r /work")

    def grader(cwd):
        return Grader("true", paths=["/work"], cwd=cwd)

    def setup(box, _):
        box.make_folder("/work/src").get()

    results = fleet.map(act, ["/work/src", "/typo"], source=busybox, setup=setup, grader=grader)
    errors = {result.task: type(result.failure.error) for result in results}
    assert errors == {"/work/src": GuestError, "/typo": InvalidRequest}


def test_a_sandbox_that_nobody_knows_is_not_graded_as_one_without_files(fleet, busybox):
    with fleet.create(busybox).get() as box:
        unknown = type(box)(box._session, box.info.model_copy(update={"id": "sb-" + "0" * 16}))
    with pytest.raises(NotFound, match="no sandbox"):
        fleet.grade(unknown, Grader("false", paths=["/work"]), source=busybox).get()


def test_an_adapter_tells_a_missing_file_from_a_missing_sandbox(fleet, busybox):
    async def read(box):
        episode = LossTracker()
        with pytest.raises(NotFound), episode.watching():
            await box.read_file("/missing")
        await episode.review(box)
        episode.require_intact()

    with fleet.create(busybox).get() as box:
        asyncio.run(read(box))
    unknown = type(box)(box._session, box.info.model_copy(update={"id": "sb-" + "0" * 16}))
    with pytest.raises(EpisodeLost, match="no sandbox"):
        asyncio.run(read(unknown))


def test_episodes_do_not_inherit_the_set_ups_network(fleet, busybox):
    wider, seen = Egress(allow=["example.org"]), []

    def look(box, *_):
        seen.append(box.refresh().get().egress)

    spec = SandboxSpec(busybox, setup_egress=wider)
    (result,) = fleet.map(lambda episode: look(episode.box), [0], source=spec, setup=look)
    assert (result.failure, seen) == (None, [wider, Egress(default="open")])  # the node's default


def test_a_graders_timeout_is_a_0_at_once_unless_the_host_took_the_time(target, fleet, busybox):
    def graded(script, timeout, while_it_runs):
        seen, grader = set(), Grader(script, paths=["/work"], timeout=timeout)
        grading = fleet.grade(box, grader, source=busybox)
        while not grading.ready():
            for fresh in fleet.sandboxes().get():
                with suppress(AenvError):
                    if fresh.id not in {box.id, *seen} and fresh.stat("/began").get():
                        seen.add(fresh.id)
                        while_it_runs(fresh, len(seen))
            time.sleep(0.2)
        return grading.get().reward, len(seen)

    def freeze_the_first(fresh, number):
        if number == 1:
            with frozen(target.vmm_pid(fresh)):
                time.sleep(5)
        else:
            fresh.write_file("/go", "").get()

    with fleet.create(busybox).get() as box:
        # It wants no CPU, as a guest that a busy host keeps from one has earned its second try.
        assert graded("touch /began; sleep 100", 12, lambda *_: None) == (0, 1)
        waits = "touch /began; until [ -e /go ]; do sleep 0.1; done"
        assert graded(waits, 4, freeze_the_first) == (1, 2)


def test_a_wait_that_ran_out_on_a_frozen_node_is_retried(target, fleet, busybox, monkeypatch):
    def act(episode):
        if episode.attempt == 1:
            (thaw := ExitStack()).enter_context(frozen(fleet.nodes().get()[0].pid))
            threading.Timer(4, thaw.close).start()
        episode.box.exec("true").get(timeout=1 if episode.attempt == 1 else 60)

    monkeypatch.setattr("aenv_client.rollouts._blame._PROMPT_SECONDS", 1)
    (result,) = fleet.map(act, [0], source=busybox, grader=Grader("true", paths=["/work"]))
    assert (result.reward, [failure.blame for failure in result.retried]) == (1, ["infrastructure"])
