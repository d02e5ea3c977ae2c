"""How each language's kernel is started, and how it is given a cell.

A kernel's standard input is a socket. It answers there in lines of JSON: `started` once the cell
can be interrupted, any `result` and `error`, and then `done` with the cell's number.
"""

import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .errors import Refusal


class Cell(NamedTuple):
    number: int
    """0 for the one that a kernel starts with."""
    code: str
    lasting: dict[str, str]
    """Variables to set for good."""
    passing: dict[str, str]
    """Variables for this cell alone."""


class Language(NamedTuple):
    name: str
    argv: tuple[str, ...]
    encode: Callable[[Cell], str]


def _as_json(cell: Cell) -> str:
    return json.dumps(cell._asdict())


# An interactive bash survives an interrupt or a mistake, and then runs this before it reads on.
_BEFORE_PROMPT = r"""{
    __status=${__status:-$?} PS1= PS2=
    [[ $__cell && $__status != 0 ]] &&
      printf '\n{"type": "error", "name": "ExitStatus", "value": "%d", "traceback": ""}\n' $__status
    [[ $__cell ]] && printf '\n{"type": "done", "number": %d}\n' $__cell
    __cell=
} >&0 2>/dev/null"""


def _as_bash(cell: Cell) -> str:
    lasting = "".join(f"export {shlex.quote('='.join(each))}; " for each in cell.lasting.items())
    passing = "".join(f"{shlex.quote(n)}={shlex.quote(v)} " for n, v in cell.passing.items())
    report = f"PROMPT_COMMAND={shlex.quote(_BEFORE_PROMPT)}"
    return (
        "\n"  # after an unclosed quote, bash 5.2 takes the next word for no keyword
        f"{{ __cell={cell.number} __status= {report}; {lasting}"
        """set +o history; printf '\\n{"type": "started"}\\n'; } >&0 2>/dev/null; """
        f"{passing}eval -- {shlex.quote(cell.code)} </dev/null; "
        f"{{ __status=$? {report}; }} 2>/dev/null"  # again, as the cell may have set its own
    )


def _node(language: str) -> Language:
    # With -e, `require` and `import` look for packages from the working folder.
    start = "require(process.argv[1])(process.argv[2], (name) => import(name))"
    node = "node", "-e", start, str(Path(__file__).with_name("node_kernel.js")), language
    argv = "bash", "-c", 'exec "$@" 3<&0 </dev/null', "bash", *node
    return Language(language, argv, _as_json)


PYTHON = Language("python", (sys.executable, "-Pm", f"{__package__}.python_kernel"), _as_json)
JAVASCRIPT, _TYPESCRIPT = _node("javascript"), _node("typescript")
_BASH = Language("bash", ("bash", "--norc", "--noediting", "+H", "+m", "-i"), _as_bash)
_BY_NAME = {each.name: each for each in (PYTHON, JAVASCRIPT, _TYPESCRIPT, _BASH)}
_SHORT = {"": PYTHON, "js": JAVASCRIPT, "ts": _TYPESCRIPT}


def language_named(name: str) -> Language:
    if found := (_BY_NAME | _SHORT).get(name.strip().lower()):
        return found
    raise Refusal(f"aenv's interpreter runs {', '.join(_BY_NAME)}, and not {name[:40]!r}")
