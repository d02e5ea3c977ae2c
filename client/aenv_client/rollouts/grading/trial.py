"""One run of the grading command in a fresh sandbox, on an agent's work or on none."""

import asyncio
import io
import os
import posixpath
import shlex
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field

from aenv_broker.errors import FileError, GuestError, InvalidRequest, NotFound, UnknownUser
from aenv_broker.models import ExecResult
from aenv_client.files._transfer import Tally, for_each
from aenv_client.rollouts.grading.evidence import Evidence
from aenv_client.rollouts.grading.grader import Grader, put_files, scope_of
from aenv_client.rollouts.grading.hidden_tests import HiddenTests
from aenv_client.rollouts.grading.monitor import plan
from aenv_client.rollouts.grading.pythons import CACHE, Pythons
from aenv_client.rollouts.grading.runner_files import runner_files
from aenv_client.rollouts.grading.submission import ROOT, Submission
from aenv_client.sandbox import Sandbox
from aenv_tasks.catalog import MAX_OUTPUT_BYTES

_MAX_EVIDENCE_BYTES = 64 << 20
_COPY_PATHS = f"""for path; do
  mkdir -p "{plan.WORK}${{path%/*}}" || exit
  [ ! -e "$path" ] || cp -aH "$path" "{plan.WORK}$path" || exit
done"""
_CLOSE_HIDDEN = f'chown -hR {plan.NOBODY}:{plan.NOBODY} {plan.WORK} && chmod -R go= {plan.LOG} "$@"'


@dataclass(frozen=True)
class Trial:
    result: ExecResult
    evidence: Evidence
    refused: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    delayed_seconds: float = 0
    """If it timed out: for how much of that time the host kept it waiting."""


