"""`inspect_checks.py PROVIDER CONFIG` runs Inspect's checks and ours, and prints how each ended."""

import errno
import json
import sys

import anyio
from inspect_ai.util import SandboxTimeoutError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.limits import override_max_exec_output_size
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import Raises


async def ours_long_output_keeps_its_end(box):
    with override_max_exec_output_size(1000):
        result = await box.exec(["sh", "-c", "seq 100000; seq 1000 >&2"])
    assert (len(result.stdout), result.stdout[-7:]) == (1000, "100000\n")
    assert (len(result.stderr), result.stderr[-5:]) == (1000, "1000\n")


async def ours_a_timeout_warns_and_then_kills(box):
    script = "trap 'echo warned' TERM; echo began; for i in $(seq 60); do sleep 1; done 2>&-"
    with Raises(SandboxTimeoutError) as late:
        await box.exec(["sh", "-c", script], timeout=3)
    assert late.value.reason == "command"
    assert late.value.truncated_output.startswith("began\nwarned\n"), late.value.truncated_output


async def ours_a_daemon_outlives_its_command(box):
    await box.exec(["sh", "-c", "sleep 99 >&- 2>&- & echo $! >/tmp/pid"], timeout=5)
    assert (await box.exec(["sh", "-c", "kill $(cat /tmp/pid)"])).success


async def ours_input_need_not_be_read(box):
    assert (await box.exec(["head", "-c", "2"], input="x" * 4_000_000)).stdout == "xx"


async def ours_what_cannot_start_is_a_failed_command(box):
    assert not (await box.exec(["no-such-program"])).success
    assert not (await box.exec(["true"], cwd="/nowhere")).success
    with Raises(ValueError) as refused:
        await box.exec(["echo", "\0"])
    assert "embedded null byte" in str(refused.value)


async def ours_a_script_may_exit_as_a_refusal_would(box):
    assert (await box.exec(["sh", "-c", "/etc/passwd"])).returncode == 126


async def ours_a_write_keeps_the_link_and_the_mode(box):
    await box.exec(["sh", "-c", "touch /tmp/real; chmod 700 /tmp/real; ln -s real /tmp/link"])
    await box.write_file("/tmp/link", "#!/bin/sh\necho through")
    assert (await box.exec(["/tmp/real"])).stdout == "through\n"


async def ours_files_have_typed_errors(box):
    await box.write_file("/tmp/bytes", b"\xff\r\n")
    with Raises(UnicodeDecodeError):
        await box.read_file("/tmp/bytes")
    with Raises(SandboxUserUnsupportedError):
        await box.read_file("/tmp/bytes", user="nonexistent")
    with Raises(PermissionError) as refused:
        await box.write_file("/etc/new/file", "", user="nobody")
    assert (refused.value.errno, refused.value.filename) == (errno.EACCES, "/etc/new/file")
    await box.exec(["mkfifo", "/tmp/fifo"])
    with Raises(OSError):
        await box.read_file("/tmp/fifo")


async def ours_loose_arguments_are_taken(box):
    result = await box.exec(["sh", "-c", "echo $N"], env={"N": 1}, timeout=10**8)
    assert result.stdout == "1\n"


async def ours_it_has_no_network(box):
    assert "eth0" not in (await box.exec(["cat", "/proc/net/dev"])).stdout


async def main(name, config):
    provider = registry_find_sandboxenv(name)
    checks = {name: getattr(self_check, name) for name in self_check.__all__}
    checks |= {name: check for name, check in globals().items() if name.startswith("ours_")}
    outcomes = {}
    await provider.task_init("checks", config)
    try:
        environments = await provider.sample_init("checks", config, {})
        for name, check in checks.items():
            try:
                outcomes[name] = await check(environments["default"])
            except Exception as error:
                outcomes[name] = repr(error)[:500]
        await provider.sample_cleanup("checks", config, environments, False)
    finally:
        await provider.task_cleanup("checks", config, True)
    print(json.dumps(outcomes))


anyio.run(main, *sys.argv[1:])
