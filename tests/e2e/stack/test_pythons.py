"""What must hold on every Python. CI runs this file on the oldest and on the newest."""

import ast
import importlib
import sys

import httpx

from tests.rigs import head_start
from tests.rigs.embedded import Embedded
from tests.rigs.paths import CHECKOUT

# Which names these have depends on the headers that Python was built with.
SYSTEM_MODULES = {"errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"}


def system_names_in(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    imports = (node for node in nodes if isinstance(node, ast.Import))
    imported = SYSTEM_MODULES & {alias.name for node in imports for alias in node.names}
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(module), name) if module in imported:
                yield module, name
            case ast.ImportFrom(module, aliases) if module in SYSTEM_MODULES:
                yield from ((module, alias.name) for alias in aliases)


def test_this_python_has_every_system_call_and_constant_that_we_name():
    used = {name for file in CHECKOUT.glob("*/aenv_*/**/*.py") for name in system_names_in(file)}
    assert ("os", "fork") in used
    missing = [(at, name) for at, name in used if not hasattr(importlib.import_module(at), name)]
    assert not missing, sys.version


def test_a_stack_runs_forks_pauses_and_answers_over_http_without_a_complaint(tmp_path):
    stack = Embedded(head_start.give_to_home(tmp_path / "home"))
    stack.env["PYTHONWARNINGS"] = "always::DeprecationWarning"
    with stack.running(node={"default_resources": {"memory_mb": 256}}, gateway={"port": 0}):
        box = stack.output("run")
        stack.output("exec", box, "--", "sh", "-c", "echo inherited > /file")
        child = stack.output("fork", box)
        stack.output("pause", child, "--durability", "repository")
        stack.output("resume", child)
        answer = httpx.post(
            f"{stack.api_url}/v1/sandboxes/{child}/exec",
            json={"cmd": "cat /file"},
            headers={"X-API-Key": stack.api_key},
            timeout=300,
            trust_env=False,
        )
        assert answer.json()["stdout"] == "inherited\n"
    logs = [log.read_text() for log in (stack.home / "logs").iterdir()]
    lines = [line for log in logs for line in log.splitlines()]
    assert [line for line in lines if "traceback" in line.lower()] == []
    assert [line for line in lines if "DeprecationWarning" in line and "aenv_" in line] == []
