"""Operations that are found by their ids, pickled, saved and restored."""

import pickle
import subprocess
import sys

import pytest
from celery.result import GroupResult

from aenv_broker.app import RESULT_PREFIX
from aenv_client import Fleet, errors
from tests.client.runner.conftest import ROOM
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually


@pytest.fixture
def other(cluster):
    with Fleet.connect(cluster.redis_url) as other:
        yield other


def test_another_client_gets_what_the_sender_does(fleet, other, busybox):
    def found(operation):
        return other.operation(operation.id).get(60), operation.get(60)

    box, own = found(fleet.create(busybox))
    assert (box.id, sh(box, "hostname")) == (own.id, own.id)
    snapshot, own_snapshot = found(own.snapshot())
    assert snapshot.id == own_snapshot.id
    for call, given in ((own.exec, "echo hi"), (own.rollback, own_snapshot), (own.set_timeout, 99)):
        theirs, ours = found(call(given))
        assert theirs == ours
    for spread in (False, True):
        (child,), (own_child,) = found(own.fork(spread=spread))
        assert child.kill().get().id == own_child.id
    assert found(own.spawn("exit 4"))[0].wait().get().exit_code == 4
    shell, own_shell = found(own.shell())
    assert (shell.id, found(shell.run("exit 5"))[0].exit_code) == (own_shell.id, 5)
    assert found(fleet.template(busybox))[0].name == busybox
    assert found(snapshot.delete())[0].id == snapshot.id


def test_a_failure_is_the_senders_last_word(fleet, other, box):
    children = box.fork(ROOM - 1).get()
    refused, waiting = box.fork(wait=0), box.fork(wait=60)
    with pytest.raises(errors.NoCapacity):
        other.operation(refused.id).get(30)
    followed = other.operation(waiting.id)
    eventually(lambda: waiting.progress == "waiting for room")
    children[0].kill().get()
    assert followed.get(60)[0].id == waiting.get()[0].id
    with pytest.raises(errors.NotFound, match="snap-unknown"):
        other.operation(fleet.create("snap-unknown").id).get(30)


def test_a_large_result_that_its_sender_has_collected_comes_from_the_guest(cluster, other, box):
    for run in (box.exec, box.shell().get().run):
        (command := run("seq 20000")).get()
        eventually(lambda id_=command.id: not cluster.redis.exists(RESULT_PREFIX + id_))
        assert other.operation(command.id).get(30).stdout == command.get().stdout


def test_an_operation_outlives_its_sender(cluster, fleet, box):
    script = f"""
import pickle, sys
from aenv_client import Fleet
box = Fleet.connect({cluster.redis_url!r}).sandbox({box.id!r}).get()
operations = box.exec("until [ -e /go ]; do sleep 0.1; done; echo late"), box.exec("true", user="x")
pickle.dump(operations, sys.stdout.buffer)
"""
    late, failed = pickle.loads(subprocess.check_output([sys.executable, "-c", script]))
    with pytest.raises(errors.UnknownUser):
        failed.get(30)
    assert not late.ready()
    sh(box, "touch /go")
    assert late.get(30).stdout == b"late\n"


def test_a_group_of_operations_is_saved_and_restored(fleet, other, box):
    saved = GroupResult("my-group", [box.exec("echo 1"), box.snapshot()])
    saved.save()
    for copy in (GroupResult.restore("my-group", app=other.app), pickle.loads(pickle.dumps(saved))):
        ran, snapshot = copy.get(60)
        assert (ran.stdout, snapshot.info.sandbox) == (b"1\n", box.id)
    snapshot.delete().get()


def test_what_runs_in_one_process_is_pickled_by_its_result(box):
    (read := box.read_file("/etc/passwd")).get()
    assert pickle.loads(pickle.dumps(read)).get() == read.get()
    assert sh(pickle.loads(pickle.dumps(box)), "hostname") == box.id
    with pytest.raises(errors.IllegalState, match="once it has ended"):
        pickle.dumps(box.spawn("sleep 99").get().wait())


def test_an_unknown_id_is_an_error(fleet):
    with pytest.raises(errors.NotFound, match="no operation op-0-1"):
        fleet.operation("op-0-1").get(10)
    for malformed in ("", "a b", None, "x" * 999):
        with pytest.raises(errors.InvalidRequest):
            fleet.operation(malformed)
