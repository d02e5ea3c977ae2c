"""`fleet.tasks`, mixed with the tasks of a user's own app and worker."""

import asyncio
import gc
import json
import pickle
import secrets
import subprocess
import sys
import time

import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, TaskRevokedError
from celery.result import GroupResult

from aenv_broker.app import TASKS_QUEUE, node_queue
from aenv_broker.shards import shard_of
from aenv_client import Drive, Egress, errors, signatures
from aenv_tasks.catalog import ExecRequest
from tests.rigs import users_app
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh
from tests.rigs.runners import running_celery, running_runner
from tests.rigs.waiting import eventually


@pytest.fixture(scope="module")
def app(cluster, tmp_path_factory):
    log, url = tmp_path_factory.mktemp("celery") / "log", cluster.redis_url
    with running_celery(users_app.__name__, users_app.QUEUES, log, USERS_REDIS_URL=url):
        yield users_app.make(url)
    gc.collect()  # Celery's results unsubscribe as they go, and would wait for Redis to come back


@pytest.fixture
def t(fleet, app):
    app.set_current()
    return fleet.tasks


@pytest.fixture
def trace(cluster, app):
    """A signature of the user's that records what it is given."""
    key = secrets.token_hex(4)

    def trace():
        return [json.loads(each) for each in cluster.redis.lrange(f"trace:{key}", 0, -1)]

    trace.s = lambda: app.tasks["note"].s(key)
    return trace


def test_a_chain_passes_its_sandbox_along_and_through_the_users_tasks(t, app, busybox, trace):
    steps = t.create.s(busybox), t.write_file.s("/note", "é"), t.snapshot.s(), trace.s()
    snapshot = chain(*steps)().get(120)
    steps = t.create.s(snapshot), t.fork.s(), t.exec.s("cat /note; exit 3"), trace.s(), t.kill.s()
    ended = chain(*steps)().get(120)
    ran = trace()[1]
    assert (ran["stdout"], ran["exit_code"]) == ("é", 3)
    assert (ended["id"], ended["state"]) == (ran["sandbox"], "killed")
    assert t.delete_snapshot.delay(snapshot).get(60)["id"] == snapshot["id"]


def test_every_task_is_carried_out(t, fleet, box, busybox):
    snapshot = t.snapshot.delay(box).get(60)
    arguments = {
        **dict.fromkeys(("refresh", "memory_usage", "pause", "resume", "update"), (box,)),
        "set_timeout": (box, 99),
        "set_egress": (box, "closed"),
        "rollback": (box, snapshot),
        "spawn": (box, "true"),
        "read_file": (box, "/etc/passwd"),
        **dict.fromkeys(("await_upload", "delete_snapshot"), (snapshot,)),
        "template": (busybox,),
        "tag_template": (busybox, "other"),
        "delete_template": ("other",),
        **dict.fromkeys(("templates", "store_usage", "verify_store", "collect_garbage"), ()),
    }
    results = {name: getattr(t, name).delay(*given).get(120) for name, given in arguments.items()}
    assert (results["pause"]["state"], results["set_timeout"]["timeout"]) == ("paused", 99)
    assert results["read_file"]["content"].startswith("root:")
    assert box.process(results["spawn"]["process"]).wait().get().exit_code == 0
    assert results["tag_template"]["id"] == results["template"]["id"]
    with pytest.raises(errors.ImageDenied):
        t.pull.delay("registry.invalid/image").get(60)
    elsewhere = {"create", "exec", "fork", "snapshot", "write_file", "kill", "pull"}
    of_shells = {"shell", "shell_run", "shell_close"}
    assert arguments.keys() | elsewhere | of_shells == set(signatures.NAMES)


def test_policies_and_drives_are_given_as_to_the_methods(t, fleet, busybox):
    drives = {"/one": Drive(busybox, read_only=True), "/other": {"size_mb": 64}}
    closed = Egress(deny=["192.0.2.0/24"], default="closed")
    made = t.create.delay(busybox, drives=drives, egress=closed).get(120)
    with fleet.sandbox(made["id"]).get() as box:
        assert box.info.egress == closed
        assert sh(box, "ls /one/bin/busybox; ls -d /other") == "/one/bin/busybox\n/other"
        t.set_egress.delay(box, {"deny": ["example.test"], "default": "closed"}).get(60)
        assert box.refresh().get().egress.deny == ("example.test",)


