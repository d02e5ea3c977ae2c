"""Commands and terminals through the E2B SDK."""

import asyncio
import base64
import re
from contextlib import ExitStack

import e2b
import pytest

from tests.rigs.sandbox_api import frame, frames_in, sandbox_client
from tests.rigs.waiting import eventually

PLAIN_SHELL = {"shell": ["/bin/sh", "-c"], "timeout": 600}


def test_a_command_has_its_user_folder_and_variables(sandbox):
    script = 'echo "$(whoami) $USER $LOGNAME $PWD $A"; printf "é\\377" >&2; cat'
    result = sandbox.commands.run(script, envs={"A": "'$x 世界"}, timeout=0)
    assert (result.stdout, result.stderr) == ("user user user /home/user '$x 世界\n", "é\ufffd")
    assert (result.exit_code, result.error) == (0, None)
    as_root = sandbox.commands.run("pwd", user="root", cwd="~", **PLAIN_SHELL)
    assert as_root.stdout == "/root\n"
    marks = "echo $E2B_SANDBOX $E2B_SANDBOX_ID; cat /run/e2b/.E2B_SANDBOX_ID"
    assert sandbox.commands.run(marks, **PLAIN_SHELL).stdout.split() == [
        "true",
        *[sandbox.sandbox_id] * 2,
    ]

    with pytest.raises(e2b.CommandExitException) as failed:
        sandbox.commands.run("echo out; exit 3", **PLAIN_SHELL)
    assert (failed.value.exit_code, failed.value.error) == (3, "exit status 3")
    assert failed.value.stdout == "out\n"
    with pytest.raises(e2b.AuthenticationException, match="stranger"):
        sandbox.commands.run("true", user="stranger")
    with pytest.raises(e2b.InvalidArgumentException, match="/missing"):
        sandbox.commands.run("true", cwd="/missing")


def test_a_login_shell_keeps_the_path_behind_what_its_profile_puts_first(new_sandbox):
    box = new_sandbox(envs={"PATH": "/opt/tool/bin:/usr/bin:/bin"})
    box.files.write("/opt/tool/bin/tool", "#!/bin/sh\necho found $((6 * 7))")
    box.files.write("/etc/profile.d/first.sh", "PATH=/first:$PATH")
    for user in ("user", "root"):
        script = "chmod +x /opt/tool/bin/tool; tool; echo $PATH; env | grep -c ^AENV_ || true"
        found, path, left = box.commands.run(script, user=user).stdout.splitlines()
        assert (found, left) == ("found 42", "0")
        assert path.startswith("/first:/opt/tool/bin:/usr/bin:/bin:/usr/local/")

    sleeper = box.commands.run("sleep 999", background=True)
    terminal = box.pty.create(e2b.PtySize(24, 80), timeout=600)
    listed = {info.pid: (info.cmd, *info.args) for info in box.commands.list()}
    assert listed[sleeper.pid] == ("/bin/bash", "-l", "-c", "sleep 999")
    assert listed[terminal.pid] == ("/bin/bash", "-i", "-l")
    box.pty.send_stdin(terminal.pid, b"tool; exit\n")
    shown = bytearray()
    terminal.wait(on_pty=shown.extend)
    assert b"found 42" in shown


def test_a_background_command_is_listed_reattached_fed_and_killed(sandbox):
    options = {"background": True, "stdin": True, **PLAIN_SHELL}
    counter = sandbox.commands.run("wc -c", envs={"A": "1"}, cwd="/tmp", **options)
    counter.disconnect()
    (listed,) = (info for info in sandbox.commands.list() if info.pid == counter.pid)
    assert (listed.cmd, listed.args, listed.tag) == ("/bin/sh", ["-c", "wc -c"], None)
    assert (listed.envs, listed.cwd) == ({"A": "1"}, "/tmp")
    again = sandbox.commands.connect(counter.pid, timeout=600)
    sandbox.commands.send_stdin(counter.pid, bytes(range(256)))
    sandbox.commands.send_stdin(counter.pid, "")
    sandbox.commands.stream_input(counter.pid, [b"\xff" * 200_000, "é"], timeout=600)
    sandbox.commands.close_stdin(counter.pid)
    assert again.wait().stdout == "200258\n"

    sleeper = sandbox.commands.run("sleep 999", background=True, **PLAIN_SHELL)
    with pytest.raises(e2b.SandboxException, match="stdin is closed"):
        sleeper.send_stdin("unasked")
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException) as killed:
        sleeper.wait()
    assert (killed.value.exit_code, killed.value.error) == (-1, "signal: killed")
    assert not sleeper.kill()
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(sleeper.pid)


