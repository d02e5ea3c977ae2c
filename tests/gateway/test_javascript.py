"""E2B's JavaScript SDK, which sdk.test.mjs drives through every call."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from aenv_broker.home import cache_from_environment
from tests.rigs import oci
from tests.rigs.registry import running_registry

SUITE = Path(__file__).with_name("sdk.test.mjs")
PATH = os.pathsep.join([f"{sys.prefix}/node/bin", os.environ["PATH"]])


@pytest.fixture(scope="module")
def installed():
    """A folder with the newest `e2b` that this Node can run."""
    if not shutil.which("npm", path=PATH):
        pytest.skip("it needs Node and npm")
    folder = cache_from_environment() / "e2b-for-tests"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            quietly = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
            install = ["npm", "install", "--prefix", draft, *quietly, "e2b"]
            subprocess.run(install, env=os.environ | {"PATH": PATH}, check=True, timeout=600)
            draft.rename(folder)
    return folder


@pytest.mark.long
def test_every_call_works(installed, sandbox, tmp_path):
    (tmp_path / "node_modules").symlink_to(installed / "node_modules")
    with running_registry(tmp_path / "registry") as registry:
        variables = {
            "PATH": PATH,
            "SANDBOX": sandbox.sandbox_id,
            "IMAGE": registry.push("small:1", oci.busybox_image()),
        }
        done = subprocess.run(
            ["node", "--test-reporter=tap", shutil.copy(SUITE, tmp_path)],
            env=os.environ | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=850,
        )
    print(done.stdout, done.stderr)
    written = len(re.findall(r"^test\(", SUITE.read_text(), re.MULTILINE))
    assert done.returncode == 0
    assert f"# pass {written}\n" in done.stdout
