"""A RUN step: one command in the guest, with its output passed on as it comes."""

import posixpath
from collections.abc import Callable

from aenv_broker.errors import BuildFailed
from aenv_broker.models import ExecResult, new_id
from aenv_tasks.catalog import SpawnRequest
from aenv_tasks.collecting import CUT_NOTICE, split
from aenv_tasks.data_port import CHUNK_BYTES, FileRequest, WriteFile
from aenv_workers.builds.copying import make_folder
from aenv_workers.builds.steps import Run
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import GuestLink
from aenv_workers.store.formats import CommandDefaults

_SANDBOX = "build"
_TAIL_BYTES = 4096
_TAIL_LINES = 30


async def run(link: GuestLink, step: Run, log: Callable[[bytes], None]) -> None:
    if step.cwd:
        await make_folder(link, step.cwd, "root")
    for cache in step.caches:
        await make_folder(link, cache, step.user)
    files = GuestFiles(link, "root")
    if step.script:
        await _write_script(files, *step.script)
    result, tail = await _stream(link, step, log)
    if result.exit_code:
        raise BuildFailed(_explain(result, tail))
    if step.script:
        await files.remove(FileRequest(sandbox=_SANDBOX, path=step.script[0].encode()))


async def _write_script(files: GuestFiles, path: str, text: str) -> None:
    await files.make_folders(FileRequest(sandbox=_SANDBOX, path=posixpath.dirname(path).encode()))
    data = text.encode()
    for offset in range(0, len(data), CHUNK_BYTES):
        end = offset + CHUNK_BYTES
        chunk = WriteFile(
            sandbox=_SANDBOX,
            path=path.encode(),
            draft="script",
            offset=offset,
            data=data[offset:end],
            final_mode=0o755 if end >= len(data) else None,
        )
        await files.write(chunk)


async def _stream(
    link: GuestLink, step: Run, log: Callable[[bytes], None]
) -> tuple[ExecResult, bytes]:
    """The build's own timeout is the only one."""
    env = dict(step.proxies + step.env)
    commands = GuestCommands(link, CommandDefaults(shell=(), env=env, user=step.user, cwd=step.cwd))
    request = SpawnRequest(
        sandbox=_SANDBOX, command=list(step.argv), timeout=None, max_output=CHUNK_BYTES
    )
    await commands.spawn(command := new_id("step"), request)
    offsets, tail, at_line_start = [0, 0], b"", True
    while True:
        output = await commands.read(command, offsets[0], offsets[1], until="output")
        for data in filter(None, split(output)):
            log(data)
            tail, at_line_start = (tail + data)[-_TAIL_BYTES:], data.endswith(b"\n")
        spans = output.stdout, output.stderr
        offsets = [span.start + span.size for span in spans]
        if output.exit and all(span.complete and span.exhausted for span in spans):
            if output.exit.truncated:
                log(CUT_NOTICE)
            elif not at_line_start:
                log(b"\n")
            return output.exit, tail


def _explain(result: ExecResult, tail: bytes) -> str:
    cause = f"it ended with exit code {result.exit_code}"
    if result.oom_killed:
        cause += ", after the guest ran out of memory; raise the build's memory_mb"
    lines = tail.decode(errors="replace").splitlines()[-_TAIL_LINES:]
    return "\n".join([f"{cause}. Its last output:" if lines else cause, *lines])
