"""Output is whole, or says that it is not: at a command's exit, and across a reset."""

import time

import pytest

from aenv_client import errors
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

TEE = "exec > >(tee /tmp/log) 2>&1; echo PASSED"
ALPHABET = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ\n"


def streamed(process):
    return b"".join(chunk.data for chunk in process.stream())


def said(shell, line):
    shell.write(f"{line}\n").get()
    return next(iter(shell.stream())).data


def test_output_that_passes_through_a_filter_is_whole(box):
    for _ in range(3):
        result = box.exec(TEE).get()
        assert (result.stdout, result.truncated, result.left_open) == (b"PASSED\n", False, False)
    assert streamed(box.spawn(TEE).get()) == b"PASSED\n"
    assert streamed(box.spawn(TEE, terminal=(24, 80)).get()) == b"PASSED\r\n"

    slow = box.exec("exec > >(sleep 3; read line; echo $line); echo PASSED; exit 3").get()
    assert (slow.stdout, slow.exit_code, slow.truncated) == (b"PASSED\n", 3, False)
    assert box.exec("(sleep 0.1; echo late >&2) &").get().stderr == b"late\n"


def test_a_slow_reader_loses_none_of_a_filters_output(box):
    process = box.spawn("exec > >(cat); head -c 100000 /dev/zero", max_output=4096).get()
    eventually(lambda: not box.processes().get())
    time.sleep(3)  # longer than the drain
    assert streamed(process) == bytes(100_000)
    assert not (process.stream().exit.truncated or process.stream().exit.left_open)


@pytest.mark.long_in_lab
def test_what_a_command_leaves_behind_lives_on_and_is_reported(box):
    silent = box.exec("sleep 999 & echo up").get(60)
    assert (silent.stdout, silent.truncated, silent.left_open) == (b"up\n", False, True)

    chatty = box.exec("while :; do echo chatter; : > /tmp/beat; done &", max_output=16 << 20)
    assert (chatty.get(60).stdout_truncated, chatty.get().stderr_truncated) == (True, False)
    sh(box, "rm /tmp/beat; until [ -e /tmp/beat ]; do :; done; pgrep -x sleep", timeout=120)
    box.process(chatty.id).kill().get()

    detached = box.exec("sleep 999 &> /dev/null & echo up").get(60)
    assert (detached.truncated, detached.left_open) == (False, False)


@pytest.mark.long_in_lab
def test_a_flood_or_a_stuck_filter_that_is_left_behind_is_cut_and_flagged(box):
    stuck = box.exec("exec > >(sleep 999); echo PASSED")
    flood = box.spawn("yes &").get()
    assert streamed(flood).startswith(b"y\n")
    assert flood.stream().exit.stdout_truncated
    written = "grep wchar /proc/$(pgrep -x yes)/io | cut -d' ' -f2"
    before = int(sh(box, written))
    eventually(lambda: int(sh(box, written)) > before + (2 << 20))
    flood.kill().get()
    assert (stuck.get(120).stdout, stuck.get().stdout_truncated) == (b"", True)


def test_a_terminal_is_hung_up_on_what_stays_in_its_foreground(box):
    assert streamed(box.spawn("sleep 999 & echo up", terminal=(24, 80)).get()) == b"up\r\n"
    eventually(lambda: box.exec(["pgrep", "-x", "sleep|terminal"]).get().exit_code == 1)


def test_a_stream_is_never_read_at_an_offset_from_before_a_rollback(box):
    shell = box.spawn(["bash"], stdin=True).get()
    snapshot = box.snapshot().get()
    assert said(shell, "echo 123456789") == b"123456789\n"
    (listed,) = box.processes().get()
    lost = box.spawn(["sleep", "999"]).get()
    box.rollback(snapshot).get()

    shell.write(b"echo " + ALPHABET).get()
    for stale in (shell, shell, listed.process, lost):
        with pytest.raises(errors.SandboxReset):
            next(iter(stale.stream()))
    with pytest.raises(errors.SandboxReset):
        lost.kill().get()
    chunk = next(iter(box.process(shell.id).stream()))
    assert (chunk.data, chunk.skipped) == (ALPHABET, 0)
    assert box.spawn(["true"]).get().pid > lost.pid + 1000


@pytest.mark.long_in_lab
def test_a_stream_carries_on_through_all_that_rewinds_nothing(target, box):
    shell = box.spawn(["bash"], stdin=True).get()
    box.rollback(box.snapshot().get()).get()
    assert said(shell, "echo one") == b"one\n"
    (child,) = box.fork().get()
    box.pause(durability="node").get()
    box.resume().get()
    target.restart_worker()
    sh(box, "true")
    assert said(shell, "echo two") == b"two\n"
    inherited = child.process(shell.id)
    inherited.write("echo three; exit\n").get()
    assert streamed(inherited) == b"one\nthree\n"

    box.pause().get()
    box.resume(reboot=True).get()
    with pytest.raises(errors.SandboxReset):
        streamed(shell)


@pytest.mark.long_in_lab
def test_no_other_handle_keeps_its_place_across_a_rollback(box):
    sh(box, "mkdir /w; head -c 2M /dev/zero > /big")
    listener = "import _socket as s; l = s.socket(); l.bind(('', 7000)); l.listen(); print(1)"
    server = box.spawn(["python3", "-Suc", f"{listener}; input()"], stdin=True).get()
    next(iter(server.stream()))
    watch, connection = box.watch("/w").get(), box.connect(7000).get()
    snapshot = box.snapshot().get()

    sh(box, "mkdir /w/early")
    assert [event.name for event in watch.poll().get()] == ["early"]
    next(pieces := iter(box.reader("/big")))
    (writer := box.writer("/written")).write(b"x" * 300_000).get()
    box.rollback(snapshot).get()

    sh(box, "mkdir /w/later")
    for use in (watch.poll().get, lambda: list(pieces), writer.close().get, connection.read().get):
        with pytest.raises(errors.SandboxReset):
            use()
    assert sh(box, "ls -A / | grep -c -e written -e aenv- || true") == "0"
    assert [event.name for event in box.watching(watch.id).poll().get()] == ["later"]


@pytest.mark.long_in_lab
def test_a_write_that_a_rollback_interrupts_is_not_finished_afterwards(box):
    process = box.spawn("until [ -e /go ]; do sleep 0.1; done; wc -c", stdin=True).get()
    snapshot = box.snapshot().get()
    writing = process.write(bytes(1 << 20))
    full = f"import fcntl, termios; f = open('/proc/{process.pid}/fd/0')"
    full += "\nwhile not any(fcntl.ioctl(f, termios.FIONREAD, bytes(4))): pass"
    assert box.exec(["python3", "-Sc", full]).get().exit_code == 0
    box.pause().get()
    box.rollback(snapshot).get()
    with pytest.raises(errors.SandboxReset):
        writing.get(60)
    process.close_stdin().get()
    sh(box, "touch /go")
    assert process.wait().get().stdout == b"0\n"
