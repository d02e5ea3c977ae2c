"""Harbor and mini-swe-agent run in a Python of their own, in a namespace with no route out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.networked import networked_node
from tests.rigs.paths import CHECKOUT

PROGRAMS = Path(sys.prefix, "integrations", "bin")
SOURCES = (
    Path(__file__).with_name("drivers"),
    *(CHECKOUT / name for name in ("broker", "client", "tasks")),
)
SWITCHES = {
    "HARBOR_TELEMETRY": "off",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
}


class Frameworks:
    def __init__(self, target, home):
        self.target = target
        self.fleet = target.fleet
        self.home = home
        self.env = SWITCHES | {
            "PATH": f"{Path(sys.prefix, 'compose', 'bin')}:{os.environ['PATH']}",
            "HOME": str(home),
            "PYTHONPATH": ":".join(map(str, SOURCES)),
            "HOSTS_LOG": str(home / "hosts"),
            "AENV_REDIS_URL": target.redis_url,
            "NODE_FOLDER": str(target.node_folder),
            "MSWEA_CONFIGURED": "true",
            "MSWEA_SILENT_STARTUP": "1",
            "COLUMNS": "200",
        }

    def run(self, program, *arguments, env=None, stdin="", status=0):
        done = subprocess.run(
            [PROGRAMS / program, *map(str, arguments)],
            env=self.env | (env or {}),
            cwd=self.home,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=840,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Exception ignored" not in done.stderr, done.stderr
        assert set((self.home / "hosts").read_text().split()) == {"127.0.0.1"}
        return done

    def example(self, name):
        return self.run("python", CHECKOUT / "examples" / name).stdout.splitlines()


@pytest.fixture(scope="package")
def installed():
    if not PROGRAMS.exists():
        pytest.skip("scripts/setup.sh --tests installs Harbor and mini-swe-agent")


@pytest.fixture(scope="package")
def frameworks(installed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("integrations")
    node = {"labels": {"pool": "evals"}}
    with networked_node("qemu", folder, network={"pool_size": 2}, node=node) as target:
        yield Frameworks(target, folder)
