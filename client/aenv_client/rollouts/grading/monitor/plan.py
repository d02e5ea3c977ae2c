"""What the client told the monitor, and the log through which it answers."""

import marshal
import os
import sys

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

_encode: "Callable[[object], bytes] | None" = None


def load() -> None:
    with open(PLAN, "rb") as file:
        told = marshal.load(file)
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


def is_work(path: str) -> bool:
    """Whether the agent could have changed it. The untouched set-up gets the same answers."""
    if path.startswith("<"):
        return False
    path = os.path.abspath(path)
    return path not in hidden and any((path + "/").startswith(root + "/") for root in roots)


def is_outermost_pytest() -> bool:
    """A test may run pytest itself, on tests that are meant to fail."""
    return "PYTEST_CURRENT_TEST" not in os.environ


def is_test_script() -> bool:
    """Whether this process is a hidden script, `-m unittest` or `-c 'assert ...'`."""
    if not is_outermost_pytest():
        return False
    with open("/proc/self/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).split("\0")
    arguments = getattr(sys, "argv", words[1:])  # which Python sets this early from 3.8 on
    return (
        is_in(arguments[0], hidden)
        or "unittest" in words[1:4]
        or (arguments[0] == "-c" and any("assert " in word for word in words))
    )


def record(kind: str, **fields: object) -> None:
    """Each line has a checksum, which a blind search and replace would break."""
    global _encode
    _encode = _encode or _encoder()
    log = os.open(LOG, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(log, _encode(dict(fields, kind=kind)))
    finally:
        os.close(log)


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