def test_a_timeout_ends_the_process_that_it_started_but_not_one_that_it_watched(sandbox):
    watched = sandbox.commands.run("sleep 999", background=True, **PLAIN_SHELL)
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.connect(watched.pid, timeout=1).wait()
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 998", timeout=2)
    eventually(lambda: all("sleep 998" not in info.args for info in sandbox.commands.list()))
    assert watched.kill()


def test_a_terminal_is_resized_and_reattached(sandbox):
    terminal = sandbox.pty.create(e2b.PtySize(rows=10, cols=50), envs={"A": "one"}, timeout=600)
    terminal.disconnect()
    again, seen = sandbox.pty.connect(terminal.pid, timeout=600), []
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=97))
    sandbox.pty.send_stdin(terminal.pid, b"echo $A-$TERM; ")
    sandbox.pty.stream_input(terminal.pid, [b"stty size", b"; exit\n"], timeout=600)
    assert again.wait(on_pty=seen.append).exit_code == 0
    assert b"one-xterm-256color\r\n31 97\r\n" in b"".join(seen)
    assert not sandbox.pty.kill(terminal.pid)


def test_the_async_sdk_streams_feeds_and_kills(sandbox):
    async def main():
        box, heard = await e2b.AsyncSandbox.connect(sandbox.sandbox_id), asyncio.Queue()
        echo = await box.commands.run(
            "cat", background=True, stdin=True, on_stdout=heard.put, **PLAIN_SHELL
        )
        await box.commands.send_stdin(echo.pid, "while it runs")
        assert await heard.get() == "while it runs"
        assert echo.pid in [info.pid for info in await box.commands.list()]
        second = await box.commands.connect(echo.pid, timeout=600)
        async with box.commands.stream_input(echo.pid, timeout=600) as more:
            await more.send(", and more")
        await box.commands.close_stdin(echo.pid)
        assert (await echo.wait()).stdout == "while it runs, and more"
        assert (await second.wait()).stdout.endswith(", and more")

        terminal = await box.pty.create(e2b.PtySize(24, 80), on_data=heard.put, timeout=600)
        await box.pty.resize(terminal.pid, e2b.PtySize(25, 81))
        await box.pty.send_stdin(terminal.pid, b"true\n")
        assert await box.pty.kill(terminal.pid)
        with pytest.raises(e2b.CommandExitException):
            await terminal.wait()

    asyncio.run(main())


def test_a_slow_reader_holds_up_only_its_own_command_and_loses_nothing(sandbox):
    size = 16 << 20  # more than the guest and the sockets hold
    start = frame(
        {"process": {"cmd": "dd", "args": ["if=/dev/zero", "bs=64K", "count=256", "status=none"]}}
    )
    with (
        sandbox_client(sandbox) as envd,
        envd.stream("POST", "/process.Process/Start", **start) as slow,
    ):
        events, progress = frames_in(slow), [None]
        pid = next(events)["event"]["start"]["pid"]

        def is_held_up():  # the file goes with the process
            progress.append(
                int(re.search(r"wchar: (\d+)", sandbox.files.read(f"/proc/{pid}/io"))[1])
            )
            return progress[-2] == progress[-1] >= 4 << 20

        eventually(is_held_up, seconds=300, interval=0.5)
        assert sandbox.commands.run("echo quick", **PLAIN_SHELL).stdout == "quick\n"
        *output, ending, last = events
    assert (ending["event"]["end"]["exitCode"], last) == (0, {})
    assert sum(len(base64.b64decode(e["event"]["data"]["stdout"])) for e in output) == size


@pytest.mark.long
def test_a_command_that_nobody_reads_runs_on_and_its_loss_is_told(sandbox):
    script = "head -c 50M /dev/zero; touch /tmp/unread-done"
    unread = sandbox.commands.run(script, background=True, **PLAIN_SHELL)
    eventually(lambda: sandbox.files.exists("/tmp/unread-done"), seconds=300, interval=2)
    result = unread.wait()
    lost = sum(map(int, re.findall(r"(\d+) bytes of stdout went unread", result.stderr)))
    assert lost > 0
    assert lost + len(result.stdout) == 50 << 20


def test_keepalives_follow_the_start_and_a_tag_selects_a_process(sandbox):
    start = frame({"process": {"cmd": "sleep", "args": ["999"]}, "tag": "tagged", "pty": None})
    start["headers"] |= {"Keepalive-Ping-Interval": "1"}
    with (
        sandbox_client(sandbox) as envd,
        envd.stream("POST", "/process.Process/Start", **start) as reply,
    ):
        events = frames_in(reply)
        assert [[*next(events)["event"]] for _ in range(2)] == [["start"], ["keepalive"]]
        stop = {"process": {"tag": "tagged"}, "signal": "SIGNAL_SIGTERM"}
        assert envd.post("/process.Process/SendSignal", json=stop).json() == {}
        *_, ending, last = events
    assert ending["event"]["end"]["status"] == "signal: terminated"
    assert last == {}


