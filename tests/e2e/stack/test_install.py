"""Installed as a user would, far from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.rigs import head_start
from tests.rigs.embedded import Embedded
from tests.rigs.paths import CHECKOUT


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    """With wheels only and no compiler, so nothing can be built but our own pure Python."""
    run(sys.executable, "-m", "venv", folder)
    pip = (folder / "bin/pip", "install", "--no-compile", "--only-binary", ":all:", requirement)
    run(*pip, env={**os.environ, "CC": "false", "CXX": "false"})
    return str(folder / "bin/aenv")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    files = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in files.split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "."), (*author, "commit", "-m", "Copy")):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, repository)
    (wheel,) = folder.glob("aenv_fleet-*-py3-none-any.whl")
    return wheel


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_node_runs_and_forks(source, wheel, repository, tmp_path):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{repository}"
    program = install(tmp_path / "venv", f"aenv-fleet[node] @ {url}")
    stack = Embedded(head_start.give_to_home(tmp_path / "home"), program)
    with stack.running(node={"default_resources": {"memory_mb": 256}}):
        box = stack.output("run")
        stack.output("exec", box, "--", "sh", "-c", "echo inherited > /file")
        children = stack.output("fork", box, "--count", "2").split()
        assert [stack.output("exec", c, "--", "cat", "/file") for c in children] == [
            "inherited"
        ] * 2


def test_the_client_alone_drives_a_fleet(wheel, tmp_path):
    client = Embedded(tmp_path / "unused", install(tmp_path / "venv", wheel))
    assert b"`node` extra" in client.aenv("up").stderr
    with Embedded(head_start.give_to_home(tmp_path / "home")).running(
        node={"default_resources": {"memory_mb": 256}}, stack={"flower_enabled": False}
    ) as stack:
        client.env["AENV_REDIS_URL"] = stack.redis_url
        assert client.output("exec", client.output("run"), "--", "echo", "remote") == "remote"