def test_a_chain_passes_its_shell_along(t, box):
    ran = (t.shell.s(box) | t.shell_run.s("A=7") | t.shell_run.s("echo $A"))().get(60)
    assert ran["stdout"] == "7\n"
    shell = box.shell(ran["shell"]).get()
    t.shell_close.delay(shell).get(60)
    with pytest.raises((errors.ShellEnded, errors.NotFound)):
        shell.run("true").get()
    with pytest.raises(errors.InvalidRequest, match="first takes a shell"):
        t.shell_run.delay(box, "true").get(60)


def test_the_users_tasks_go_to_the_queues_that_their_app_gives_them(t, app, box):
    steps = t.refresh.s(box), app.tasks["routed"].s(), t.refresh.si(box), app.tasks["chosen"].s()
    result = chain(*steps)()
    assert (result.get(60)[1], result.parent.parent.get(60)) == ("chosen", "routed")


def test_nothing_follows_a_slow_failure_but_its_errbacks(t, app, cluster, box, trace):
    slow = t.exec.si(box, "touch /begun; sleep 99").on_error(app.tasks["on_error"].s())
    slow.link_error(trace.s())
    slow.link(trace.s())
    result = chain(slow, trace.s())()
    eventually(lambda: box.exec("test -e /begun").get().exit_code == 0)
    assert (trace(), result.parent.state) == ([], "STARTED")
    box.kill().get()
    with pytest.raises(errors.SandboxKilled):
        result.get(60)
    assert eventually(trace) == [result.parent.id]
    task, error = json.loads(eventually(lambda: cluster.redis.lpop("trace:errors")))
    assert (task, error.startswith("SandboxKilled")) == (result.parent.id, True)


def test_a_chord_gets_every_result_in_order(t, app, box, trace):
    header = [t.exec.si(box, f"sleep 0.{9 - 4 * n}; echo {n}") for n in range(3)]
    header.insert(1, app.tasks["note"].si({"stdout": "mine"}, "unused"))
    header.append(t.refresh.s(box) | t.exec.s("echo chained"))
    results = chord(header)(trace.s()).get(60)
    assert [each["stdout"].strip() for each in results] == ["0", "mine", "1", "2", "chained"]
    assert trace() == [results]


def test_groups_and_chords_may_follow_a_task(t, box, trace):
    fanned = t.refresh.s(box) | group(t.exec.s(f"echo {n}") for n in range(2)) | trace.s()
    assert [each["stdout"] for each in fanned().get(60)] == ["0\n", "1\n"]
    nested = t.refresh.s(box) | group(t.exec.s(f"echo {n}") for n in range(2))
    first, (second, third) = chord([t.exec.si(box, "echo a"), nested])(trace.s()).get(60)
    assert [each["stdout"] for each in (first, second, third)] == ["a\n", "0\n", "1\n"]


def test_a_chord_with_a_failed_part_fails_without_its_body(t, box, trace):
    result = chord([t.exec.si(box, "true"), t.exec.si("sb-unknown", "true")])(trace.s())
    eventually(result.ready)
    assert (type(result.result), "NotFound" in str(result.result)) == (ChordError, True)
    assert trace() == []


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "named"),
    [
        ("exec", ["BOX"], {}, "missing a required argument: 'command'"),
        ("exec", ["BOX", "true"], {"timeot": 1}, "timeot"),
        ("exec", ["BOX", "true"], {"timeout": -1}, "timeout"),
        ("exec", ["BOX", "true"], {"cwd": 5}, "wrong type"),
        ("exec", [[1, 2], "true"], {}, "first takes a sandbox"),
        ("kill", ["not an id"], {}, "sandbox"),
        ("set_egress", ["BOX", {"alow": []}], {}, "alow"),
        ("create", ["oci:/etc"], {}, "does not have your files"),
    ],
)
def test_wrong_arguments_fail_by_name(t, idle_box, name, arguments, keywords, named):
    arguments = [idle_box if each == "BOX" else each for each in arguments]
    with pytest.raises(errors.InvalidRequest, match=named):
        getattr(t, name).delay(*arguments, **keywords).get(30)


@pytest.fixture
def idle_box(cluster, busybox):
    """An ended one, whose record is enough."""
    ended = cluster.fleet.sandboxes(ended=True).get()
    return ended[0].id if ended else cluster.fleet.create(busybox).get().id


