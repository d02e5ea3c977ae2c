"""With only what `aenv env` prints, each E2B SDK holds many commands open."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs import npm
from tests.rigs.gateways import sdk_environment

PROGRAMS = Path(__file__).with_name("programs")
COUNT = 400


@pytest.fixture
def hold(tmp_path):
    def hold(sdk, variables, *arguments):
        argv = [sys.executable, PROGRAMS / "open_commands.py", sdk]
        if sdk == "javascript":
            (tmp_path / "node_modules").symlink_to(npm.installed("e2b"))
            argv = ["node", shutil.copy(PROGRAMS / "open_commands.mjs", tmp_path)]
        done = subprocess.run(
            [*argv, *map(str, arguments)],
            env=variables | {"PATH": npm.PATH},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return hold


@pytest.mark.long
@pytest.mark.parametrize("sdk", ["sync", "async", "javascript"])
@pytest.mark.parametrize("way", ["plain", "tls", "http2"])
def test_hundreds_of_commands_are_open_at_once(stack, secure_host, new_sandbox, hold, way, sdk):
    variables = sdk_environment(stack if way == "plain" else secure_host)
    assert variables["E2B_SANDBOX_URL"].startswith("http:" if way == "plain" else "https:")
    if way == "http2":
        variables["E2B_HTTP_VERSION"] = "2"
    box = new_sandbox(memory_mb=1024, timeout=900)
    # Login shells would take an emulated guest minutes. Each command waits for a byte of its own.
    box.commands.run("rm -f /etc/profile ~user/.profile; mkfifo -m 666 /tmp/gate", user="root")
    waiter = "exec 3<>/tmp/gate; : >/tmp/open-$N; read go <&3; echo $N"
    all_open = f"until set -- /tmp/open-*; [ $# = {COUNT} ]; do sleep 1; done"
    ending = f"{all_open}; printf '%.0s\\n' $(seq {COUNT}) >/tmp/gate"
    said = hold(sdk, variables, box.sandbox_id, COUNT, waiter, ending)
    assert said == [f"{n}\n" for n in range(COUNT)]


def test_output_that_is_not_read_yet_stops_no_other_command_over_tls(secure_host, sandbox, hold):
    """Together it is more than the window that the SDK gives a connection of HTTP/2."""
    command = "head -c 1500000 /dev/zero | tr '\\0' x; : >/tmp/unread-$N"
    ending = "until set -- /tmp/unread-*; [ $# = 4 ]; do sleep 0.2; done"
    said = hold("sync", sdk_environment(secure_host), sandbox.sandbox_id, 4, command, ending)
    assert said == ["x" * 1_500_000] * 4
