"""What a declared task does, as the functions that `Fleet.map` would be given."""

import asyncio
import errno
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from aenv_broker.errors import (
    BuildFailed,
    DiskFull,
    FileError,
    InvalidRequest,
    NotFound,
    os_errors_as,
)
from aenv_broker.schema import MAX_SECONDS
from aenv_client.rollouts._supply import SPARE_SECONDS
from aenv_client.rollouts.episodes import Episode, EpisodeResult, Group
from aenv_client.rollouts.grading.grader import Grader, put_files
from aenv_client.rollouts.grading.submission import ROOT
from aenv_client.rollouts.records import EpisodeRecord, Key, Ran
from aenv_client.rollouts.task_file import Declared
from aenv_client.rollouts.tasks import Task, contents
from aenv_client.sandbox import Sandbox

Keep = Callable[[Path, str], Awaitable[str]]
"""Stores a collected file or folder under that name, and says where."""

_COLLECTED_BYTES = 1 << 30
_QUOTED_BYTES = 2000
_OUR_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


@dataclass(frozen=True)
class Acted:
    ran: Ran | None
    files: dict[str, str | None]


def episodes_of(declared: Declared) -> dict[Key, str]:
    """With their digests, in the order of their fork numbers."""
    task = declared.task
    return {
        Key(task.id, name, repeat): digest
        for name, digest in zip(task.variant_names, declared.digests, strict=True)
        for repeat in range(1, task.repeats + 1)
    }


def group_of(declared: Declared, index: int) -> Group[Declared]:
    task = declared.task
    setup = _set_up if task.setup or task.files or task.cwd else None
    seconds = min(task.timeout + SPARE_SECONDS, MAX_SECONDS)  # files take time too
    return Group(declared, index, range(task.episodes), task.spec(), setup, _grader, seconds)


async def act(scratch: Path, keep: Keep, episode: Episode[Declared]) -> Acted:
    task = episode.task.task
    ran = await _act(episode.box, task, episode.fork)
    return Acted(ran, await _collect(episode.box, task.collect, scratch, keep))


def record_of(result: EpisodeResult[Declared, Acted]) -> EpisodeRecord:
    task, acted = result.task.task, result.value
    return result.record(
        key_of(task, result.fork),
        act=acted.ran if acted else None,
        files=acted.files if acted else {},
        metadata=task.metadata,
        digest=result.task.digests[result.fork // task.repeats],
    )


def key_of(task: Task, fork: int) -> Key:
    variant, repeat = divmod(fork, task.repeats)
    return Key(task.id, task.variants[variant].id or str(variant + 1), repeat + 1)


def _grader(declared: Declared) -> Grader | None:
    return declared.task.grader()


async def _set_up(box: Sandbox, declared: Declared) -> None:
    task = declared.task
    await put_files(box, contents(task.files), task.user)
    if task.cwd:
        await box.make_folder(task.cwd, user=task.user)
    if task.setup:
        result = await box.exec(task.setup, timeout=task.timeout, cwd=task.cwd, user=task.user)
        if result.exit_code or result.timed_out:
            how = "timed out" if result.timed_out else f"exited with {result.exit_code}"
            output = (result.stderr or result.stdout)[-_QUOTED_BYTES:].decode(errors="replace")
            raise BuildFailed(f"the set-up {how}: {output.strip()}")


async def _act(box: Sandbox, task: Task, fork: int) -> Ran | None:
    variant = task.variants[fork // task.repeats]
    await put_files(box, contents(variant.files), task.user)
    if not variant.command:
        return None
    key = key_of(task, fork)
    env = {
        "ROLLOUT_TASK": key.task,
        "ROLLOUT_VARIANT": key.variant,
        "ROLLOUT_REPEAT": str(key.repeat),
    }
    return Ran.of(
        await box.exec(
            variant.command,
            timeout=task.timeout,
            cwd=task.cwd,
            user=task.user,
            env=env | variant.env,
        )
    )


async def _collect(
    box: Sandbox, paths: Sequence[str], scratch: Path, keep: Keep
) -> dict[str, str | None]:
    """One that cannot be read does not cost the reward."""
    kept: dict[str, str | None] = {}
    for path in paths:
        with os_errors_as(DiskFull, "the runner cannot keep a file"):
            folder = tempfile.TemporaryDirectory(dir=scratch)
        try:
            copy = Path(folder.name, "copy")
            await box.download(path, copy, user=ROOT, max_bytes=_COLLECTED_BYTES)
            kept[path] = await keep(copy, PurePosixPath(path).name or "root")
        except (NotFound, FileError, InvalidRequest) as error:
            if getattr(error.__cause__, "errno", None) in _OUR_DISK:
                raise DiskFull(f"the runner cannot keep a file: {error}") from error
            kept[path] = None
        finally:
            await asyncio.to_thread(folder.cleanup)
    return kept
