"""The main environment has neither framework, so there mypy takes all of their names on trust."""

import subprocess
import sys

import pytest

from tests.client.integrations.conftest import PROGRAMS
from tests.rigs.paths import CHECKOUT


@pytest.mark.long
@pytest.mark.usefixtures("installed")
def test_the_environments_fit_the_frameworks_own_types(tmp_path):
    python = "--python-executable", PROGRAMS / "python", "--python-version", "3.12"
    python += ("--disable-error-code=import-untyped",)  # it has no stubs for PyYAML
    files = "client/aenv_client/integrations", "examples/harbor_trials.py"
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *python, "--cache-dir", tmp_path, *files],
        cwd=CHECKOUT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
