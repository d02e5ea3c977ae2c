"""The grader's monitor in this host's own Python and pytest, which start far sooner than a guest's.

Paths that begin with /repo, /tests or the monitor's folder are moved into a temporary one.
"""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from aenv_client import ExecResult, Grader
from aenv_client.rollouts.grading.evidence import Evidence
from aenv_client.rollouts.grading.judge import Judge
from aenv_client.rollouts.grading.monitor import plan
from aenv_client.rollouts.grading.pythons import Pythons
from aenv_client.rollouts.grading.trial import Trial


class Monitored:
    def __init__(self, folder, python=sys.executable):
        self.top = folder / "guest"
        self.python = Path(python)
        self.untouched_runs = 0

    def grade(self, hidden, before, after, command="python -m pytest -q /tests", **options):
        """`before` and `after` are the set-up's files and the agent's changes, under /repo."""
        self._before = before
        files = {self._moved(path): self._moved(text).encode() for path, text in hidden.items()}
        repo = self._moved("/repo")
        judge = Judge(Grader(self._moved(command), paths=[repo], cwd=repo, files=files, **options))
        self._trials, judge._trials.run = judge._trials, self._run
        work = SimpleNamespace(files=after, trusted=SimpleNamespace(entries={}))
        work.agents = SimpleNamespace(entries=before | after)
        work.only_edits_code = all(name.endswith(".py") for name in after)
        return asyncio.run(judge.grade(work, lambda _: nullcontext()))

    async def _run(self, _, work, only, seconds):
        grader, after = self._trials.grader, work.files if work else {}
        self.untouched_runs += not work
        shutil.rmtree(self.top, ignore_errors=True)
        (repo := self.top / "repo").mkdir(parents=True)
        copy = Path(self._moved(plan.WORK) + str(repo))
        for folder, files in ((repo, self._before), *self._work(repo, copy, after)):
            for name, text in files.items():
                _write(folder / name, self._moved(text).encode(), 0o644)
        for path, content in grader.files.items():
            _write(Path(path), content, 0o600)
        written, existing = ({str(repo / name) for name in each} for each in (after, self._before))
        for path, content, mode in Pythons((), "").files(
            self._trials.plan(written, existing, only)
        ):
            moved = self._moved(content.decode()).encode() if path.endswith(".py") else content
            _write(Path(self._moved(path)), moved, mode & 0o644)

        env = {
            "PATH": f"{self.python.parent}:{os.defpath}",
            "PYTHONPATH": self._moved(f"{plan.FOLDER}/lib"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        done = await asyncio.to_thread(
            subprocess.run,
            ["/bin/sh", "-c", grader.command],
            cwd=repo,
            env=env,
            capture_output=True,
            timeout=seconds,
        )
        (evidence := Evidence()).add_log(Path(self._moved(plan.LOG)).read_bytes())
        if Path(self._moved(plan.LATE_OUTPUT)).read_bytes():
            evidence.add_late_output()
        result = ExecResult(exit_code=done.returncode, stdout=done.stdout, stderr=done.stderr)
        return Trial(result, evidence)

    def _work(self, repo, copy, after):
        if not self._trials.grader.isolate:
            return [(repo, after)]
        copy.mkdir(parents=True)
        return [(copy, self._before | after)]

    def _moved(self, text):
        return re.sub(rf"(?<![\w.])(?=/repo\b|/tests\b|{plan.FOLDER})", str(self.top), text)


def _write(path, content, mode):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)
