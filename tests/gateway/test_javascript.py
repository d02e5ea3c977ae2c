"""E2B's JavaScript SDK, which sdk.test.mjs drives through every call."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.rigs import npm, oci
from tests.rigs.registry import running_registry

SUITE = Path(__file__).with_name("sdk.test.mjs")


@pytest.mark.long
def test_every_call_works(sandbox, tmp_path):
    (tmp_path / "node_modules").symlink_to(npm.installed("e2b"))
    with running_registry(tmp_path / "registry") as registry:
        variables = {
            "PATH": npm.PATH,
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
