"""An embedded stack's own life: stopping, starting again, and parts that die."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import redis

from aenv_broker.app import node_queue
from aenv_broker.shards import shard_of
from aenv_client import Fleet, State, errors
from tests.rigs import head_start
from tests.rigs.embedded import Embedded, frozen
from tests.rigs.guest import Interpreter, sh
from tests.rigs.waiting import eventually

SMALL = {
    # The lease outlasts a restart of the node, so that it can say what became of its sandboxes.
    "node": {"default_resources": {"memory_mb": 256}, "lease_seconds": 90},
    "stack": {"flower_enabled": False, "gateway_enabled": False},
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return head_start.give_to_home(tmp_path_factory.mktemp("faults") / "home")


@pytest.fixture
def stack(home, request):
    node = SMALL["node"] | getattr(request, "param", {})
    with Embedded(home).running(**SMALL | {"node": node}) as stack:
        yield stack
    assert (stack.processes(), stack.mounts()) == ([], [])


@pytest.fixture
def fleet(stack):
    with Fleet.connect(stack.redis_url) as fleet:
        yield fleet


@pytest.mark.long
def test_paused_sandboxes_and_snapshots_outlast_the_stack(stack, fleet):
    paused, running = fleet.create().get(), fleet.create().get()
    ask = Interpreter.start(paused)
    secret = ask("(secret := os.urandom(8).hex())")
    sh(running, "echo kept > /file")
    running.snapshot("kept").get()
    paused.pause().get()
    command = running.exec("sleep 999")
    sh(running, "true")

    stack.output("down")
    assert (stack.processes(), stack.mounts()) == ([], [])
    with pytest.raises(errors.SandboxFailed, match="node was stopped"):
        command.get()
    stack.up(**SMALL)

    with Fleet.connect(stack.redis_url) as again:
        (woken,) = again.sandboxes().get()
        assert (woken.id, woken.resume().get().state) == (paused.id, State.RUNNING)
        assert ask.inherited_by(woken)("secret") == secret
        assert sh(again.create("kept").get(), "cat /file") == "kept"


def test_redis_down_is_a_quick_error_and_its_restart_loses_nothing(stack, fleet):
    box = fleet.create().get()
    command = box.exec("echo once >> /tmp/runs; sleep 2; cat /tmp/runs")
    sh(box, "true")
    with frozen(stack.pid_of("stack")):  # so that nothing restarts it yet
        os.kill(stack.json("status")["redis_pid"], signal.SIGKILL)
        for attempt in (fleet.create(), box.exec("true"), box.pause(), fleet.sandboxes()):
            with pytest.raises(errors.BrokerUnavailable, match="Redis") as failure:
                attempt.get(5)
            assert (failure.value.retryable, failure.value.blame) == (True, "infrastructure")
        assert b"Redis is unavailable" in stack.aenv("list").stderr
    assert command.get(60).stdout == b"once\n"
    assert sh(box, "echo fine") == "fine"
    assert box.refresh().get().state == State.RUNNING


def test_a_lost_message_is_sent_again_and_lost_records_are_written_again(stack, fleet):
    box, server = fleet.create().get(), redis.Redis.from_url(stack.redis_url)
    with frozen(fleet.nodes().get()[0].pid):
        box.exec("true")  # taken by the read that the worker had already begun
        command = box.exec("echo x >> /tmp/f; cat /tmp/f")
        assert server.llen(node_queue("node-1", "exec", shard_of(box.id)).name)
        server.flushall()
    assert command.get(60).stdout == b"x\n"
    assert eventually(lambda: fleet.sandboxes().get())[0].id == box.id


@pytest.mark.long
@pytest.mark.parametrize("stack", [{"lease_seconds": 4}], indirect=True)
def test_what_a_silent_node_never_began_does_not_happen_later(fleet):
    box = fleet.create().get()
    with frozen(fleet.nodes().get()[0].pid):
        revoked, abandoned = box.exec("touch /tmp/a"), box.exec("touch /tmp/b")
        revoked.revoke()
        with pytest.raises(errors.Revoked):
            revoked.get(5)
        with pytest.raises(errors.NodeUnavailable, match="did not begin"):
            abandoned.get(30)
    eventually(lambda: fleet.nodes().get())
    assert sh(box, "ls /tmp") == ""


@pytest.mark.parametrize(
    ("role", "cause"), [("blocks", "block server"), ("node", "keeper|restarted")]
)
def test_sandboxes_fail_truthfully_when_a_part_of_their_node_dies(stack, fleet, role, cause):
    box = fleet.create().get()
    command = box.exec("sleep 999")
    sh(box, "true")
    os.kill(stack.pid_of(role), signal.SIGKILL)
    with pytest.raises(errors.SandboxFailed, match=cause):
        command.get(60)
    assert box.refresh().get().state == State.FAILED
    assert sh(fleet.create().get(), "echo fine") == "fine"


def test_down_clears_up_after_a_stack_that_was_killed_outright(stack, fleet):
    fleet.create().get()
    stack.kill_outright()
    assert stack.mounts()
    stack.output("down")
    assert not stack.mounts()


@pytest.mark.long
def test_stacks_run_side_by_side_and_a_private_one_goes_with_its_owner(stack, tmp_path):
    with Embedded(tmp_path / "other").running(**SMALL) as other:
        assert other.redis_url.rpartition(":")[2] != stack.redis_url.rpartition(":")[2]

    script = "import os, aenv_client; fleet = aenv_client.Fleet.local(); os._exit(0)"
    subprocess.run(
        [sys.executable, "-c", script], env=stack.env | {"TMPDIR": str(tmp_path)}, check=True
    )
    (private,) = map(Embedded, tmp_path.glob("aenv-*"))
    eventually(lambda: not private.processes())
    assert not private.mounts()


@pytest.mark.long
def test_a_full_disk_is_named_and_the_sandbox_is_unharmed(root, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1G", "small", disk], check=True)
    try:
        with (
            Embedded(disk / "home").running(**SMALL) as stack,
            Fleet.connect(stack.redis_url) as fleet,
        ):
            box = fleet.create().get()
            box.snapshot().get().uploaded().get()
            sh(box, "echo precious > /dev/shm/note")
            (filler := disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - (4 << 20)))
            for attempt in (box.snapshot, box.fork, lambda: box.pause(durability="node")):
                with pytest.raises(errors.DiskFull, match="disk is full"):
                    attempt().get()
            box.resume().get()
            filler.unlink()
            assert sh(box.fork().get()[0], "cat /dev/shm/note") == "precious"
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_stack_that_cannot_start_says_why_and_leaves_nothing(tmp_path):
    stack = Embedded(tmp_path / "home")
    (config := tmp_path / "typo.yaml").write_text("node: {fork_max_cuont: 4}")
    assert b"node.fork_max_cuont: unknown key" in stack.aenv("up", "--config", config).stderr
    assert b"aenv up" in stack.aenv("list").stderr

    blocked = stack.aenv("up", "--detach", env={"AENV_STORAGE_REPOSITORY": str(config / "inside")})
    assert (blocked.returncode, b"Not a directory" in blocked.stderr) == (1, True), blocked.stderr
    assert (stack.processes(), stack.mounts()) == ([], [])

    doctor = stack.aenv("doctor", env={"PATH": "", "AENV_NODE_VMM": "qemu"})
    assert (doctor.returncode, b"apt-get install qemu-system" in doctor.stdout) == (1, True)
