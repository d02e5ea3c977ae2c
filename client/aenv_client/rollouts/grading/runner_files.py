"""Which of an agent's changes are to the tests or their runner, and so do not count.

A path that the grader declares by its own name always counts.
"""

import configparser
import posixpath
import re
import tomllib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from fnmatch import fnmatchcase

from aenv_client.files._transfer import for_each
from aenv_client.rollouts.grading.hidden_tests import HiddenTests, is_test_file
from aenv_client.rollouts.grading.submission import Submission
from aenv_client.rollouts.grading.trees import folders_above

_LOADED_BY_NAME = re.compile(
    r"(conftest|sitecustomize|usercustomize)(\..*)?"
    r"|\.?pytest\.(ini|toml)|tox\.(ini|toml)|noxfile\.py|\.coveragerc|entry_points\.txt"
    r"|(site|dist)-packages|\.pytest_cache"
)
_SHARED_CONFIGS = ("pyproject.toml", "setup.cfg")
_SCRIPTS = ("*.sh", "*.bash", "[Mm]akefile", "GNUmakefile", "[Jj]ustfile")
_HOLDS_TESTS = re.compile(rb"\bdef test|TestCase\b")
_IS_PLUGIN = re.compile(rb"^\s*(def pytest_\w+\(|@pytest\.(fixture|hookimpl))", re.MULTILINE)
_RUNS_TESTS = re.compile(rb"\b(pytest|py\.test|unittest)\b")
_MAX_BYTES = 4 << 20


async def runner_files(
    submission: Submission,
    command: str,
    hidden: HiddenTests,
    read_trusted: Callable[[str], Awaitable[bytes]],
) -> set[str]:
    """Files and folders, each of which differs between the set-up and the agent's sandbox."""
    before, after = submission.trusted.entries, submission.agents.entries
    declared = submission.trusted.scope.paths
    written = {entry.path for entry in submission.changes.written}
    changed = written | (before.keys() - after.keys()) | set(submission.changes.refused)
    folders = {*_test_folders(hidden), *_environments([*before, *after])}
    words, found = set(map(posixpath.basename, re.findall(r"[\w./+-]+", command))), set()

    async def old_text(path: str) -> bytes:
        entry = before.get(path)
        return (
            await read_trusted(path) if entry and entry.is_file and entry.size < _MAX_BYTES else b""
        )

    async def belongs_to_runner(path: str) -> bool:
        name, old, new = posixpath.basename(path), before.get(path), after.get(path)
        for each in (path, *folders_above(path)):  # as far as the nearest that was declared
            if each in declared:
                break
            if each in folders or _LOADED_BY_NAME.fullmatch(posixpath.basename(each)):
                return True
        if "/__pycache__/" in path and new:
            return True
        if name in _SHARED_CONFIGS:
            if new and not (new.is_file and new.size < _MAX_BYTES and path in written):
                return True
            text = submission.copy_of(path).read_bytes() if new else b""
            return _pytest_settings(name, text) != _pytest_settings(name, await old_text(path))
        if not (old and old.is_file):
            return False
        is_script = name in words or old.mode & 0o100 or any(fnmatchcase(name, s) for s in _SCRIPTS)
        signs = [
            *[_IS_PLUGIN] * name.endswith(".py"),
            *[_HOLDS_TESTS] * is_test_file(path),
            *[_RUNS_TESTS] * bool(is_script and (name in words or not name.endswith(".py"))),
        ]
        text = await old_text(path) if signs else b""
        return any(sign.search(text) for sign in signs)

    async def look_at(path: str) -> None:
        if await belongs_to_runner(path):
            found.add(path)

    await for_each(changed - set(declared), look_at)
    return found - {above for path in declared for above in folders_above(path)}


def _test_folders(hidden: HiddenTests) -> Iterator[str]:
    """A folder that is named for its hidden tests also holds their helpers and data."""
    for file in hidden.cases:
        for depth, folder in enumerate(folders_above(file)):
            name = posixpath.basename(folder).lower()
            if name == "tests" or (
                depth == 0 and re.search(r"(?<![a-z])test(s|ing|cases?)?(?![a-z])", name)
            ):
                yield folder


def _environments(paths: Iterable[str]) -> Iterator[str]:
    return (posixpath.dirname(p) for p in paths if p.endswith(("/pyvenv.cfg", "/conda-meta")))


def _pytest_settings(name: str, content: bytes) -> object:
    """What cannot be read is unlike anything else."""
    try:
        if name == "pyproject.toml":
            tools = tomllib.loads(content.decode()).get("tool", {})
            return [tools.get(tool) for tool in ("pytest", "coverage", "tox")]
        (parser := configparser.RawConfigParser()).read_string(content.decode())
    except (ValueError, AttributeError, RecursionError, configparser.Error):
        return object()
    sections = (name for name in parser if re.search("pytest|coverage|tox", name))
    return {section: dict(parser[section]) for section in sections}
