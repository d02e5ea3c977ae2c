"""The first release, unpacked from the checkout's history, and ready to run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.embedded import Embedded
from tests.rigs.paths import CHECKOUT, RELEASED

COMMIT = "4f4712c0b80c621c1a52a9ed8cc9a0ec8393533c"
SCRIPTS = RELEASED / "scripts"
_PACKAGES = ("broker", "tasks", "workers", "client", "gateway")
_OLDEST = Path(sys.prefix, "" if sys.version_info < (3, 12) else "oldest", "bin")
"""The release starts no guest on Python 3.12 or later."""


class Release:
    """It shares today's dependencies, and the cache of guests' files, which is versioned."""

    def __init__(self, folder):
        if not (_OLDEST / "aenv").exists():
            pytest.skip("the first release needs Python 3.11: scripts/setup.sh --tests installs it")
        git = ["git", "-C", CHECKOUT]
        if subprocess.run([*git, "cat-file", "-e", COMMIT], capture_output=True).returncode:
            pytest.skip(f"the history lacks the first release, {COMMIT[:7]}: git fetch --unshallow")
        archive = subprocess.check_output(
            [*git, "archive", COMMIT, "README.md", "examples", *_PACKAGES]
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        shutil.copy(SCRIPTS / "sitecustomize.py", folder / _PACKAGES[0])
        self.folder = folder
        self.env = {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in _PACKAGES)}

    def stack(self, home):
        stack = Embedded(home, str(_OLDEST / "aenv"))
        stack.env |= self.env
        return stack

    def python(self, script, *arguments, stack=None):
        """Run one of `SCRIPTS`, and return what it printed."""
        env = (stack or self.stack(self.folder / "home")).env
        return output_of(_OLDEST / "python", "-P", SCRIPTS / script, *arguments, env=env)


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=840, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
