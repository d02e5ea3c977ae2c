"""The docs' examples, run as a reader would. docs/developing.md says how to write one."""

import ast
import asyncio
import inspect
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

import aenv_client
from aenv_broker.settings import load_settings
from aenv_client import Fleet, cli
from tests.rigs import head_start
from tests.rigs.embedded import AENV
from tests.rigs.paths import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
FENCE = re.compile(r"(<!-- not run: .+ -->\n)?^```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


class Example(NamedTuple):
    page: Path
    line: int
    text: str
    runs: bool

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def compiled(self):
        placed = "\n" * self.line + self.text  # so that a traceback shows the page's own lines
        return compile(placed, str(self.page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def examples(language, pages=PAGES):
    return [
        Example(page, text.count("\n", 0, found.start(3)), found[3], not found[1])
        for page, text in zip(pages, map(Path.read_text, pages), strict=True)
        for found in FENCE.finditer(text)
        if found[2] == language
    ]


def pages_that_run(language):
    return sorted({each.page for each in examples(language) if each.runs})


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with head_start.stack_with_gateway(tmp_path_factory.mktemp("docs")) as stack:
        yield stack


@pytest.fixture
def fleet(stack, tmp_path, monkeypatch):
    e2b = {"E2B_API_URL": stack.api_url, "E2B_SANDBOX_URL": stack.api_url}
    for name, value in (stack.env | e2b | {"E2B_API_KEY": stack.api_key}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(Path(AENV).parent), prepend=":")
    monkeypatch.chdir(tmp_path)
    with Fleet.connect() as fleet:
        yield fleet
    with Fleet.connect() as fleet:  # an example may have closed the first
        for killing in [box.kill() for box in fleet.sandboxes().get()]:
            killing.get()


@pytest.mark.parametrize("page", pages_that_run("python"), ids=lambda page: page.name)
def test_a_pages_python_runs(page, fleet):
    names = {name: getattr(aenv_client, name) for name in aenv_client.__all__}
    names |= {"__name__": "__main__", "fleet": fleet, "box": fleet.create().get()}
    for example in examples("python", [page]):
        if example.runs and inspect.iscoroutine(awaiting := eval(example.compiled(), names)):
            asyncio.run(awaiting)


def test_the_tutorials_commands_run(fleet):
    blocks = [each.text for each in examples("sh", [CHECKOUT / "docs/tutorial.md"]) if each.runs]
    script = re.sub(r"^aenv (up|down)\b.*", "", "".join(blocks), flags=re.MULTILINE)
    assert "aenv fork" in script
    done = subprocess.run(["bash", "-exc", script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("example", [e for e in examples("python") if not e.runs], ids=str)
def test_python_that_cannot_run_here_compiles(example):
    assert example.compiled()


@pytest.mark.parametrize("example", [e for e in examples("yaml") if e.runs], ids=str)
def test_settings_load(example, tmp_path):
    (file := tmp_path / "agentenv.yaml").write_text(example.text)
    assert load_settings(file, {}).model_fields_set


@pytest.mark.parametrize("example", [e for e in examples("sh") if "aenv " in e.text], ids=str)
def test_commands_and_their_flags_exist(example):
    text = example.text.replace("\\\n", " ")
    for line in re.findall(r"(?:^|[($|;&] ?|sudo )aenv ([^\n|;&)#]*)", text, re.MULTILINE):
        words = shlex.split(line.partition(" -- ")[0], posix=False)
        command = typer.main.get_command(cli._app_for(""))
        while words and words[0][0] != "-" and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word[0] == "-"} <= known | {
            "--help",
            "-",
        }


def test_links_and_paths_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    broken = []
    for page in (*PAGES, CHECKOUT / "CHANGELOG.md"):
        text = FENCE.sub("", page.read_text())
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
        ours = r"`((?:\w+/aenv_\w+|workers|scripts|tests/(?:e2e|rigs|workers|client))/[\w/.]+)`"
        paths = (path for path in re.findall(ours, text) if not (CHECKOUT / path).exists())
        broken += (f"{page.name}: {path}" for path in paths)
    assert broken == []
