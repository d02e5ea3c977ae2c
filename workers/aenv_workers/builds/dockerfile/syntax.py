"""A Dockerfile's syntax: directives, comments, continued lines, flags and heredocs."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from aenv_broker.errors import InvalidRequest
from aenv_broker.schema import require_shallow

MAX_INSTRUCTIONS = 2000
WITHOUT_EFFECT = {"EXPOSE", "LABEL", "MAINTAINER", "ONBUILD", "STOPSIGNAL"}
_KEYWORDS = WITHOUT_EFFECT | {
    "ADD",
    "ARG",
    "CMD",
    "COPY",
    "ENTRYPOINT",
    "ENV",
    "FROM",
    "HEALTHCHECK",
    "RUN",
    "SHELL",
    "USER",
    "VOLUME",
    "WORKDIR",
}
_SUMMARY_CHARACTERS = 120

_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=(.+)", re.IGNORECASE)
_TAKES_HEREDOCS = re.compile(r"(ONBUILD\s+)?(ADD|COPY|RUN)\s", re.IGNORECASE)
_HEREDOC = re.compile(r"\d*<<(-?)([^<]*)")
_QUOTING = re.compile(r"""\\(.)|"([^"]*)"|'([^']*)'""")

_Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class Heredoc:
    name: str
    text: str
    expands: bool
    raw: str
    """Its lines as they were written, with the closing one."""


@dataclass(frozen=True)
class Instruction:
    line: int
    keyword: str
    flags: tuple[tuple[str, str], ...]
    text: str
    """What follows the flags."""
    heredocs: tuple[Heredoc, ...]
    summary: str

    def json_form(self) -> list[str] | None:
        return _json_form(self.text)


@dataclass(frozen=True)
class Dockerfile:
    escape: str
    instructions: list[Instruction]


@contextmanager
def at_line(number: int) -> Iterator[None]:
    """Say where in the Dockerfile a fault lies."""
    try:
        yield
    except InvalidRequest as error:
        raise type(error)(f"Dockerfile line {number}: {error}") from None


def parse(text: str) -> Dockerfile:
    written = [line.rstrip("\r") for line in text.removeprefix("\ufeff").split("\n")]
    escape, lines = _read_directives(written), enumerate(written, 1)
    instructions: list[Instruction] = []
    for number, line in lines:
        with at_line(number):
            if _is_blank(line) or not (whole := _join_continued(line, lines, escape).strip()):
                continue
            if len(instructions) == MAX_INSTRUCTIONS:
                raise InvalidRequest(f"there are more than {MAX_INSTRUCTIONS} instructions")
            instructions.append(_read_instruction(number, whole, lines))
    return Dockerfile(escape, instructions)


def split_words(text: str, escape: str = "\\") -> list[str]:
    """Split at white space that is not quoted or escaped. Quotes and escapes stay in the words."""
    return [word[0] for word in _word_expression(escape).finditer(text)]


def is_heredoc(word: str) -> bool:
    return bool(_HEREDOC.fullmatch(word))


def summarize(keyword: str, words: list[str]) -> str:
    """An instruction as logs and errors show it."""
    text = " ".join([keyword, *words])
    return text if len(text) <= _SUMMARY_CHARACTERS else f"{text[:_SUMMARY_CHARACTERS]}..."


def _word_expression(escape: str) -> re.Pattern[str]:
    mark = re.escape(escape)
    return re.compile(rf"""(?:{mark}.|'[^']*+'?|"(?:{mark}.|[^"])*+"?|\S)++""", re.ASCII)


def _read_directives(lines: list[str]) -> str:
    """Returns the escape character."""
    given: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if not (directive := _DIRECTIVE.fullmatch(line.strip())):
            break
        name, value = directive[1].lower(), directive[2].strip()
        with at_line(number):
            if name in given:
                raise InvalidRequest(f"the {name} directive is given twice")
            if name == "escape" and value not in ("\\", "`"):
                raise InvalidRequest(f"the escape character must be \\ or `, not {value!r}")
            if name == "syntax" and "docker/dockerfile" not in value:
                raise InvalidRequest(f"only Docker's own syntax is supported, not {value!r}")
        given[name] = value
    return given.get("escape", "\\")


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _join_continued(line: str, lines: _Lines, escape: str) -> str:
    parts = []
    while (trimmed := line.rstrip(" \t")).endswith(escape) and not trimmed.endswith(2 * escape):
        parts.append(trimmed[:-1])
        line = next((text for _, text in lines if not _is_blank(text)), "")
    return "".join(parts) + line


def _read_instruction(number: int, whole: str, lines: _Lines) -> Instruction:
    first = whole.split(maxsplit=1)[0]
    if (keyword := first.upper()) not in _KEYWORDS:
        raise InvalidRequest(f"unknown instruction {first[:_SUMMARY_CHARACTERS]!r}")
    arguments = whole[len(first) :].lstrip()
    flags, text = _read_flags(arguments)
    if not text:
        raise InvalidRequest(f"{keyword} needs an argument")
    takes_heredocs = _TAKES_HEREDOCS.match(whole) and _json_form(text) is None
    heredocs = tuple(_read_heredocs(text, lines)) if takes_heredocs else ()
    return Instruction(
        number, keyword, flags, text, heredocs, summarize(keyword, arguments.split())
    )


def _read_flags(arguments: str) -> tuple[tuple[tuple[str, str], ...], str]:
    flags, end = [], 0
    for word in _word_expression("\\").finditer(arguments):
        if not word[0].startswith("--"):
            break
        end = word.end()
        if word[0] == "--":
            break
        name, _, value = _unquote(word[0][2:]).partition("=")
        flags.append((name, value))
    return tuple(flags), arguments[end:].lstrip()


def _read_heredocs(text: str, lines: _Lines) -> Iterator[Heredoc]:
    words, arithmetic = iter(split_words(text)), False
    for word in words:
        if "((" in word or "))" in word:  # where << is a shift
            arithmetic = word.rfind("((") > word.rfind("))")
        elif not arithmetic and (opening := _HEREDOC.fullmatch(word)):
            delimiter = opening[2] or next(words, "")
            yield _read_heredoc(delimiter, "\t" if opening[1] else "", lines)


def _read_heredoc(delimiter: str, indent: str, lines: _Lines) -> Heredoc:
    name, body = _unquote(delimiter), list[str]()
    for _, line in lines:
        if name and line.lstrip(indent) == name:
            text = "".join(kept.lstrip(indent) for kept in body)
            return Heredoc(name, text, name == delimiter, "".join(body) + name)
        body.append(f"{line}\n")
    raise InvalidRequest(f"the heredoc is never closed by a line with only {name!r}")


def _unquote(word: str) -> str:
    return _QUOTING.sub(lambda quoted: "".join(quoted.groups("")), word)


def _json_form(text: str) -> list[str] | None:
    if not text.startswith("["):
        return None
    require_shallow(text.encode())
    try:
        words: list[str] = json.loads(text)
    except ValueError:
        return None
    for word in words:
        if not isinstance(word, str) or re.search("[\0\ud800-\udfff]", word):
            raise InvalidRequest("a JSON array may hold only strings, of text without NUL")
    return words
