"""Showing what guests and users wrote, without letting it drive a terminal or disguise itself."""

import re
import unicodedata

_BEYOND_PLAIN = re.compile(r"[^\n\t -~]")
_ACTIVE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # words and emoji are spelled with them


def printable(text: str) -> str:
    """Lines and tabs stay. Other controls, and invisible formatting, become Python's escapes."""
    return _BEYOND_PLAIN.sub(_escape, text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """As `printable`, for a name or a cell, which must not pass for two."""
    return printable(text.replace("\n", r"\n").replace("\t", r"\t"))


def _escape(found: re.Match[str]) -> str:
    character = found[0]
    if character in _JOINERS or unicodedata.category(character) not in _ACTIVE_CATEGORIES:
        return character
    return character.encode("unicode_escape").decode()
