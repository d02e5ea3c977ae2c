"""The file of results, which is also what lets a run carry on where the last one stopped."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pydantic import ValidationError

from aenv_broker.errors import Blame, FileError, IllegalState, InvalidRequest
from aenv_broker.syscalls import try_lock
from aenv_client.rollouts.records import EpisodeRecord, Key

_OPENING = b'{"format":1,'


class Score(NamedTuple):
    """What is remembered of a record."""

    reward: float | None
    blame: Blame | None

    @classmethod
    def of(cls, record: EpisodeRecord) -> "Score":
        return cls(record.reward, record.error.blame if record.error else None)


class ResultFile:
    def __init__(self, path: Path, undo: ExitStack) -> None:
        """Use `open_results`."""
        self.done: dict[Key, Score] = {}
        """The wanted episodes that have a result that stands."""
        self.superseded = 0
        self.others = 0
        """The results of episodes that the task file no longer has."""
        self._path = Path(os.path.realpath(path))
        self._undo = undo
        self._file = self._lock(self._path)
        self.superseded_path = path.with_name(f"{path.name}.superseded")

    def append(self, record: EpisodeRecord) -> None:
        with _file_errors(self._path):
            _write(self._file, record.to_json().encode() + b"\n")
            os.fsync(self._file.fileno())
        self.done[record.key] = Score.of(record)

    def take_stock(self, wanted: Mapping[Key, str]) -> None:
        """Leave at most one line for each episode, and none for those that must be run again."""
        stale, tidy = set(), True
        for number, line, record in self._lines():
            tidy = tidy and bool(record) and line.endswith(b"\n")
            if not record:
                continue
            if (key := record.key) not in wanted:
                self.others += 1
            elif record.digest == wanted[key] and record.is_final and key not in self.done:
                self.done[key] = Score.of(record)
            else:
                stale.add(number)
        self.superseded = len(stale)
        if stale or not tidy:
            self._rewrite_without(stale)

    def _lines(self) -> Iterator[tuple[int, bytes, EpisodeRecord | None]]:
        """None stands for a blank line, or for a last one whose writing was cut short."""
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, start=1):
                line, record = raw.removeprefix(b"\xef\xbb\xbf"), None
                try:
                    record = EpisodeRecord.model_validate(json.loads(line))
                except (ValueError, RecursionError) as error:
                    start = line.rstrip(b"\0")[: len(_OPENING)]
                    whole = line.endswith(b"\n") or isinstance(error, ValidationError)
                    torn = not whole and _OPENING.startswith(start)
                    if line.strip() and not torn:
                        raise InvalidRequest(
                            f"{self._path}: line {number} is not a result of this version of aenv; "
                            "remove it, or choose another --out"
                        ) from None
                yield number, line, record

    def _rewrite_without(self, stale: set[int]) -> None:
        """The new file is locked before it takes the name."""
        draft_path = self._path.with_name(f".{self._path.name}.draft")
        (draft := self._lock(draft_path)).truncate(0)
        shutil.copymode(self._path, draft_path)
        with ExitStack() as undo:
            aside = undo.enter_context(self.superseded_path.open("ab", 0)) if stale else draft
            for number, line, record in self._lines():
                if record and number in stale:
                    _write(aside, self._with_files_set_aside(line.rstrip(), record) + b"\n")
                elif record:
                    _write(draft, line.rstrip() + b"\n")
            os.fsync(aside.fileno())
        os.fsync(draft.fileno())
        draft_path.replace(self._path)
        self._file = draft

    def _with_files_set_aside(self, line: bytes, record: EpisodeRecord) -> bytes:
        """The episode's next run would replace what this one collected."""
        out = self.superseded_path.with_suffix("")
        old = folder_for(out, record.key)
        new = Path(f"{self.superseded_path.name}.files", sha256(line).hexdigest()[:16])
        source, target = out.parent / old, out.parent / new
        if record.key in self.done or not any(record.files.values()):
            return line
        if source.is_dir() and not target.exists():
            target.parent.mkdir(exist_ok=True)
            shutil.move(source, target)
        if not target.exists():
            return line
        files = {
            path: copy and copy.replace(old.as_posix(), new.as_posix(), 1)
            for path, copy in record.files.items()
        }
        return json.dumps(json.loads(line) | {"files": files}, separators=(",", ":")).encode()

    def _lock(self, path: Path) -> BinaryIO:
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"{path} is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = self._undo.enter_context(path.open("ab", 0))
        if try_lock(file) and os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
        raise IllegalState(f"another run is writing to {self._path}")


@contextmanager
def open_results(path: Path, wanted: Mapping[Key, str]) -> Iterator[ResultFile]:
    """`wanted` has the digest of each episode."""
    with ExitStack() as undo:
        with _file_errors(path):
            results = ResultFile(path, undo)
            results.take_stock(wanted)
        yield results


def folder_for(out: Path, key: Key) -> Path:
    """Where an episode's collected files go, relative to the folder that `out` is in."""
    return f"{out.name}.files" / folder_of(key)


def folder_of(key: Key) -> Path:
    return Path(*(_file_name(str(part)) for part in key))


def _file_name(text: str) -> str:
    """Different for each name, even on a filesystem that ignores case."""
    if re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,99}", text):
        return text
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', text)[:80]}~{sha256(text.encode()).hexdigest()[:12]}"


def _write(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


@contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {error.filename or path}: {error.strerror}") from None
