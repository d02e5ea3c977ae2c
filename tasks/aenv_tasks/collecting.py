"""Gathering a command's result from reads of its output. Nodes and clients both do it."""

from collections.abc import Awaitable, Callable

from aenv_broker.errors import GuestError
from aenv_broker.models import ExecResult
from aenv_tasks.data_port import CHUNK_BYTES, Output, Span

Read = Callable[[int, int], Awaitable[Output]]
"""Waits a while for the exit, then reads from these offsets of stdout and stderr."""

CUT_NOTICE = b"\n[aenv: output is cut short: the command left a process that was still writing]\n"
"""Ends the output of a truncated stream, where there is no flag to say so."""


def split(output: Output) -> tuple[bytes, bytes]:
    return output.data[: output.stdout.size], output.data[output.stdout.size :]


async def collect(read: Read, limit: int, first: Output | None = None) -> ExecResult:
    """Wait for the exit, and return it with the output that the guest kept: `limit` bytes each."""
    output = first or await read(0, 0)
    while (ending := output.exit) is None:
        output = await read(0, 0)

    stdout, stderr = map(bytearray, split(output))
    reads_left = limit // CHUNK_BYTES  # a hostile guest would never stop offering more
    while not (output.stdout.exhausted and output.stderr.exhausted):
        if (reads_left := reads_left - 1) < 0:
            raise GuestError("the guest sent more output than it was asked to keep")
        output = await read(*(span.start + span.size for span in (output.stdout, output.stderr)))
        for kept, more in zip((stdout, stderr), split(output), strict=True):
            kept += more

    del stdout[limit:], stderr[limit:]
    ending = output.exit or ending
    return ending.model_copy(
        update={
            "stdout": bytes(stdout),
            "stderr": bytes(stderr),
            "stdout_truncated": ending.stdout_truncated or _is_partial(stdout, output.stdout),
            "stderr_truncated": ending.stderr_truncated or _is_partial(stderr, output.stderr),
        }
    )


def _is_partial(kept: bytearray, last: Span) -> bool:
    return len(kept) < last.total or not last.complete
