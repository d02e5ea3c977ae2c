import asyncio
import hashlib
import random
import signal
import time

import pytest

from aenv_client import errors
from tests.rigs.guest import sh


def read_until(process, marker):
    seen = b""
    for chunk in process.stream():
        seen += chunk.data
        if marker in seen:
            return seen
    raise AssertionError(f"{marker!r} is not in {seen!r}")


def test_output_arrives_while_the_process_runs(box):
    process = box.spawn("echo ready; read answer; echo $answer >&2; exit 4", stdin=True).get()
    assert read_until(process, b"\n") == b"ready\n"
    process.write("go\n").get()

    async def rest():
        return [(chunk.stream, chunk.data) async for chunk in process.stream()]

    assert asyncio.run(rest()) == [("stderr", b"go\n")]
    result = process.wait().get()
    assert (result.exit_code, result.stdout, result.truncated) == (4, b"ready\n", False)


def test_more_than_any_buffer_passes_through_intact(box):
    data = random.Random(2).randbytes(1_500_000)
    process = box.spawn(["cat"], stdin=True, max_output=50_000).get()
    writes = [process.write(data[:700_000]), process.write(data[700_000:]), process.close_stdin()]
    received = b"".join(chunk.data for chunk in process.stream())
    assert hashlib.sha256(received).digest() == hashlib.sha256(data).digest()
    assert [write.get() for write in writes] == [None] * 3


def test_unread_output_is_dropped_on_request_and_counted(box):
    process = box.spawn(["seq", "20000"], max_output=1000, overflow="drop").get()
    written = "".join(f"{number}\n" for number in range(1, 20001)).encode()
    result = process.wait().get()
    assert (result.stdout, result.stdout_truncated) == (written[-1000:], True)
    (chunk,) = process.stream()
    assert (chunk.data, chunk.skipped) == (written[-1000:], len(written) - 1000)


def test_waiting_without_reading_never_blocks_the_process(box):
    process = box.spawn("sleep 3; seq 100000", max_output=7).get()
    time.sleep(4)  # with nothing asked of the guest meanwhile, its clock must still count
    result = process.wait().get(60)
    assert (result.stdout, result.stdout_truncated) == (b"100000\n", True)
    assert result.duration >= 3


def test_signals_reach_the_process_and_kill_reaches_its_tree(box):
    script = "trap 'echo caught' USR1; setsid sleep 999 & echo up; while :; do wait; done"
    process = box.spawn(script).get()
    read_until(process, b"up")
    sh(box, "until pgrep -x sleep; do :; done")
    process.signal(signal.SIGUSR1).get()
    read_until(process, b"caught")
    process.kill().get()
    assert process.wait().get().signal == signal.SIGKILL
    assert box.exec(["pgrep", "sleep"]).get().stdout == b""


def test_a_terminal_has_a_size_and_turns_keys_into_signals(box):
    script = "stty size; read; stty size; exec sleep 999"
    process = box.spawn(script, terminal=(30, 100), user="user").get()
    read_until(process, b"30 100\r\n")
    process.resize(50, 132).get()
    process.write("\n").get()
    read_until(process, b"50 132\r\n")
    sh(box, "until pgrep -x sleep; do :; done")
    process.write(b"\x03").get()
    assert process.wait().get().signal == signal.SIGINT


def test_misuse_of_a_process_is_refused(box):
    process = box.spawn(["sleep", "999"]).get()
    with pytest.raises(errors.IllegalState, match="stdin"):
        process.write("x").get()
    with pytest.raises(errors.IllegalState, match="terminal"):
        process.resize(1, 1).get()
    with pytest.raises(errors.InvalidRequest, match="number"):
        process.signal(0)
    with pytest.raises(errors.NotFound, match="op-unknown"):
        box.process("op-unknown").wait().get()
    waiting = process.wait()
    box.kill().get()
    with pytest.raises(errors.SandboxKilled):
        waiting.get()
