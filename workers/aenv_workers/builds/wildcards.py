"""Wildcards as regular expressions. A caller writes them, so none may backtrack without end."""

import re

from aenv_broker.errors import InvalidRequest

_MAX_CHARACTERS = 1024
_GLOB_PART = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])++\]|.", re.DOTALL)
_PLAIN_PART = re.compile(r"\\.|.", re.DOTALL)


def has_wildcards(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def name_expression(glob: str) -> re.Pattern[str]:
    """For one name of a path, by the rules of Go's filepath.Match."""
    parts = _split(_GLOB_PART, glob)
    if "[" in parts:
        raise InvalidRequest(f"the pattern {glob!r} has a [ that is not closed")
    try:
        return _compile(parts, longest=True)
    except re.error as error:
        raise InvalidRequest(f"the pattern {glob!r} is wrong: {error.msg}") from None


def text_expression(pattern: str, *, longest: bool, backwards: bool = False) -> re.Pattern[str]:
    """For `${name#pattern}` and its kin, where only * and ? are special."""
    return _compile(_split(_PLAIN_PART, pattern)[:: -1 if backwards else 1], longest=longest)


def _split(part: re.Pattern[str], pattern: str) -> list[str]:
    if len(pattern) > _MAX_CHARACTERS:
        raise InvalidRequest(f"a pattern may have {_MAX_CHARACTERS} characters")
    return part.findall(pattern)


def _compile(parts: list[str], *, longest: bool) -> re.Pattern[str]:
    runs = [""]
    for part in parts:
        if part == "*":
            runs.append("")
        else:
            runs[-1] += _translate(part)
    # The earliest place for a run between two stars is as good as any, so it is never retried.
    middle = "".join(f"(?>.*?{run})" for run in runs[1:-1])
    last = f".*{'' if longest else '?'}{runs[-1]}" if len(runs) > 1 else ""
    return re.compile(runs[0] + middle + last, re.DOTALL)


def _translate(part: str) -> str:
    if part.startswith("[") and len(part) > 1:
        negation = "^" if part[1] == "^" else ""
        members = _PLAIN_PART.findall(part[1 + len(negation) : -1])
        return f"[{negation}{''.join(m if m == '-' else re.escape(m[-1]) for m in members)}]"
    return "." if part == "?" else re.escape(part[-1])