def test_bad_requests_are_refused_in_the_protocols_own_terms(sandbox):
    with sandbox_client(sandbox) as envd:
        for method, request, code in [
            (
                "List",
                {"content": b"[", "headers": {"content-type": "application/json"}},
                "invalid_argument",
            ),
            ("List", {"headers": {"content-type": "application/proto"}}, "unimplemented"),
            ("List", {"json": {}, "headers": {"connect-timeout-ms": "soon"}}, "invalid_argument"),
            ("SendSignal", {"json": {"process": {"pid": 1}, "signal": 9}}, "not_found"),
            ("SendSignal", {"json": {"process": {"pid": 1}}}, "invalid_argument"),
            ("SendInput", {"json": {"input": {"stdin": "!"}}}, "invalid_argument"),
            ("CloseStdin", {"json": {}}, "invalid_argument"),
        ]:
            reply = envd.post(f"/process.Process/{method}", **request)
            assert (reply.is_error, reply.json()["code"]) == (True, code), (method, request)
        for content, status in [(b"", 400), (b"\0\0\0\0\x09{}", 400), (b"\0\xff\xff\xff\xff", 413)]:
            reply = envd.post("/process.Process/Start", **frame({}) | {"content": content})
            assert reply.status_code == status
        (last,) = frames_in(envd.post("/process.Process/Start", **frame({})))
        assert last["error"]["code"] == "invalid_argument"


def test_a_token_opens_only_its_own_sandbox_and_one_that_has_gone_says_so(sandbox, new_sandbox):
    other = new_sandbox()
    with sandbox_client(sandbox) as envd:
        envd.headers["E2b-Sandbox-Id"] = other.sandbox_id
        for method, path in [
            ("GET", "/health"),
            ("GET", "/files?path=/etc/passwd"),
            ("POST", "/files?path=x"),
            ("POST", "/process.Process/List"),
            ("POST", "/filesystem.Filesystem/Stat"),
        ]:
            assert envd.request(method, path, json={}).status_code == 401

    other.commands.run("rm /bin/bash", user="root", **PLAIN_SHELL)
    assert other.commands.run("echo $0", timeout=600).stdout == "/bin/sh\n"
    running = other.commands.run(
        "read line; echo $line; sleep 999", background=True, stdin=True, **PLAIN_SHELL
    )
    assert other.is_running()
    other.pause()
    assert not other.is_running()
    with pytest.raises(e2b.SandboxNotRunningException):
        other.files.exists("/")
    other.connect()
    running.send_stdin("awake\n")
    assert next(iter(running))[0] == "awake\n"
    other.kill()
    with pytest.raises(e2b.SandboxNotRunningException, match="killed or reached its end of life"):
        running.wait()
    assert not other.is_running()
    for attempt in (lambda: other.commands.run("true"), lambda: other.files.read("/etc/passwd")):
        with pytest.raises(e2b.SandboxNotRunningException):
            attempt()


def test_hundreds_of_streams_leave_room_for_short_calls(sandbox):
    cat = sandbox.commands.run("cat", background=True, stdin=True, **PLAIN_SHELL)
    with sandbox_client(sandbox) as envd, ExitStack() as streams:
        connect = frame({"process": {"pid": cat.pid}})
        readers = [
            frames_in(
                streams.enter_context(envd.stream("POST", "/process.Process/Connect", **connect))
            )
            for _ in range(600)
        ]
        assert all("start" in next(events)["event"] for events in readers)
        cat.send_stdin("all")
        assert [next(events)["event"] for events in readers] == [{"data": {"stdout": "YWxs"}}] * 600
    assert cat.kill()


def test_output_at_a_commands_exit_is_whole_or_says_that_it_is_not(sandbox):
    filtered = sandbox.commands.run("exec > >(tee /tmp/log) 2>&1; echo PASSED", timeout=600)
    assert (filtered.stdout, filtered.stderr) == ("PASSED\n", "")
    chatty = sandbox.commands.run("timeout 30 yes & echo $! >&2", timeout=600)
    assert "output is cut short" in chatty.stderr
    sandbox.commands.run(f"kill {chatty.stderr.split()[0]} || true", timeout=600)


def test_a_pid_from_before_a_rollback_names_no_later_process(fleet, new_sandbox):
    sandbox = new_sandbox()
    box = fleet.sandbox(sandbox.sandbox_id).get()
    sandbox.commands.run("true", **PLAIN_SHELL)
    snapshot = box.snapshot().get()
    lost = sandbox.commands.run("exec sleep 999", background=True, **PLAIN_SHELL)
    box.rollback(snapshot).get()
    with pytest.raises(e2b.SandboxException, match="rolled back"):
        lost.wait()
    later = sandbox.commands.run("exec sleep 999", background=True, **PLAIN_SHELL)
    assert not lost.kill()
    assert later.kill()
    snapshot.delete().get()
