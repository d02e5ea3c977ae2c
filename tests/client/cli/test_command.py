"""The `aenv` command against one embedded stack of two nodes, with Flower."""

import os
import pty
import random
import select
import signal
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import redis

from aenv_client import Fleet
from tests.rigs import head_start
from tests.rigs.embedded import Embedded
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.waiting import eventually


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    stack = Embedded(head_start.give_to_home(tmp_path_factory.mktemp("command") / "home"))
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        taken = {"port": other_server.getsockname()[1]}  # so the gateway has to move
        with stack.running("--nodes", "2", node={"release_after_seconds": 0.5}, gateway=taken):
            yield stack


@pytest.fixture
def box(stack):
    yield stack.output("run", "--memory", "256")
    stack.output("rm", *(each["id"] for each in stack.json("list")))


def on_a_terminal(stack, *arguments, keys=()):
    """Type each line once its prompt has appeared. Returns the screen and the exit code."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = stack.env | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    with subprocess.Popen([stack.program, *arguments], env=env, **streams) as process:
        os.close(theirs)
        screen, keys = b"", list(keys)
        try:
            while select.select([ours], [], [], 60)[0]:
                screen += os.read(ours, 4096)
                if keys and keys[0][0] in screen:
                    os.write(ours, keys.pop(0)[1])
            process.kill()
        except OSError:  # the other end has closed
            pass
    os.close(ours)
    return screen.decode(), process.returncode


def test_status_describes_a_stack_that_is_all_on_loopback(stack):
    status = stack.json("status")
    assert {"redis_url", "redis_pid", "api_url", "api_key", "flower_url"} <= status.keys()
    assert [node["id"] for node in status["nodes"]] == ["node-1", "node-2"]
    assert {node["vmm"] for node in status["nodes"]} == {stack.json("doctor")["vmm"]}
    assert {status["redis_pid"], *(node["pid"] for node in status["nodes"])} < {*stack.processes()}

    server = redis.Redis.from_url(status["redis_url"], decode_responses=True)
    assert server.config_get("appendonly") == {"appendonly": "yes"}
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", urlsplit(status["redis_url"]).port).ping()

    ports = {urlsplit(status[url]).port for url in ("redis_url", "flower_url", "api_url")}
    ports |= {node["data_port"] for node in status["nodes"]}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    listening = [row[1].split(":") for row in rows if row[3] == "0A"]
    assert [host for host, port in listening if int(port, 16) in ports] == ["0100007F"] * 5
    key = {"X-API-Key": status["api_key"]}
    nodes = httpx.get(f"{status['api_url']}/v1/nodes", headers=key, trust_env=False, timeout=60)
    assert len(nodes.json()["nodes"]) == 2


def test_the_data_port_wants_the_nodes_key(stack):
    address = "127.0.0.1", stack.json("status")["nodes"][0]["data_port"]
    for name, text, answer in [
        (b"greet", b'{"key": "guess"}', b"refused the key"),
        (b"stat", b'{"sandbox": "a", "path": "Lw=="}', b""),
    ]:
        with (
            socket.create_connection(address, 10) as connection,
            connection.makefile("rb") as replies,
        ):
            sizes = bytes([len(name)]) + len(text).to_bytes(4, "little") + bytes(4)
            connection.sendall(sizes + name + text)
            reply = replies.read()  # to the end: it hangs up
        assert answer in reply if answer else not reply


@pytest.mark.long
def test_flower_needs_a_login_and_shows_outcomes_but_no_command(stack, box):
    status = stack.json("status")
    with Fleet.connect(stack.redis_url) as fleet:
        sandbox = fleet.sandbox(box).get()
        good, bad = sandbox.exec("echo top-secret"), sandbox.exec("true", user="top-secret")
        good.get(), bad.get(propagate=False)
    with httpx.Client(base_url=status["flower_url"], trust_env=False) as flower:
        assert flower.get("/api/tasks").status_code == 401
        flower.auth = status["flower_user"], status["flower_password"]

        def states():
            tasks = flower.get("/api/tasks").json()
            return [tasks.get(operation.id, {}).get("state") for operation in (good, bad)]

        eventually(lambda: states() == ["SUCCESS", "FAILURE"])
        assert "top-secret" not in flower.get("/api/tasks").text
        assert "aenv.node-2.exec" in flower.get("/api/workers").text


def test_exec_passes_everything_through(stack, box):
    data = random.Random(6).randbytes(6 << 20)  # more than a result through Redis may hold
    script = 'cat; echo "$A $PWD $USER" >&2; exit 9'
    options = ("-e", "A=b=c", "--cwd", "/tmp", "--user", "user")
    done = stack.aenv("exec", box, *options, "--", "sh", "-c", script, stdin=data)
    assert (done.returncode, done.stderr) == (9, b"b=c /tmp user\n")
    assert done.stdout == data
    assert stack.aenv("exec", box, "--timeout", "0.5", "--", "sleep", "99").returncode == 124


def test_exec_forwards_a_signal_and_notices_a_closed_pipe(stack, box):
    def start(*command):
        argv = [stack.program, "exec", box, "--", *command]
        return subprocess.Popen(argv, env=stack.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    with start("sh", "-c", "trap 'exit 42' INT; echo up; while :; do sleep 0.1; done") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 42
    with start("yes") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(30) == 128 + signal.SIGPIPE
    assert stack.aenv("exec", box, "--", "pgrep", "yes").returncode == 1


def test_a_shell_and_a_table_on_a_terminal(stack, box):
    keys = [(b"# ", b"stty size; echo $((6 * 7))\r"), (b"\n42", b"exit 5\r")]
    screen, code = on_a_terminal(stack, "shell", box, keys=keys)
    assert (code, "40 120" in screen) == (5, True)
    screen, _ = on_a_terminal(stack, "list")
    assert "STATE" in screen
    assert box in screen
    assert stack.output("list").split("\t")[:2] == [box, "running"]


def test_fork_pause_resume_and_logs(stack, box):
    children = stack.output("fork", box, "--count", "2").splitlines()
    assert [stack.output("exec", child, "--", "hostname") for child in children] == children

    stack.output("pause", box)
    eventually(lambda: stack.json("list")[0]["durability"] == "repository")  # all by itself
    stack.output("resume", box)
    stack.output("timeout", box, "0")
    assert (stack.json("list")[0]["state"], stack.json("list")[0]["expires_at"]) == (
        "running",
        None,
    )
    assert "paused: repository" in stack.output("logs", box)


def test_snapshots_and_copies(stack, box, tmp_path):
    (tmp_path / "in").write_text("content")
    stack.output("cp", tmp_path / "in", f"{box}:/srv/")
    snapshot = stack.output("snapshot", "create", box, "--name", "saved", "--wait")
    listed = stack.json("snapshot", "list")
    assert [(s["id"], s["name"], s["durability"]) for s in listed] == [
        (snapshot, "saved", "repository")
    ]
    stack.output("cp", f"{stack.output('snapshot', 'restore', 'saved')}:/srv/in", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "content"
    stack.output("snapshot", "rm", "saved")
    assert stack.json("snapshot", "list") == []


@pytest.mark.long
def test_a_diff_shows_each_name_on_one_line_and_as_text(stack, box):
    snapshot = stack.output("snapshot", "create", box)
    names = ["/opt/a\nadded\tb", "/opt/a\\n", "/opt/b  é\x1b[2J", "/opt/\u202etxt.exe"]
    stack.output("exec", box, "--", "touch", *names)
    assert stack.output("diff", box, snapshot, "/opt").split("\n") == [
        f"added\t/opt/{name}"
        for name in (r"a\nadded\tb", r"a\\n", r"b  é\x1b[2J", r"\u202etxt.exe")
    ]
    stack.output("snapshot", "rm", snapshot)


@pytest.mark.long
def test_images_are_pulled_built_tagged_and_run(stack, tmp_path):
    pulled = stack.output("pull", f"oci:{write_layout(tmp_path / 'layout', busybox_image())}")
    (tmp_path / "note").write_text("copied")
    (dockerfile := tmp_path / "Other.dockerfile").write_text(
        f"FROM {pulled}\nARG WORD\nCOPY note /\nRUN echo saying $WORD | tee /word\n"
    )
    built = stack.aenv("build", "-f", dockerfile, "--name", "mine", "--build-arg", "WORD=hi")
    assert (built.stdout, b"saying hi\n" in built.stderr) == (b"mine:latest\n", True), built
    assert stack.output("template", "tag", "mine", "mine:2") == "mine:2"
    stack.output("template", "rm", "mine", pulled)
    assert [each["name"] for each in stack.json("template", "list")] == ["mine:2"]
    box = stack.output("run", "--image", "mine:2", "--memory", "128", "--egress", "closed")
    assert stack.output("exec", box, "--", "cat", "/word", "/note") == "saying hi\ncopied"
    (row,) = (line for line in stack.output("top").splitlines() if box in line)
    assert "/128" in row
    stack.output("rm", box)


def test_sandboxes_spread_over_the_nodes(stack, box):
    stack.output("run", "--memory", "256")
    assert {each["node"] for each in stack.json("list")} == {"node-1", "node-2"}


def test_bad_input_gets_one_line_that_names_the_cause(stack, box):
    for arguments, code, cause in [
        (("exec", "sb-nope", "--", "true"), 125, "no sandbox 'sb-nope'"),
        (("rm", "../x"), 1, "no sandbox '../x'"),
        (("fork", box, "--count", "0"), 1, "count"),
        (("fork", box, "--count", "17"), 1, "fork_max_count"),
        (("resume", box), 1, "it is running"),
        (("run", "--memory", "1"), 1, "memory_mb"),
        (("run", "--image", "nothing:1"), 1, "allowed_registries"),
        (("cp", "a", "b"), 1, "ID:PATH"),
        (("snapshot", "restore", "nope"), 1, "no snapshot 'nope'"),
        (("up", "--detach"), 1, "already running"),
    ]:
        done = stack.aenv(*arguments)
        (line,) = done.stderr.decode().splitlines()
        assert (done.returncode, done.stdout, cause in line) == (code, b"", True), line
    assert stack.output("exec", box, "--", "echo", "fine") == "fine"


@pytest.mark.long
def test_help_and_completion(stack, box):
    for command in ("up", "down", "status", "doctor", "worker", "run", "exec", "fork", "snapshot"):
        assert command in stack.output("--help")
    asking = {"_AENV_COMPLETE": "complete_bash", "COMP_WORDS": "aenv pause sb", "COMP_CWORD": "2"}
    assert stack.output(env=asking) == box
