"""Which stages a build needs and what each one does. All of it is settled before a VM boots."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aenv_broker.errors import InvalidRequest
from aenv_tasks.catalog import BuildRequest
from aenv_tasks.fields import with_tag
from aenv_workers.boot_files.apt import debian_architecture
from aenv_workers.builds.archives import Context
from aenv_workers.builds.dockerfile.expansion import Expander
from aenv_workers.builds.dockerfile.scope import PROXY_ARGS, Action, Scope
from aenv_workers.builds.dockerfile.syntax import Dockerfile, Instruction, at_line, parse
from aenv_workers.builds.steps import Copy, Run, Step
from aenv_workers.store.formats import CommandDefaults, Image

MAX_STAGES = 100

_STAGE_NAME = re.compile(r"[a-z][a-z0-9_.-]*")
_MACHINE_NAMES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}
_BASELINE_VARIANTS = {"amd64": "v1", "arm64": "v8"}

Resolve = Callable[[str], Awaitable[Image]]


@dataclass(eq=False)
class Stage:
    name: str
    start: Instruction
    base: "Stage | Image"
    disk_bytes: int
    scope: Scope
    actions: list[Action] = field(default_factory=list)
    origins: "dict[str, Stage | Image]" = field(default_factory=dict)
    """What each `--from` names."""


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    """Each comes after those that it needs, so the target is the last."""
    unused_args: list[str]


async def make_plan(request: BuildRequest, context: Context, resolve: Resolve) -> Plan:
    dockerfile = await asyncio.to_thread(parse, request.dockerfile)
    planner = _Planner(request, context, resolve)
    await asyncio.to_thread(planner.outline, dockerfile)
    await planner.plan(planner.target())
    words = (i.text for i in dockerfile.instructions if i.keyword == "ARG")
    declared = {word.partition("=")[0] for text in words for word in text.split()}
    unused = request.args.keys() - declared - PROXY_ARGS - _platform_args().keys()
    return Plan(list(planner.planned.values()), sorted(unused))


@dataclass
class _Outline:
    """A stage as it is written."""

    name: str
    start: Instruction
    base: str
    body: list[Instruction] = field(default_factory=list)


class _Planner:
    _globals: Scope

    def __init__(self, request: BuildRequest, context: Context, resolve: Resolve) -> None:
        self.planned: dict[int, Stage] = {}
        self._request = request
        self._context = context
        self._resolve = resolve
        self._outlines: list[_Outline] = []
        self._numbers: dict[str, int] = {}
        self._begun: set[int] = set()
        self._images: dict[str, Image] = {}

    def outline(self, dockerfile: Dockerfile) -> None:
        given, nothing = self._request.args, CommandDefaults(shell=(), env={}, user="root")
        automatic = {name: given.get(name, value) for name, value in _platform_args().items()}
        self._globals = Scope(Expander(dockerfile.escape), given, {}, nothing, automatic)
        for instruction in dockerfile.instructions:
            with at_line(instruction.line):
                if instruction.keyword == "FROM":
                    self._begin_outline(instruction)
                elif self._outlines:
                    self._outlines[-1].body.append(instruction)
                elif instruction.keyword == "ARG":
                    self._globals.apply(instruction)
                else:
                    raise InvalidRequest(f"{instruction.keyword} cannot come before the first FROM")
        if not self._outlines:
            raise InvalidRequest("the Dockerfile has no FROM")

    def target(self) -> int:
        if not (target := self._request.target):
            return len(self._outlines) - 1
        if target.lower() not in self._numbers:
            known = ", ".join(self._numbers) or "none"
            raise InvalidRequest(f"the Dockerfile has no stage {target!r}; it names {known}")
        return self._numbers[target.lower()]

    async def plan(self, number: int) -> Stage:
        if number not in self.planned:
            self._begun.add(number)
            stage = await self._begin_stage(number)
            for instruction in self._outlines[number].body:
                with at_line(instruction.line):
                    action = await asyncio.to_thread(stage.scope.apply, instruction)
                stage.actions.append(action)
                for origin, patterns in _inputs_of(action.step):
                    if origin:
                        stage.origins[origin] = await self._origin(origin, instruction)
                    else:
                        with at_line(instruction.line):
                            await self._context.require(patterns)
            self.planned[number] = stage
        return self.planned[number]

    def _begin_outline(self, start: Instruction) -> None:
        if (number := len(self._outlines)) == MAX_STAGES:
            raise InvalidRequest(f"there are more than {MAX_STAGES} stages")
        match start.text.split():
            case [base]:
                name = f"stage-{number}"
            case [base, word, written] if word.upper() == "AS":
                if not _STAGE_NAME.fullmatch(name := written.lower()):
                    raise InvalidRequest(f"{written!r} cannot name a stage: start with a letter")
                if self._numbers.setdefault(name, number) != number:
                    raise InvalidRequest(f"two stages are called {name!r}")
            case _:
                raise InvalidRequest("write FROM IMAGE or FROM IMAGE AS NAME")
        self._outlines.append(_Outline(name, start, base))

    async def _begin_stage(self, number: int) -> Stage:
        outline = self._outlines[number]
        with at_line(outline.start.line):
            if platform := self._globals.flags(outline.start).get("platform"):
                _require_ours(platform)
            if not (name := self._globals.expand(outline.base)):
                raise InvalidRequest(f"{outline.base} is empty: give its ARG a value before FROM")

        base: Stage | Image
        if (earlier := self._numbers.get(name.lower(), number)) < number:
            base = await self._needed_stage(earlier, outline.start)
            scope, disk_bytes = base.scope.inherited(), base.disk_bytes
        else:
            base, outer = await self._image(name, outline.start), self._globals
            scope = Scope(outer.expander, outer.given, outer.args, base.defaults)
            scope.program, scope.knows_entrypoint = (
                base.program or scope.program,
                bool(base.program),
            )
            disk_bytes = (self._request.disk_mb or 0) << 20 or base.disk_bytes
            if disk_bytes < base.filesystem.size:
                with at_line(outline.start.line):
                    least = -(-base.filesystem.size >> 20)
                    raise InvalidRequest(
                        f"{name} needs a disk of at least {least} MiB, not {disk_bytes >> 20}"
                    )
        return Stage(outline.name, outline.start, base, disk_bytes, scope)

    async def _origin(self, name: str, instruction: Instruction) -> Stage | Image:
        number = int(name) if re.fullmatch("[0-9]{1,9}", name) else self._numbers.get(name.lower())
        if number is None:
            return await self._image(name, instruction)
        return await self._needed_stage(number, instruction)

    async def _needed_stage(self, number: int, instruction: Instruction) -> Stage:
        with at_line(instruction.line):
            if number >= len(self._outlines):
                raise InvalidRequest(f"there is no stage {number}; they count from 0")
            if number in self._begun and number not in self.planned:
                raise InvalidRequest(f"the stage {self._outlines[number].name} depends on itself")
        return await self.plan(number)

    async def _image(self, name: str, instruction: Instruction) -> Image:
        if name not in self._images:
            with at_line(instruction.line):
                self._images[name] = await self._resolve(
                    self._request.images.get(with_tag(name), name)
                )
        return self._images[name]


def _inputs_of(step: Step | None) -> list[tuple[str, tuple[str, ...]]]:
    """Each stage, image or context that it reads, and what of that."""
    if isinstance(step, Copy):
        return [(step.origin, step.patterns)]
    binds = step.binds if isinstance(step, Run) else ()
    return [(bind.origin, (bind.source,)) for bind in binds if bind.source]


def _platform_args() -> dict[str, str]:
    architecture = debian_architecture()  # for the processors that guests run on, OCI's name too
    values = {
        "PLATFORM": f"linux/{architecture}",
        "OS": "linux",
        "ARCH": architecture,
        "VARIANT": "",
    }
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}


def _require_ours(platform: str) -> None:
    ours = debian_architecture()
    architecture, _, variant = platform.lower().removeprefix("linux/").partition("/")
    architecture = _MACHINE_NAMES.get(architecture, architecture)
    if architecture not in (ours, "linux") or variant not in ("", _BASELINE_VARIANTS[ours]):
        raise InvalidRequest(f"this node builds for linux/{ours}, not for {platform}")
