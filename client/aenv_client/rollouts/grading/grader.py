"""How to judge an agent's work, and what comes of it."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal, get_args

from aenv_broker.errors import InvalidRequest, NotFound
from aenv_broker.models import ExecResult
from aenv_client.rollouts.grading.trees import Scope, guest_path
from aenv_client.sandbox import Sandbox
from aenv_tasks.catalog import ExecRequest

Content = str | bytes | os.PathLike[str]
"""Text or bytes, or the path of a file or folder on this machine."""
Outcome = Literal["passed", "failed", "error", "skipped", "missing"]
"""`missing` is a test that should have run, and was not seen to."""
RewardName = Literal["exit_code", "fraction", "last_line"]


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
    reward: RewardName | Callable[[ExecResult], float] = "exit_code"
    """All or nothing, the share of tests that pass, the number printed last, or your reading."""
    reward_range: tuple[float, float] = (0, 1)
    """The lowest and the highest reward."""
    must_pass: Sequence[str] = ()
    """The tests that count, if not all."""
    junit: str | None = None
    """Where the command writes JUnit XML: a file, or a folder of them."""
    isolate: Sequence[str] = ()
    """Python modules of the agent's, to run where they can touch neither tests nor runner."""
    timeout: float = 600
    cwd: str | None = None
    env: Mapping[str, str] | None = None
    user: str | None = None
    max_bytes: int = 256 << 20
    """Of the files that the agent changed."""
    max_entries: int = 100_000
    """Of what each of `paths` holds."""

    def __post_init__(self) -> None:
        for name in ("paths", "exclude", "must_pass", "isolate"):
            words = getattr(self, name)
            if isinstance(words, str) or not all(isinstance(word, str) for word in words):
                raise InvalidRequest(f"{name} must be a list of strings")
        if self.reward not in get_args(RewardName) and not callable(self.reward):
            raise InvalidRequest(f"reward must be a function, or one of {get_args(RewardName)}")
        if not _is_range(self.reward_range):
            raise InvalidRequest("reward_range must be two finite numbers, the lower first")
        for module in self.isolate:
            if not all(map(str.isidentifier, module.split("."))) or module.endswith(".py"):
                raise InvalidRequest(f"isolate takes names as `import` does, not {module!r}")
        if self.isolate and (self.user or "0").partition(":")[0] not in ("root", "0"):
            raise InvalidRequest("with isolate the tests run as root, so leave user out")
        if self.isolate and not self.paths:
            raise InvalidRequest("isolate needs the paths that hold the modules")
        if self.junit is not None:
            guest_path(self.junit)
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

    @property
    def lowest(self) -> float:
        return float(self.reward_range[0])

    @property
    def highest(self) -> float:
        return float(self.reward_range[1])


@dataclass(frozen=True)
class Grade:
    reward: float
    result: ExecResult | None
    """Of the grading command. None if the guest's failure kept it from ending."""
    refused: tuple[str, ...] = ()
    """What the agent made in `paths` that was not safe to copy."""
    _: KW_ONLY
    ignored: tuple[str, ...] = ()
    """The agent's changes to the tests and their runner, which did not count."""
    tests: Mapping[str, Outcome] = field(default_factory=dict)
    reason: str | None = None
    """Why the reward is the lowest, if the command alone would have given more."""
    error: BaseException | None = None
    """The guest's failure, for which the reward is the lowest."""


def scope_of(grader: Grader) -> Scope:
    return Scope(
        paths=[guest_path(path) for path in grader.paths],
        hidden=[guest_path(path) for path in grader.files],
        exclude=grader.exclude,
        max_entries=grader.max_entries,
        max_bytes=grader.max_bytes,
    )


async def put_files(box: Sandbox, files: Mapping[str, Content], user: str | None) -> None:
    for path, content in files.items():
        if isinstance(content, str | bytes):
            await box.write_file(path, content, user=user)
        else:
            await box.upload(content, path, user=user)


def _is_range(bounds: object) -> bool:
    match bounds:
        case (int() | float() as lowest, int() | float() as highest):
            return -math.inf < lowest < highest < math.inf
    return False