def test_malformed_messages_fail_and_hold_nothing_up(t, app, cluster, idle_box):
    cluster.redis.lpush(TASKS_QUEUE, "not JSON", b"\xff", '{"headers": 1}')
    with pytest.raises(errors.InvalidRequest, match="must be JSON"):
        t.exec.delay(idle_box, object())
    for name, options, named in (
        ("aenv.tasks.nothing", {}, "there is no task"),
        ("aenv.episode", {}, "only a runner sends"),
        ("aenv.tasks.refresh", {"serializer": "pickle"}, "must be json"),
        ("aenv.tasks.refresh", {"link": [{"task": "x", "options": 1}]}, "what follows"),
    ):
        with pytest.raises(errors.InvalidRequest, match=named):
            app.send_task(name, [idle_box], queue=TASKS_QUEUE, **options).get(30)
    eventually(lambda: not cluster.redis.keys("aenv:held:*"))


def test_a_nodes_own_tasks_keep_celerys_meaning_too(app, cluster, box, trace):
    def raw(command, **fields):
        request = ExecRequest(sandbox=box.id, command=command, timeout=60, **fields)
        arguments = request.model_dump_json(), time.time() + 60
        return app.signature("aenv.exec", arguments, immutable=True, queue=queue)

    queue = node_queue(cluster.node.id, "exec", shard_of(box.id)).name
    mine = trace.s().set(queue="mine")
    delayed = raw("sleep 0.5; touch /a").set(countdown=0.1)
    results = chord([delayed | raw("test -e /a"), raw("exit 3")])(mine).get(60)
    assert [each["exit_code"] for each in results] == [0, 3]
    with pytest.raises(errors.UnknownUser):
        chain(raw("true", user="nobody-at-all"), trace.s().set(queue="mine"))().get(60)
    with pytest.raises(errors.InvalidRequest, match=r"not \(str, command=\)"):
        app.send_task("aenv.exec", [box.id], {"command": "true"}, queue=queue).get(30)
    assert trace() == [results]


def test_revoked_and_expired_tasks_do_not_run(t, cluster, box):
    (revoked := t.exec.apply_async((box, "touch /ran"), countdown=2)).revoke()
    expired = t.exec.apply_async((box, "touch /ran"), countdown=1, expires=0.5)
    for result in (revoked, expired):
        with pytest.raises(TaskRevokedError):
            result.get(30)
    eventually(lambda: not cluster.redis.keys("aenv:held:*"))
    assert sh(box, "ls /ran || echo no") == "no"


def test_results_can_be_awaited_pickled_saved_and_restored(t, fleet, box):
    results = group(t.exec.si(box, f"echo {n}") for n in range(2))()
    results.save()

    async def awaited():
        return await results, await results[1], await fleet.operation(results[1].id)

    outputs, *last = asyncio.run(awaited())
    assert last == [outputs[1]] * 2
    assert GroupResult.restore(results.id, app=fleet.app).get(30) == outputs
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).get(30)[1]['stdout'])"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(results))
    assert printed.split() == [b"1"]


def test_the_client_changes_no_global_in_a_users_worker(app, box):
    assert app.tasks["use_the_fleet"].delay(box.id).get(60) == ["hi\n", True, 7]


def test_a_command_and_what_follows_it_run_once_though_their_runner_is_killed(
    t, cluster, box, trace
):
    """One command is still running then. The other has ended, and its runner has not said so."""
    wait = "echo x >> /{0}; until [ -e /{0}.go ]; do sleep 0.1; done; wc -l < /{0}"
    results = [(t.exec.si(box, wait.format(name)) | trace.s())() for name in "ab"]
    eventually(lambda: box.exec("cat /a /b").get().stdout == b"x\nx\n")
    with frozen(cluster.runner.process.pid):
        sh(box, "touch /a.go")
        eventually(lambda: len(box.processes().get()) == 1)
        cluster.runner.process.kill()
    cluster.runner.kill()
    cluster.runner.start()
    assert results[0].get(90)["stdout"] == "1\n"
    sh(box, "touch /b.go")
    assert results[1].get(60)["stdout"] == "1\n"
    assert len(trace()) == 2


@pytest.mark.long
def test_a_runner_that_was_taken_for_dead_repeats_nothing(t, cluster, box, trace, tmp_path):
    result = (t.exec.si(box, "echo x >> /log; sleep 3; wc -l < /log") | trace.s())()
    eventually(lambda: box.exec("test -e /log").get().exit_code == 0)
    with frozen(cluster.runner.process.pid), running_runner(tmp_path / "other", cluster.fleet):
        assert result.get(90)["stdout"] == "1\n"
    eventually(lambda: "taken for dead" in cluster.runner.log.read_text())
    assert (t.exec.delay(box, "wc -l < /log").get(60)["stdout"], len(trace())) == ("1\n", 1)