@dataclass
class Trials:
    """What the trials of one grader on one set-up have in common."""

    grader: Grader
    hidden: HiddenTests
    pythons: Pythons | None = None
    makes_environments: bool = False
    """Whether the command runs pytest in a Python that the set-up does not have."""
    command: str = field(init=False)
    _learning: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __post_init__(self) -> None:
        command = self.grader.command
        self.command = command if isinstance(command, str) else shlex.join(command)

    async def run(
        self, fresh: Sandbox, work: Submission | None, only: frozenset[str] | None, seconds: float
    ) -> Trial:
        """With `only`, pytest's other tests are listed and not run."""
        grader, ignored = self.grader, set[str]()
        pythons = await self._learn_pythons(fresh)
        if grader.isolate and not pythons.site_folders:
            raise InvalidRequest("isolate needs Python and `find` in the set-up")
        if work:
            ignored = await runner_files(
                work, self.command, self.hidden, lambda path: fresh.read_file(path, user=ROOT)
            )
            work = work.without(ignored)
        await self._place(fresh, work)
        if pythons.site_folders:
            written = {e.path for e in work.changes.written if not e.is_folder} if work else set()
            told = self.plan(written, work.trusted.entries.keys() if work else set(), only)
            await _write_all(fresh, pythons.files(told))
        if grader.isolate:
            await _as_root(fresh, _CLOSE_HIDDEN, plan.LATE_OUTPUT, *scope_of(grader).hidden)

        before = await fresh.usage()
        result = await self._execute(fresh, pythons, work, seconds)
        after = await fresh.usage() if result.timed_out else before
        return Trial(
            result,
            await self._evidence(fresh, pythons),
            refused=tuple(work.changes.refused if work else ()),
            ignored=tuple(sorted(filter(_is_worth_naming, ignored))),
            delayed_seconds=after.delayed_seconds - before.delayed_seconds,
        )

    async def _learn_pythons(self, untouched: Sandbox) -> Pythons:
        """Bytecode is made for the second trial, as a single one would gain nothing by it."""
        async with self._learning:
            if not self.pythons:
                self.pythons = await Pythons.of(untouched)
            elif self.pythons.site_folders and self.pythons.bytecode is None:
                self.pythons = await self.pythons.with_bytecode(untouched, self.grader.env)
            return self.pythons

    async def _place(self, fresh: Sandbox, work: Submission | None) -> None:
        grader = self.grader
        if grader.isolate:
            await _as_root(fresh, _COPY_PATHS, *scope_of(grader).roots)
        if work:
            await work.apply(fresh, under=plan.WORK if grader.isolate else "")
        await put_files(fresh, grader.files, ROOT)
        for report in await self._reports(fresh):
            await fresh.remove(report, user=ROOT)

    def plan(
        self, written: Set[str], existing: Set[str], only: frozenset[str] | None
    ) -> dict[str, object]:
        """The variables of `monitor.plan`."""
        scope = scope_of(self.grader)
        written = frozenset(() if self.grader.isolate else written)
        added = written.difference(scope.paths, existing)
        return {
            "tops": [*scope.roots, *scope.hidden],
            "roots": frozenset(scope.roots),
            "hidden": self.hidden.files,
            "written": written,
            "added": added,
            "added_modules": frozenset(map(_module_name, added)),
            "isolate": tuple(self.grader.isolate),
            "only": only,
            "reads_last_line": self.grader.reward == "last_line",
        }

    async def _execute(
        self, fresh: Sandbox, pythons: Pythons, work: Submission | None, seconds: float
    ) -> ExecResult:
        grader, env = self.grader, self.grader.env or {}
        try:
            return await fresh.exec(
                grader.command,
                timeout=seconds,
                cwd=grader.cwd,
                env=pythons.reaching_new_ones(env) if self.makes_environments else env,
                user=ROOT if grader.isolate else grader.user,
                max_output=MAX_OUTPUT_BYTES,
            )
        except InvalidRequest as error:
            # Or deleting the working folder would be a way out of a bad score.
            if not isinstance(error, UnknownUser) and work and work.touches(grader.cwd):
                raise GuestError(f"after the agent's changes, {error}") from error
            raise

    async def _evidence(self, fresh: Sandbox, pythons: Pythons) -> Evidence:
        evidence, tally = Evidence(), Tally(limit=_MAX_EVIDENCE_BYTES)

        async def read(path: str) -> bytes:
            content = await fresh.read_file(path, user=ROOT, max_bytes=_MAX_EVIDENCE_BYTES)
            tally(len(content))
            return content

        try:
            if pythons.site_folders:
                evidence.add_log(await read(plan.LOG))
                if self.grader.reward == "last_line" and await read(plan.LATE_OUTPUT):
                    evidence.add_late_output()
            if self.grader.junit:
                evidence.add_junit([await read(report) for report in await self._reports(fresh)])
        except (FileError, NotFound) as error:
            raise GuestError(f"the record of the tests cannot be read: {error}") from error
        return evidence

    async def _reports(self, fresh: Sandbox) -> list[str]:
        if junit := self.grader.junit:
            with suppress(NotFound, FileError):
                if not (await fresh.stat(junit, user=ROOT)).is_folder:
                    return [junit]
                found = await fresh.list_files(junit, depth=8, user=ROOT)
                return [entry.path for entry in found if entry.name.endswith(".xml")]
        return []


async def _write_all(fresh: Sandbox, files: list[tuple[str, bytes, int]]) -> None:
    remote = fresh._files(ROOT)

    async def write(file: tuple[str, bytes, int]) -> None:
        path, content, mode = file
        await remote.write(os.fsencode(path), io.BytesIO(content), mode, Tally())

    try:
        await fresh.make_folder(CACHE, user=ROOT)
        await fresh._session.run(for_each(files, write))
    except (FileError, NotFound) as error:
        raise GuestError(f"the agent's changes leave no place for the monitor: {error}") from error


async def _as_root(fresh: Sandbox, script: str, *arguments: str) -> None:
    done = await fresh.exec(["/bin/sh", "-c", script, "sh", *arguments], user=ROOT, cwd="/")
    if done.exit_code:
        said = done.stderr[-500:].decode(errors="replace").strip()
        raise InvalidRequest(f"isolate needs sh, cp and room for a copy of `paths`: {said}")


def _module_name(path: str) -> str:
    folder, name = posixpath.split(path)
    stem = name.partition(".")[0]
    return posixpath.basename(folder) if stem == "__init__" else stem


def _is_worth_naming(path: str) -> bool:
    return {"__pycache__", ".pytest_cache"}.isdisjoint(path.split("/"))
