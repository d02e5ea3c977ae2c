"""Grading in a sandbox that the agent has never touched."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal

from aenv_broker.errors import GuestError, InvalidRequest, NotFound, UnknownUser
from aenv_broker.models import ExecResult
from aenv_client._sandbox import Sandbox
from aenv_client.rollouts._submission import ROOT, Submission
from aenv_client.rollouts._trees import Scope, guest_path
from aenv_tasks.requests import MAX_OUTPUT_BYTES, ExecRequest

Content = str | bytes | os.PathLike[str]
"""Text or bytes, or the path of a file or folder on this machine."""


@dataclass(frozen=True)
class Grader:
    """How to judge an agent's work. Raises `InvalidRequest` if it is malformed."""

    command: str | Sequence[str]
    _: KW_ONLY
    paths: Sequence[str]
    """The files and folders that the agent may change. Nothing else of its work is seen."""
    exclude: Sequence[str] = ()
    """Shell patterns for what is in `paths`, but whose changes are ignored."""
    files: Mapping[str, Content] = field(default_factory=dict)
    """Hidden tests, by their path in the guest. The agent's changes there are ignored too."""
    reward: Literal["exit_code", "last_line"] | Callable[[ExecResult], float] = "exit_code"
    """1 for success and 0 for failure, the number that it prints last, or your own reading."""
    timeout: float = 600
    cwd: str | None = None
    env: Mapping[str, str] | None = None
    user: str | None = None
    max_bytes: int = 256 << 20
    """Of the files that the agent changed."""
    max_entries: int = 100_000
    """Of what each of `paths` holds."""

    def __post_init__(self) -> None:
        if isinstance(self.paths, str) or isinstance(self.exclude, str):
            raise InvalidRequest("paths and exclude must be lists, not strings")
        if self.reward not in ("exit_code", "last_line") and not callable(self.reward):
            raise InvalidRequest('reward must be "exit_code", "last_line" or a function')
        if min(self.max_bytes, self.max_entries) < 1:
            raise InvalidRequest("max_bytes and max_entries must be at least 1")
        for content in self.files.values():
            if isinstance(content, os.PathLike) and not Path(content).exists():
                raise NotFound(f"there is no file or folder {os.fspath(content)}")
            if isinstance(content, str) and os.path.exists(content):  # noqa: PTH110
                # Taken as text, it would leave out the tests and give every episode a 0.
                raise InvalidRequest(f"{content!r} names a file here: pass a Path, or bytes")
        scope_of(self)
        options = {"timeout": self.timeout, "cwd": self.cwd, "user": self.user}
        ExecRequest.checked(sandbox="any", command=self.command, env=self.env or {}, **options)


@dataclass(frozen=True)
class Grade:
    reward: float
    result: ExecResult
    """Of the grading command."""
    refused: tuple[str, ...] = ()
    """What the agent made in `paths` that was not safe to copy."""


def scope_of(grader: Grader) -> Scope:
    return Scope(
        paths=[guest_path(path) for path in grader.paths],
        hidden=[guest_path(path) for path in grader.files],
        exclude=grader.exclude,
        max_entries=grader.max_entries,
        max_bytes=grader.max_bytes,
    )


async def judge(fresh: Sandbox, grader: Grader, submission: Submission) -> Grade:
    await submission.apply(fresh)
    await put_files(fresh, grader.files, ROOT)
    try:
        result = await fresh.exec(
            grader.command,
            timeout=grader.timeout,
            cwd=grader.cwd,
            env=grader.env,
            user=grader.user,
            max_output=MAX_OUTPUT_BYTES,
        )
    except InvalidRequest as error:
        # Or deleting the working folder would be a way out of a bad score.
        if not isinstance(error, UnknownUser) and submission.touches(grader.cwd):
            raise GuestError(f"after the agent's changes, {error}") from error
        raise
    return Grade(await asyncio.to_thread(_reward, grader, result), result, submission.refused)


async def put_files(box: Sandbox, files: Mapping[str, Content], user: str | None) -> None:
    for path, content in files.items():
        if isinstance(content, str | bytes):
            await box.write_file(path, content, user=user)
        else:
            await box.upload(content, path, user=user)


def _reward(grader: Grader, result: ExecResult) -> float:
    if callable(grader.reward):
        if not math.isfinite(reward := float(grader.reward(result))):
            raise InvalidRequest(f"the reward function returned {reward}")
        return reward
    if grader.reward == "exit_code" or result.timed_out:
        return float(result.exit_code == 0 and not result.timed_out)
    if result.stdout_truncated:  # or the agent's code could choose which line comes last
        raise GuestError(f"the grading command printed more than {MAX_OUTPUT_BYTES} bytes")
    last_line = result.stdout.rstrip().rpartition(b"\n")[2]
    try:
        reward = float(last_line)
    except ValueError:
        reward = math.nan
    if not math.isfinite(reward):
        raise GuestError(
            f"the grading command exited with {result.exit_code}, and its last line is not a "
            f"number: {last_line[-200:]!r}; its stderr ends {result.stderr[-500:]!r}"
        )
    return reward
