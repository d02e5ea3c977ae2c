"""`--chmod`, in octal or in chmod's letters."""

import re
import stat

from aenv_broker.errors import InvalidRequest

_MAX_CHARACTERS = 64
_OCTAL = re.compile(r"0*[0-7]{1,4}")
_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=](?:[ugo]|[rwxXst]*))+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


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
