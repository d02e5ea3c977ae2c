"""What a build sends to its node: the Dockerfile's text, and the context as one tar archive."""

import json
import os
import posixpath
import re
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from aenv_broker.errors import FileError, local_file_errors, os_errors_as

_MAX_TEXT_BYTES = 4 << 20
_COPY_BYTES = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")
_WILDCARD = re.compile(r"[*?[\\]")
_PATTERN_PART = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^\]\\])+\]|.", re.DOTALL)


def read_dockerfile(path: Path) -> str:
    """Its text, with plain newlines."""
    with local_file_errors("cannot read the Dockerfile"):
        lines = _read_lines(path)
    for number, line in enumerate(lines, 1):
        if _UNDECODED.search(line) and not line.lstrip().startswith("#"):
            raise FileError(f"{path}, line {number}: not UTF-8; save the file as UTF-8")
    return _UNDECODED.sub("\N{REPLACEMENT CHARACTER}", "\n".join(lines))


@contextmanager
def packed_context(folder: Path, dockerfile: Path) -> Iterator[IO[bytes]]:
    """An uncompressed tar of what the ignore file leaves, less pipes, sockets and devices."""
    with ExitStack() as undo:
        with local_file_errors("cannot pack the build's context"):
            if not stat.S_ISDIR(folder.stat().st_mode):
                raise FileError(f"{folder}: a build's context must be a folder")
            rules = _read_rules(folder, dockerfile)
            packed = undo.enter_context(tempfile.TemporaryFile())
            with tarfile.TarFile(
                fileobj=packed, mode="w", encoding="utf-8", copybufsize=_COPY_BYTES
            ) as archive:
                for name in _included(folder, "", rules, frozenset()):
                    _add(archive, folder / _local(name), name)
            packed.seek(0)
        yield packed


@dataclass(frozen=True)
class _Rule:
    expression: re.Pattern[str]
    is_exception: bool
    literal_start: str

    def may_match_inside(self, folder: str) -> bool:
        inside = f"{folder}/"
        return self.literal_start.startswith(inside) or inside.startswith(self.literal_start)


def _read_rules(folder: Path, dockerfile: Path) -> list[_Rule]:
    candidates = (Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore")
    path = next(filter(Path.exists, candidates), None)
    rules = []
    for number, line in enumerate(_read_lines(path) if path else (), 1):
        if line.startswith("#") or not (pattern := line.strip()):
            continue
        try:
            rules.append(_parse_rule(pattern))
        except (ValueError, re.error) as error:
            raise FileError(f"{path}, line {number}: bad pattern {pattern!r}: {error}") from None
    return rules


def _parse_rule(line: str) -> _Rule:
    if not (pattern := line.removeprefix("!").strip()):
        raise ValueError("nothing follows the !")
    pattern = posixpath.normpath(re.sub("^/+", "/", pattern)).removeprefix("/")
    parts = _PATTERN_PART.findall(pattern)
    translated = list(map(_translate, parts))
    if parts and parts[-1].startswith("**"):
        translated[-1] = ".*"
    if parts[:1] == ["**"] and not _WILDCARD.search(pattern[2:]):
        translated[0] = ".*"  # Docker takes `**.log` for a suffix
    expression = re.compile("".join(translated), re.DOTALL)
    return _Rule(expression, line.startswith("!"), _WILDCARD.split(pattern)[0])


def _translate(part: str) -> str:
    if part in ("[", "\\"):
        raise ValueError(f"its {part} is unfinished")
    if part.startswith("**"):
        return "(?:.*/)?"
    if part.startswith("["):
        negation = "^" if part[1] == "^" else ""
        members = re.findall(r"\\.|.", part[1 + len(negation) : -1])
        return f"[{negation}{''.join(m if m == '-' else re.escape(m[-1]) for m in members)}]"
    return {"*": "[^/]*", "?": "[^/]"}.get(part) or re.escape(part[-1])


def _included(root: Path, folder: str, rules: list[_Rule], above: frozenset[int]) -> Iterator[str]:
    """Each folder comes before what it holds. `above` numbers the rules that matched a parent."""
    with os.scandir(root / _local(folder)) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        name = posixpath.join(folder, _portable(entry.name))
        matched = above.union(n for n, rule in enumerate(rules) if rule.expression.fullmatch(name))
        is_folder = entry.is_dir(follow_symlinks=False)
        if not matched or rules[max(matched)].is_exception:
            yield name
            if is_folder:
                yield from _included(root, name, rules, matched)
        elif is_folder and os.access(entry, os.R_OK | os.X_OK):
            later = rules[max(matched) :]
            if any(rule.is_exception and rule.may_match_inside(name) for rule in later):
                rescued = list(_included(root, name, rules, matched))
                yield from (name, *rescued) if rescued else ()


def _add(archive: tarfile.TarFile, path: Path, name: str) -> None:
    status, member = path.lstat(), tarfile.TarInfo(name)
    member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    if stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
        archive.addfile(member)
    elif stat.S_ISLNK(status.st_mode):
        member.type = tarfile.SYMTYPE
        member.linkname = _portable(os.readlink(path))  # noqa: PTH115
        archive.addfile(member)
    elif stat.S_ISREG(status.st_mode):
        member.size = status.st_size
        with path.open("rb") as file, os_errors_as(FileError, f"cannot pack {path}"):
            archive.addfile(member, file)


def _portable(name: str) -> str:
    """A file's name read as UTF-8, as the rules are, whatever the locale."""
    return os.fsencode(name).decode(errors="surrogateescape")


def _local(name: str) -> str:
    return os.fsdecode(name.encode(errors="surrogateescape"))


def _read_lines(path: Path) -> list[str]:
    """Stray bytes in UTF-8 come as surrogates, as they do in file names."""
    with path.open("rb") as file:
        raw = file.read(_MAX_TEXT_BYTES + 1)
    if len(raw) > _MAX_TEXT_BYTES:
        raise FileError(f"{path} is larger than {_MAX_TEXT_BYTES >> 20} MiB")
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is damaged {error.encoding}; save it as UTF-8") from None
    if "\0" in text:
        raise FileError(f"{path} holds NUL bytes; save it as UTF-8 text")
    return re.split(r"\r*\n" if "\n" in text else "\r", text)
