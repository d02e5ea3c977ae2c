"""Running declared tasks, as episodes of the same kind that `Fleet.map` runs."""

import asyncio
import errno
import shutil
from collections.abc import AsyncIterator, Collection, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.errors import (
    AenvError,
    BuildFailed,
    FileError,
    InvalidRequest,
    NodeUnavailable,
    NotFound,
)
from aenv_broker.models import ExecResult
from aenv_broker.schema import MAX_SECONDS
from aenv_client.rollouts._supply import SPARE_SECONDS, Supply
from aenv_client.rollouts.episodes import Episode, EpisodeResult, Failure, Group
from aenv_client.rollouts.grading.grader import Grader, put_files
from aenv_client.rollouts.grading.submission import ROOT
from aenv_client.rollouts.map import Rollouts
from aenv_client.rollouts.result_file import Key, Problem, Ran, Record, folder_for
from aenv_client.rollouts.task_file import Declared
from aenv_client.rollouts.tasks import Task, contents
from aenv_client.sandbox import Sandbox

_KEPT_OUTPUT_BYTES = 16 << 10
_COLLECTED_BYTES = 1 << 30
_QUOTED_BYTES = 2000
_OUR_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


@dataclass(frozen=True)
class _Acted:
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


def run_declared(
    supply: Supply, tasks: Sequence[Declared], done: Collection[Key], out: Path
) -> Generator[Record, None, None]:
    """Collected files go to a folder beside `out`."""

    async def groups() -> AsyncIterator[Group[Declared]]:
        for index, declared in enumerate(tasks):
            task = declared.task
            if forks := [n for n, key in enumerate(episodes_of(declared)) if key not in done]:
                setup = _set_up if task.setup or task.files or task.cwd else None
                seconds = min(task.timeout + SPARE_SECONDS, MAX_SECONDS)  # files take time too
                yield Group(declared, index, forks, task.spec(), setup, _grader, seconds)

    async def act(episode: Episode[Declared]) -> _Acted:
        task = episode.task.task
        ran = await _act(episode.box, task, episode.fork)
        folder = folder_for(out, _key(task, episode.fork))
        return _Acted(ran, await _collect(episode.box, task.collect, out.parent, folder))

    if not supply.fleet.nodes().get():  # rather than wait in silence for a first node
        raise NodeUnavailable("no node is running")
    with Rollouts[Declared, _Acted](supply, groups(), act) as results:
        yield from map(_record, results)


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
    key = _key(task, fork)
    env = {
        "ROLLOUT_TASK": key.task,
        "ROLLOUT_VARIANT": key.variant,
        "ROLLOUT_REPEAT": str(key.repeat),
    }
    return _ran(
        await box.exec(
            variant.command,
            timeout=task.timeout,
            cwd=task.cwd,
            user=task.user,
            env=env | variant.env,
        )
    )


async def _collect(
    box: Sandbox, paths: Sequence[str], base: Path, folder: Path
) -> dict[str, str | None]:
    """Where each went, relative to `base`. One that cannot be read does not cost the reward."""
    await asyncio.to_thread(shutil.rmtree, base / folder, ignore_errors=True)  # an earlier try's
    copies: dict[str, str | None] = {}
    for path in paths:
        copy = folder / path.lstrip("/")
        try:
            await box.download(path, base / copy, user=ROOT, max_bytes=_COLLECTED_BYTES)
            copies[path] = copy.as_posix()
        except (NotFound, FileError, InvalidRequest) as error:
            if getattr(error.__cause__, "errno", None) in _OUR_DISK:
                raise
            copies[path] = None
    return copies


def _key(task: Task, fork: int) -> Key:
    variant, repeat = divmod(fork, task.repeats)
    return Key(task.id, task.variant_names[variant], repeat + 1)


def _record(result: EpisodeResult[Declared, _Acted]) -> Record:
    task, acted, grade = result.task.task, result.value, result.grade
    return Record(
        **_key(task, result.fork)._asdict(),
        reward=result.reward,
        error=_problem(result.failure) if result.failure else None,
        act=acted.ran if acted else None,
        grade=_ran(grade.result) if grade and grade.result else None,
        tests={_encodable(test): outcome for test, outcome in grade.tests.items()} if grade else {},
        reason=_encodable(grade.reason) if grade and grade.reason else None,
        refused=tuple(map(_encodable, grade.refused if grade else ())),
        ignored=tuple(map(_encodable, grade.ignored if grade else ())),
        files=acted.files if acted else {},
        retried=tuple(_problem(failure).code for failure in result.retried),
        seconds=round(result.seconds, 3),
        metadata=task.metadata,
        digest=result.task.digests[result.fork // task.repeats],
    )


def _problem(failure: Failure) -> Problem:
    error = failure.error
    code = error.code if isinstance(error, AenvError) else type(error).__name__
    message = _encodable(str(error))
    return Problem(blame=failure.blame, stage=failure.stage, code=code, message=message)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _ran(result: ExecResult) -> Ran:
    longest = max(len(result.stdout), len(result.stderr))
    return Ran(
        exit_code=result.exit_code,
        timed_out=result.timed_out,
        oom_killed=result.oom_killed,
        seconds=round(result.duration, 3),
        stdout=result.stdout[-_KEPT_OUTPUT_BYTES:].decode(errors="replace"),
        stderr=result.stderr[-_KEPT_OUTPUT_BYTES:].decode(errors="replace"),
        truncated=result.truncated or longest > _KEPT_OUTPUT_BYTES,
    )
