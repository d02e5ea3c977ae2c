"""Node, and npm's packages, which are cached."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from aenv_broker.home import cache_from_environment

PATH = os.pathsep.join([f"{sys.prefix}/node/bin", os.environ["PATH"]])


def installed(package):
    """A node_modules with the newest version that this Node can run."""
    if not shutil.which("npm", path=PATH):
        pytest.skip("it needs Node and npm")
    folder = cache_from_environment() / f"{re.sub('[@/]', '-', package).strip('-')}-for-tests"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            quietly = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
            install = ["npm", "install", "--prefix", draft, *quietly, package]
            subprocess.run(install, env=os.environ | {"PATH": PATH}, check=True, timeout=600)
            draft.rename(folder)
    return folder / "node_modules"
