"""The instructions that change files, with every variable filled in, and their cache keys.

A step's `repr` is what its key covers, so a field that must not cause a miss is left out of it.
"""

import re
import stat
from dataclasses import dataclass, field

from blake3 import blake3

from aenv_broker.errors import InvalidRequest
from aenv_workers.store.formats import Layers

_KEY_VERSION = 1  # raise it when the same step gives other files than it did

Variables = tuple[tuple[str, str], ...]
_MAX_CHARACTERS = 64
_OCTAL = re.compile(r"0*[0-7]{1,4}")
_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=](?:[ugo]|[rwxXst]*))+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


@dataclass(frozen=True)
class Run:
    argv: tuple[str, ...]
    env: Variables
    user: str
    cwd: str
    """Empty for the user's home."""
    script: tuple[str, str] | None = None
    """The path and text of a program that exists only during the step."""
    caches: tuple[str, ...] = ()
    """Folders where Docker would mount one."""
    proxies: Variables = field(default=(), repr=False)


@dataclass(frozen=True)
class Copy:
    patterns: tuple[str, ...]
    heredocs: tuple[tuple[str, str], ...]
    """The name and text of each."""
    destination: str
    into_folder: bool
    owner: str
    mode: str
    unpacks: bool
    origin: str = field(repr=False)
    """A stage or an image. Empty for the context."""


@dataclass(frozen=True)
class MakeFolder:
    path: str
    user: str


@dataclass(frozen=True)
class AddUser:
    name: str


Step = Run | Copy | MakeFolder | AddUser


def step_key(parent: Layers, disk_bytes: int, step: Step, inputs: str | Layers = "") -> str:
    """`inputs` stands for what a copy reads: its digest, or the filesystem that it lies in."""
    recipe = ascii((_KEY_VERSION, parent, disk_bytes, step, inputs))
    return f"step-{blake3(recipe.encode()).hexdigest()}"


def changed_mode(mode: int, change: str) -> int:
    """The file's type, which is part of `mode`, stays."""
    if _OCTAL.fullmatch(change):
        return stat.S_IFMT(mode) | int(change, 8)
    for text in change.split(","):
        if len(change) > _MAX_CHARACTERS or not (clause := _CLAUSE.fullmatch(text)):
            raise InvalidRequest(f"--chmod={change} is neither like 755 nor like u+x,go=r")
        who = 0
        for letter in clause[1] or "a":
            who |= _WHO[letter]
        for operator, letters in re.findall(r"([-+=])(\w*)", clause[2]):
            rights = _rights(letters, mode) & who
            kept = mode & ~who if operator == "=" else mode
            mode = kept & ~rights if operator == "-" else kept | rights
    return mode


def _rights(letters: str, mode: int) -> int:
    if letters in _SHIFTS:
        return (mode >> _SHIFTS[letters] & 0o7) * 0o111
    letters = letters.replace("X", "x" if stat.S_ISDIR(mode) or mode & 0o111 else "")
    return sum(_RIGHTS[letter] for letter in set(letters))
