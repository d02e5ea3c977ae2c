import os
import select
import subprocess
import sys

import pytest

from aenv_broker.errors import SetupError
from aenv_workers.system.tools import find_tool, run_tool

# The grandchild holds a FIFO open, so the end of that file shows that it has died.
LEAVES_A_GRANDCHILD = 'exec 3> "$0"; sleep 600 & echo started >&3; wait'

BUILDER = """
import sys
from aenv_workers.system.tools import run_tool

run_tool(sys.argv[1:], purpose="wait", timeout=600)
"""


@pytest.fixture
def fifo(tmp_path):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def read():
        assert select.select([descriptor], [], [], 30)[0], "the tool's child is still alive"
        return os.read(descriptor, 100)

    yield path, read
    os.close(descriptor)


def test_returns_only_standard_output():
    assert run_tool(["sh", "-c", "echo out; echo err >&2"], purpose="talk", timeout=30) == "out\n"


def test_a_failure_shows_the_end_of_the_output_and_the_advice():
    with pytest.raises(SetupError) as caught:
        run_tool(["sh", "-c", "seq 500; exit 3"], purpose="count", advice="Retry.", timeout=30)
    lines = str(caught.value).splitlines()
    assert lines[0] == "cannot count: `sh` exited with status 3"
    assert lines[-2:] == ["500", "Retry."]
    assert len(lines) < 30


def test_a_missing_tool_is_named():
    with pytest.raises(SetupError, match="apt-get install its-package"):
        find_tool("no-such-tool", package="its-package")
    with pytest.raises(SetupError, match="`no-such-tool` could not be started"):
        run_tool(["no-such-tool"], purpose="build", timeout=30)


def test_the_deadline_ends_the_tool_and_its_children(fifo):
    path, read = fifo
    with pytest.raises(SetupError, match="did not finish in 1 s"):
        run_tool(["sh", "-c", LEAVES_A_GRANDCHILD, path], purpose="wait", timeout=1)
    assert read() == b"started\n"
    assert read() == b""


def test_tools_die_with_a_killed_builder(fifo):
    path, read = fifo
    command = [sys.executable, "-c", BUILDER, "sh", "-c", LEAVES_A_GRANDCHILD, path]
    with subprocess.Popen(command) as builder:
        try:
            assert read() == b"started\n"
        finally:
            builder.kill()
    assert read() == b""
