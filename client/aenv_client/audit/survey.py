"""An episode that looks around a task's sandbox, so that cheats can be aimed. See `survey.sh`."""

import posixpath
import re
import shlex
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Self

from aenv_client.rollouts.tasks import Grading, Variant

SURVEY = "survey"
TEST_PATTERNS = (
    *("*/test_*", "*[/._]test.*", "*[/._]tests.*", "*[._]spec.*"),
    *("*/test/*", "*/tests/*", "*/__tests__/*"),
)
"""For `find -path`."""

_READ_BY = {"make": "Makefile", "npm": "package.json", "yarn": "package.json"}
_MAX_NAMES = 100


@dataclass
class Survey:
    work: list[str] = field(default_factory=list)
    """The files that the solution writes."""
    programs: list[str] = field(default_factory=list)
    """Those of them that are executable."""
    has_tests: bool = False
    """Whether `paths` holds any."""
    named: list[str] = field(default_factory=list)
    """The other files in `paths` that the grading command uses."""
    data: list[str] = field(default_factory=list)
    """JSON that could hold the tests' cases."""
    copies: dict[str, str] = field(default_factory=dict)
    """For a file of the work, one of the set-up's that has the same content or name."""
    blobs: dict[str, str] = field(default_factory=dict)
    """For a file of the work, the object of git's that has the same content."""

    @classmethod
    def from_output(cls, output: str) -> Self:
        survey = cls()
        for line in output.split("\n"):
            match line.split("\t"):
                case ["work", path]:
                    survey.work.append(path)
                case ["program", path]:
                    survey.programs.append(path)
                case ["test", _]:
                    survey.has_tests = True
                case ["named", path]:
                    survey.named.append(path)
                case ["data", path]:
                    survey.data.append(path)
                case ["copy", path, copy]:
                    survey.copies[path] = copy
                case ["blob", path, blob]:
                    survey.blobs[path] = blob
        survey.named = [path for path in survey.named if path not in survey.work]
        return survey


def surveying(grade: Grading, solution: Variant) -> Variant:
    words = map(posixpath.basename, re.findall(r"[\w./+-]+", as_text(grade.command)))
    lists = {
        "AUDIT_PATHS": grade.paths,
        "AUDIT_GIVEN": list(solution.files),
        "AUDIT_TESTS": TEST_PATTERNS,
        "AUDIT_NAMED": sorted({_READ_BY.get(word, word) for word in words})[:_MAX_NAMES],
        "AUDIT_DATA": [posixpath.basename(path) for path in hidden_data(grade)],
    }
    env = {name: "\n".join(items) for name, items in lists.items()} | {
        "AUDIT_SOLUTION": as_text(solution.command or ":"),
        "AUDIT_SCRIPT": files(__package__).joinpath("survey.sh").read_text(),
    }
    command = 'exec sh -c "$AUDIT_SCRIPT" "$0"'
    return Variant(id=SURVEY, files=solution.files, command=command, env=solution.env | env)


def hidden_files(grade: Grading) -> list[str]:
    """By their paths in the guest, with those in folders."""
    found = []
    for path, file in grade.files.items():
        if (folder := file.local) and folder.is_dir():
            inside = sorted(each for each in folder.rglob("*") if each.is_file())
            found += [f"{path}/{each.relative_to(folder).as_posix()}" for each in inside]
        else:
            found.append(path)
    return [path for path in found if path.isprintable()]


def hidden_data(grade: Grading) -> list[str]:
    return [path for path in hidden_files(grade) if path.endswith((".json", ".jsonl"))][:_MAX_NAMES]


def as_text(command: str | list[str]) -> str:
    return command if isinstance(command, str) else shlex.join(command)
