"""Seeing a command through, as `docker exec` under coreutils' `timeout` would."""

import signal
from contextlib import suppress

import anyio
from inspect_ai.util import ExecResult, SandboxEnvironmentLimits, SandboxTimeoutError

from aenv_broker.errors import IllegalState, NotFound
from aenv_client import Process
from aenv_tasks.collecting import CUT_NOTICE

GRACE_SECONDS = 5
"""From SIGTERM to SIGKILL."""


async def follow(process: Process, data: bytes, timeout: float | None) -> ExecResult[str]:
    """Of each stream it keeps the end, up to Inspect's limit."""
    limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    kept = {"stdout": bytearray(), "stderr": bytearray()}
    try:
        async with anyio.create_task_group() as helpers:
            if data:
                helpers.start_soon(_feed, process, data)
            if timeout:
                helpers.start_soon(_terminate_after, process, timeout)
            async for chunk in (stream := process.stream()):
                kept[chunk.stream] += chunk.data
                del kept[chunk.stream][:-limit]
            helpers.cancel_scope.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    ending = stream.exit
    assert ending
    if ending.truncated:
        kept["stderr"] += CUT_NOTICE
    stdout, stderr = (each[-limit:].decode(errors="replace") for each in kept.values())
    # By the guest's clock: if only the news of its exit was late, the command was in time.
    if timeout and ending.duration >= timeout:
        late = f"Command timed out after {timeout} seconds"
        raise SandboxTimeoutError(late, stdout + stderr or None, reason="command")
    return ExecResult(not ending.exit_code, ending.exit_code, stdout, stderr)


async def _feed(process: Process, data: bytes) -> None:
    with suppress(IllegalState, NotFound):  # it need not read it all
        await process.write(data)
        await process.close_stdin()


async def _terminate_after(process: Process, seconds: float) -> None:
    await anyio.sleep(seconds)
    with suppress(NotFound):
        await process.signal(signal.SIGTERM)
