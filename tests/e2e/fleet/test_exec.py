import asyncio
import random
import signal

import pytest
import redis
from celery.result import AsyncResult, ResultSet

from aenv_broker.app import RESULT_PREFIX, claim_key
from aenv_client import ExecResult, State, errors
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually


def test_a_result_has_the_exit_code_and_both_streams(box):
    result = box.exec("echo out; echo err >&2; exit 3").get()
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"out\n", b"err\n")
    assert not (result.timed_out or result.oom_killed or result.truncated or result.signal)

    killed = box.exec("kill -TERM $$").get()
    assert (killed.exit_code, killed.signal) == (128 + signal.SIGTERM, signal.SIGTERM)


def test_output_and_stdin_are_byte_exact(target, box):
    data = bytes(range(256)) + random.Random(1).randbytes(700_000) + b"\xc0\xdb\xdc" * 1000
    command = box.exec("tee /dev/stderr", stdin=data)
    assert command.get().stdout == data
    assert command.get().stderr == data
    server = redis.Redis.from_url(target.redis_url)
    eventually(lambda: not server.exists(RESULT_PREFIX + command.id))


def test_arguments_and_variables_stay_text(box):
    words = ["a b", "$(id)", "'\"", "", "*", "é\n世", "--help"]
    assert box.exec(["printf", "%s\\0", *words]).get().stdout.decode().split("\0")[:-1] == words
    env = {"__type__": "datetime", "__value__": "`x` = $y"}
    assert sh(box, 'echo "$__type__ $__value__"', env=env) == "datetime `x` = $y"


def test_user_and_folder(box):
    assert sh(box, "echo $(id -un) $HOME $PWD") == "root /root /root"
    assert (
        sh(box, "echo $(id -un) $HOME $PWD > /dev/stdout", user="user")
        == "user /home/user /home/user"
    )
    assert sh(box, "echo $(id -u):$(id -g) $PWD", user="4321:99", cwd="/tmp") == "4321:99 /tmp"


def test_the_base_template_has_its_tools(box):
    assert sh(box, "sudo -n id -u", user="user") == "0"
    assert len(sh(box, "which bash python python3 pip pytest git curl").split()) == 7


def test_a_program_that_cannot_run_exits_as_in_a_shell(box):
    missing = box.exec(["no-such-program"]).get()
    assert (missing.exit_code, missing.stderr) == (
        127,
        b"no-such-program: No such file or directory\n",
    )
    assert box.exec(["/etc/passwd"]).get().exit_code == 126


def test_bad_arguments_are_named_and_harm_nothing(box):
    for arguments, cause in [
        ({"user": "nobody-here"}, "nobody-here"),
        ({"cwd": "/nowhere"}, "/nowhere"),
        ({"cwd": "/etc/passwd"}, "/etc/passwd"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"env": {"A=B": ""}}, "env"),
        ({"command": []}, "command"),
        ({"command": "a\0b"}, "NUL"),
        ({"command": "\ud800"}, "command"),
        ({"command": "x" * 200_000}, "too long"),
        ({"stdin": bytes(2 << 20)}, "stdin"),
    ]:
        with pytest.raises(errors.InvalidRequest, match=cause) as refused:
            box.exec(**{"command": "true", **arguments}).get()
        assert refused.value.blame == "caller"
    assert sh(box, "echo fine") == "fine"


def test_a_timeout_kills_every_descendant(box):
    sh(box, "sleep 0; setsid true")  # so that the timed command is not spent on loading them
    result = box.exec(
        "setsid sleep 998 & (sleep 997 &); sleep 999 & echo up; wait", timeout=3
    ).get()
    assert (result.timed_out, result.signal, result.stdout) == (True, signal.SIGKILL, b"up\n")
    assert box.exec(["pgrep", "sleep"]).get().stdout == b""


@pytest.mark.long_in_lab
def test_a_server_left_in_the_background_lives_on(box):
    server = "while :; do echo chatter; echo >> /tmp/beats; sleep 0.1; done"
    assert not box.exec(f"({server}) &", timeout=20).get().timed_out
    sh(
        box,
        "rm -f /tmp/beats; until [ $(cat /tmp/beats | wc -l) -ge 3 ]; do sleep 0.1; done",
        timeout=60,
    )


