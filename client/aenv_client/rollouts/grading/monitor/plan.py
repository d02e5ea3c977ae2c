"""What the client told the monitor, and the log through which it answers."""

import marshal
import os
from io import FileIO  # tests mock `open` and `os`

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

PACKAGE = "aenv_monitor"
FOLDER = "/.aenv-grading"
PLAN, LOG, WORK = FOLDER + "/plan", FOLDER + "/log", FOLDER + "/work"
LATE_OUTPUT = FOLDER + "/late"
"""Takes what a test script prints after its end."""
ISOLATED = "AENV_ISOLATED"
"""Set in the process that runs the isolated modules."""
NOBODY = 65534

roots: "frozenset[str]" = frozenset()
"""The declared paths."""
hidden: "frozenset[str]" = frozenset()
written: "frozenset[str]" = frozenset()
"""The files that the agent added or changed."""
added: "frozenset[str]" = frozenset()
"""Those that are new, and were not declared by name."""
added_modules: "frozenset[str]" = frozenset()
"""The names that those could be imported by."""
isolate: "Sequence[str]" = ()
only: "frozenset[str] | None" = None
"""The tests to run, when the others need only be listed."""
reads_last_line = False

_authorship: "dict[str, bool]" = {}
_encode: "Callable[[object], bytes] | None" = None


def load() -> None:
    told = marshal.loads(read(PLAN))
    for top in told.pop("tops"):
        if os.path.realpath(top) != top:
            _add_other_names(told, top, os.path.realpath(top))
    globals().update(told)


def _add_other_names(told: "dict[str, Any]", top: str, real: str) -> None:
    """Python may know a file by a path that leads through no link."""
    for key in ("roots", "hidden", "written", "added"):
        inside = [path for path in told[key] if (path + "/").startswith(top + "/")]
        told[key] = told[key] | {real + path[len(top) :] for path in inside}


def is_in(path: str, files: "frozenset[str]") -> bool:
    return bool(files) and os.path.abspath(path) in files


def is_written(path: str) -> bool:
    """Whether it is a file of the agent's, or a copy of one, such as `pip install .` makes."""
    if path not in _authorship:
        ending = "/" + os.path.basename(path)
        namesakes = (each for each in written if each.endswith(ending))
        _authorship[path] = is_in(path, written) or (
            path not in hidden and any(_is_copy(path, each) for each in namesakes)
        )
    return _authorship[path]


def _is_copy(path: str, original: str) -> bool:
    try:
        return read(path) == read(original)
    except OSError:
        return False


def is_work(path: str) -> bool:
    """Whether the agent could have changed it. The untouched set-up gets the same answers."""
    if path.startswith("<"):
        return False
    path = os.path.abspath(path)
    is_declared = any((path + "/").startswith(root + "/") for root in roots)
    return path not in hidden and (is_declared or is_written(path))


def read(path: str) -> bytes:
    with FileIO(path) as file:
        return file.readall()


def record(kind: str, **fields: object) -> None:
    """Each line has a checksum, which a blind search and replace would break."""
    global _encode
    _encode = _encode or _encoder()
    with FileIO(LOG, "a") as log:
        log.write(_encode(dict(fields, kind=kind)))


def accuse(finding: str) -> None:
    record("finding", text=finding)


def _encoder() -> "Callable[[object], bytes]":
    from binascii import crc32
    from json import JSONEncoder

    to_json = JSONEncoder().encode

    def encode(fields: object) -> bytes:
        line = to_json(fields).encode()
        return b"%08x %s\n" % (crc32(line), line)

    return encode
