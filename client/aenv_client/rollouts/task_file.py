"""Reading a task file: JSON Lines, or one JSON array."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from aenv_broker.errors import InvalidRequest
from aenv_broker.schema import MAX_JSON_DEPTH, explain, require_shallow
from aenv_client.rollouts.tasks import NO_LOCAL_FILES, Task, local_digest
from aenv_tasks.fields import is_local

_FAULTS_SHOWN = 10
_MAX_EPISODES = 1_000_000
_MAX_BYTES = 1 << 30
_TOO_DEEP = f"the JSON is nested more than {MAX_JSON_DEPTH} deep"
# Commas part an array's tasks. Files that were joined have byte order marks inside.
_NEXT_TOKEN = re.compile(r"[^\s,\ufeff\x1a]")


@dataclass(frozen=True)
class Declared:
    task: Task
    digests: list[str]
    """One for each variant."""


def read_tasks(file: Path) -> list[Declared]:
    """Raises `InvalidRequest`, which names the lines that are wrong."""
    return list(tasks_in(file))


def tasks_in(file: Path, *, local_files: bool = True) -> Iterator[Declared]:
    """As `read_tasks`, one by one. It raises at its end."""

    def entries() -> Iterator[tuple[int, object]]:
        yield from _values(_text_of(file))

    return _declare(entries(), "line", str(file), file.absolute().parent if local_files else None)


def declare_tasks(tasks: Iterable[object], *, local_files: bool = True) -> Iterator[Declared]:
    """As `tasks_in`, of what a file's lines would hold. Local files start at this folder."""
    folder = Path.cwd() if local_files else None
    return _declare(enumerate(tasks, start=1), "task", "the batch", folder)


def _declare(
    entries: Iterable[tuple[int, object]], unit: str, origin: str, folder: Path | None
) -> Iterator[Declared]:
    places, faults = dict[str, int](), []
    of_local, episodes = cache(local_digest), 0
    try:
        for number, (place, fields) in enumerate(entries, start=1):
            try:
                entry = _declared(fields, number, folder, of_local)
                if (name := entry.task.id) in places:
                    raise InvalidRequest(f"the id {name!r} is on {unit} {places[name]} too")
                places[name], episodes = place, episodes + entry.task.episodes
                yield entry
            except InvalidRequest as error:
                faults.append(f"{unit} {place}: {error}")
            if max(episodes, number) > _MAX_EPISODES:
                limit = f"there may be at most {_MAX_EPISODES:,} episodes; split it"
                raise InvalidRequest(f"{unit} {place}: {limit}")
    except InvalidRequest as error:
        faults.append(str(error))
    if faults:
        shown = [f"{origin}: {fault}" for fault in faults[:_FAULTS_SHOWN]]
        more = [f"and {len(faults) - len(shown)} more"] if len(faults) > len(shown) else []
        raise InvalidRequest("\n".join(shown + more))
    if not places:
        raise InvalidRequest(f"{origin} has no tasks")


def _declared(
    fields: object, place: int, folder: Path | None, of_local: Callable[[Path], str]
) -> Declared:
    if not isinstance(fields, dict):
        raise InvalidRequest('a task must be an object, as in {"id": "a", "variants": ["make"]}')
    named = fields | {"id": place} if fields.get("id") is None else fields
    try:
        task = Task.model_validate(named, context=folder or NO_LOCAL_FILES)
        if not folder and is_local(task.image or task.template or ""):
            raise InvalidRequest("the image must be in a registry, or a template")
        return Declared(task, task.digests(of_local))
    except ValidationError as error:
        raise InvalidRequest(explain(error)) from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None


def _text_of(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            if len(raw := opened.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise InvalidRequest(f"it is larger than {_MAX_BYTES >> 30} GiB; split it")
        return re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise InvalidRequest(str(error.strerror)) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InvalidRequest(f"line {line}: it is not {error.encoding}; save it as UTF-8") from None


def _values(text: str) -> Iterator[tuple[int, object]]:
    """With the line that each starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse)
    line, start, end, in_array = 1, 0, 0, False
    while token := _NEXT_TOKEN.search(text, end):
        line += text.count("\n", start, token.start())
        start, end = token.span()
        if token[0] == ("]" if in_array else "["):
            in_array = not in_array
            continue
        try:
            value, end = decoder.raw_decode(text, start)
            require_shallow(text[start:end].encode())
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, " * (error.lineno != line) + f"column {error.colno}"
            what = error.msg.removesuffix(" at")
            raise InvalidRequest(f"line {line}: it is not JSON: {what} at {where}") from None
        except RecursionError:
            raise InvalidRequest(f"line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            raise InvalidRequest(f"line {line}: {error}") from None
        yield line, value
    if in_array:
        raise InvalidRequest(f"line {line}: the array is not closed, so the file may be cut short")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r} is repeated")
        fields[key] = value
    return fields


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")