def test_a_flood_is_cut_and_flagged(box):
    before = box.usage().get().memory_used_bytes
    result = box.exec(["yes"], timeout=8, max_output=1000).get()
    assert (result.stdout, result.timed_out) == (b"y\n" * 500, True)
    assert (result.stdout_truncated, result.stderr_truncated) == (True, False)
    # Of which an emulator may take 32 MiB for the code that it translates.
    assert box.usage().get().memory_used_bytes - before < 64 << 20
    assert not box.exec(["printf", "1234"], max_output=4).get().truncated


@pytest.mark.long_in_lab
def test_an_oom_kill_is_reported_as_one(fleet):
    box = fleet.create().get()
    result = box.exec(["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"]).get()
    assert (result.oom_killed, result.timed_out, result.exit_code) == (True, False, 137)
    assert not box.exec("kill -KILL $$").get().oom_killed


def test_killing_the_vmm_fails_the_command_and_blames_us(target, box):
    running = box.exec("touch /tmp/began; sleep 600")
    sh(box, "until [ -e /tmp/began ]; do sleep 0.1; done")
    target.sh(f"kill -KILL {target.vmm_pid(box)}")
    with pytest.raises(errors.SandboxFailed, match="SIGKILL") as failure:
        running.get(30)
    assert failure.value.blame == "infrastructure"
    assert box.refresh().get().state == State.FAILED


@pytest.mark.long_in_lab
def test_a_command_runs_once_though_its_connection_claim_and_result_are_lost(target, box):
    """The client must then resend it, and only envd knows that it has already run."""
    server = redis.Redis.from_url(target.redis_url)
    command = box.exec("echo x >> /tmp/f; until [ -e /tmp/go ]; do sleep 0.1; done; exit 7")
    sh(box, "until [ -e /tmp/f ]; do sleep 0.1; done")
    server.client_kill_filter(_type="pubsub")
    server.delete(claim_key(command.id), RESULT_PREFIX + command.id)
    target.restart_worker()
    eventually(lambda: server.exists(claim_key(command.id)), 120)
    sh(box, "touch /tmp/go")
    assert command.get().exit_code == 7
    assert sh(box, "cat /tmp/f") == "x"
    assert box.process(command.id).wait().get().exit_code == 7


@pytest.mark.long
def test_hundreds_of_open_commands_hold_up_neither_pause_nor_kill(target, fleet):
    count = 100 if target.in_lab else 400
    box = fleet.create().get()
    commands = [box.exec(["sleep", "3000"], timeout=3000) for _ in range(count)]
    eventually(lambda: box.exec("pgrep -cx sleep").get().stdout == b"%d\n" % count, 400, 1)
    assert box.pause().get(30).state == State.PAUSED
    assert not any(command.ready() for command in commands)
    assert box.kill().get(30).state == State.KILLED
    for command in commands:
        with pytest.raises(errors.SandboxKilled):
            command.get(60)


@pytest.mark.only("qemu")
def test_an_operation_is_a_celery_result_that_can_be_awaited(fleet, box):
    async def rollout():
        async with await fleet.create() as other:
            return await asyncio.gather(box.exec("echo a"), other.exec("echo b"))

    assert [result.stdout for result in asyncio.run(rollout())] == [b"a\n", b"b\n"]

    slow = box.exec("until [ -e /tmp/go ]; do sleep 0.1; done")
    assert isinstance(slow, AsyncResult)
    with pytest.raises(slow.TimeoutError):
        slow.get(timeout=0.01)
    assert slow.state == "PENDING"
    results = ResultSet([slow, box.exec("touch /tmp/go")]).get(timeout=60)
    assert [type(result) for result in results] == [ExecResult] * 2
    assert (slow.state, slow.successful(), slow.result) == ("SUCCESS", True, results[0])

    refused = box.exec("true", user="nobody-here")
    assert isinstance(refused.get(propagate=False), errors.InvalidRequest)
    assert refused.failed()
