"""The recipes in docs/frameworks.md, each in its package's own environment, over TLS."""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from aenv_broker.home import cache_from_environment
from aenv_client import Fleet
from aenv_workers.system.build_cache import build_once
from aenv_workers.system.sockets import claim_port
from tests.docs.test_examples import examples
from tests.gateway.scripted_model import scripted_model
from tests.rigs import head_start
from tests.rigs.embedded import Embedded
from tests.rigs.gateways import DOMAIN, sdk_environment
from tests.rigs.paths import CHECKOUT

pytestmark = pytest.mark.long

PAGE = CHECKOUT / "docs/frameworks.md"
PROGRAMS = Path(__file__).with_name("programs")
DOCKERFILE = """
FROM base
COPY . /wheels
ENV UV_FIND_LINKS=/wheels UV_DEFAULT_INDEX=file:///wheels/index UV_PYTHON_DOWNLOADS=never
COPY --chmod=755 bin/uv /usr/local/bin/uv
"""


@pytest.fixture(scope="module")
def e2b_environment():
    """Each program gets its variables from `aenv env`."""


@pytest.fixture(scope="module")
def from_page():
    """The block with those words, and with a free port in place of 9000."""
    with ExitStack() as held:
        port = claim_port(0, held)

    def from_page(language, words):
        (text,) = (each.text for each in examples(language, [PAGE]) if words in each.text)
        return text.replace("9000", str(port))

    return from_page


@pytest.fixture(scope="module")
def stack(tmp_path_factory, certificates, from_page):
    home = head_start.give_to_home(tmp_path_factory.mktemp("frameworks") / "home")
    with Embedded(home).running(
        gateway={"port": 0, "base_template": "base", **certificates.settings},
        node={"vmm": "qemu", "default_resources": {"memory_mb": 256}},
        stack={"redis_port": 0, "flower_enabled": False},
        **yaml.safe_load(from_page("yaml", "tunnels")),
    ) as stack:
        yield stack


@pytest.fixture(scope="module")
def fleet(stack):
    with Fleet.connect(stack.redis_url) as fleet:
        yield fleet


def python_with(package):
    if not (python := Path(sys.prefix, "frameworks", package, "bin", "python")).exists():
        pytest.skip(f"it needs {package}, which `scripts/setup.sh --tests` installs")
    return python


@pytest.fixture
def run(stack, fleet, tmp_path):
    def run(package, code, model=None):
        variables = sdk_environment(stack) | {
            "HOME": str(tmp_path),
            "XDG_STATE_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "1",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }
        if model:
            variables |= {
                "OPENAI_BASE_URL": model.url,
                "OPENAI_API_KEY": "any",
                "MODEL": "scripted",
            }
        (program := tmp_path / "program.py").write_text(code)
        done = subprocess.run(
            [python_with(package), program],
            env=variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=800,
        )
        assert done.returncode == 0, done.stderr
        print(done.stderr)
        assert [box.info for box in fleet.sandboxes().get() if not box.info.state.is_final] == []
        return done.stdout

    return run


@pytest.fixture(scope="module")
def offline_image(fleet):
    """It takes the name of the recipe's image, and has all that the harness would download."""
    python = python_with("verifiers")
    (launcher,) = python.parents[1].glob("lib/python3.??/*/verifiers/v1/harnesses/utils/launch.py")
    packages = yaml.safe_load(re.search(r"dependencies = (\[.*\])", launcher.read_text())[1])
    with fleet.create().get() as box:
        version = box.exec("python3 -V").get().stdout.decode().split()[1]

    def download(folder):
        pip = [sys.executable, "-m", "pip", "--quiet"]
        wheels = ["--only-binary", ":all:", "--python-version", version]
        subprocess.run(
            [*pip, "download", *wheels, "-d", folder, *packages], check=True, timeout=600
        )
        subprocess.run([*pip, "install", "--target", folder, "uv"], check=True, timeout=600)
        (folder / "index").mkdir()
        (folder / "Dockerfile").write_text(DOCKERFILE)

    name = re.sub(r"\W+", "-", " ".join(("wheels", version, *packages, "for-tests")))
    fleet.build(
        build_once(cache_from_environment() / name, download), name="python:3.11-slim"
    ).get()


def test_a_stack_with_tls_says_so(stack):
    assert stack.api_url.startswith("https://127.0.0.1:")
    assert stack.api_url in stack.output("status")
    assert stack.json("env")["E2B_API_URL"] == stack.api_url


def test_verifiers_runs_an_episode_and_scores_it(run, from_page, offline_image):
    def script(results):
        command = "echo $(($(cat question.txt))) | tee answer.txt; echo $E2B_SANDBOX_ID"
        return "Done." if results else ("bash", {"command": command})

    with scripted_model(script) as model:
        assert run("verifiers", from_page("python", "import verifiers"), model) == "1.0 []\n"
    assert re.match(r"42\nsb-", model.results[0])


def test_verifiers_reaches_a_guests_port(run, offline_image):
    said = run("verifiers", (PROGRAMS / "verifiers_port.py").read_text())
    assert re.fullmatch(rf"https://8000-sb-\w+\.{DOMAIN}:\d+ served\n", said)


def test_openai_agents_runs_an_episode_with_a_shell_a_patch_and_a_terminal(run, from_page):
    patch = "*** Begin Patch\n*** Add File: solve.sh\n+echo $(($(cat question.txt)))\n*** End Patch"
    patiently = {"yield_time_ms": 30_000}

    def script(results):
        match len(results):
            case 0:
                return "apply_patch", patch
            case 1:
                return "exec_command", {"cmd": "sh solve.sh > answer.txt", **patiently}
            case 2:
                typed = 'read name; echo "<$(cat $name)>"'
                return "exec_command", {"cmd": typed, "tty": True, "yield_time_ms": 3000}
            case 3:
                session = int(re.search(r"session ID (\d+)", results[-1])[1])
                return "write_stdin", {
                    "session_id": session,
                    "chars": "answer.txt\nexit\n",
                    **patiently,
                }
        return re.search(r"<(\d+)>", results[-1])[1]

    with scripted_model(script) as model:
        assert run("openai-agents", from_page("python", "from agents"), model) == "42\n"


def test_openai_agents_keeps_a_workspace_as_an_archive_a_snapshot_and_a_pause(run):
    said = run("openai-agents", (PROGRAMS / "agents_sessions.py").read_text())
    assert said.splitlines() == ["False inside", "False outside inside", "True outside inside"]
