"""Gathering a command's result from reads of its output. Nodes and clients both do it."""

from collections.abc import Awaitable, Callable

from aenv_broker.errors import GuestError
from aenv_broker.models import ExecResult
from aenv_tasks.data_port import CHUNK_BYTES, Output

Read = Callable[[int, int], Awaitable[Output]]
"""Waits a while for the exit, then reads from these offsets of stdout and stderr."""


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
    return ending.model_copy(
        update={
            "stdout": bytes(stdout),
            "stderr": bytes(stderr),
            "stdout_truncated": len(stdout) < output.stdout.total or not output.stdout.complete,
            "stderr_truncated": len(stderr) < output.stderr.total or not output.stderr.complete,
        }
    )
