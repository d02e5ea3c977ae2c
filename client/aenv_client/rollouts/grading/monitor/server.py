"""The process that runs the isolated modules, as a user who cannot read the hidden files."""

import ctypes
import io
import json
import operator
import os
import sys
from importlib import import_module, invalidate_caches
from itertools import islice

from . import plan
from .values import ERROR_SLOTS, Table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CLONE_NEWNS = 1 << 17
_MS_BIND, _MS_REC, _MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18
_PR_SET_NO_NEW_PRIVS = 38

_kept: "dict[str, object]" = {}
_references: "dict[int, object]" = {}
_folders: "list[str]" = []
"""Of modules that the tests load by their files."""


def main() -> None:
    plan.load()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    for number, line in enumerate(requests):
        verb, message, path = json.loads(line)
        if number == 0:
            _confine(path)
        sys.path[:] = [*_folders, *path]
        replies.write(json.dumps(_answer(verb, message)).encode() + b"\n")
        replies.flush()


def _confine(search_path: "list[str]") -> None:
    """The agent's copies of the declared paths cover the set-up's, for this process alone."""
    libc = ctypes.CDLL(None, use_errno=True)

    def require(status: int) -> None:
        if status:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    require(libc.unshare(_CLONE_NEWNS))
    require(libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))
    for root in plan.roots:
        copy = plan.WORK + root
        if os.path.exists(copy):
            _make_mount_point(root, os.path.isdir(copy))
            bind = ctypes.c_ulong(_MS_BIND)
            require(libc.mount(os.fsencode(copy), os.fsencode(root), None, bind, None))
    os.chdir(os.getcwd())
    for needed in (*plan.roots, *search_path, os.getcwd(), sys.executable):
        _open_way_to(os.path.realpath(needed))
    require(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    os.setgroups([])
    os.setgid(plan.NOBODY)
    os.setuid(plan.NOBODY)
    os.environ["HOME"] = "/tmp"
    sys.path_importer_cache.clear()


def _make_mount_point(path: str, is_folder: bool) -> None:
    os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
    if not os.path.exists(path):
        os.mknod(path)


def _open_way_to(path: str) -> None:
    """Python may be installed in root's home. Each hidden file is closed by its own mode."""
    while path != "/":
        if os.path.isdir(path):
            os.chmod(path, os.stat(path).st_mode | 0o005)
        path = os.path.dirname(path)


def _answer(verb: str, message: "Any") -> object:
    table, out, err = Table(_refer, _resolve), io.StringIO(), io.StringIO()
    sys.stdout, sys.stderr = out, err
    try:
        value = _VERBS[verb](*table.unpack(message))
        return table.pack((False, value, out.getvalue(), err.getvalue()))
    except BaseException as error:
        return table.pack((True, _described(error), out.getvalue(), err.getvalue()))


def _described(error: BaseException) -> object:
    from traceback import format_exc

    members = dict(vars(error), **{name: getattr(error, name, None) for name in ERROR_SLOTS})
    members = {name: value for name, value in members.items() if value is not None}
    return type(error), error.args, str(error), members, format_exc(limit=-8)


def _refer(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseException):
        bases = [_refer(base) for base in value.__bases__ if issubclass(base, BaseException)]
        return {"module": value.__module__, "name": value.__name__, "bases": bases}
    reference = _references.setdefault(id(value), f"{os.getpid()}.{len(_kept)}")
    _kept[str(reference)] = value
    return reference


def _resolve(reference: "Any") -> object:
    """What a module exports is known by its name, and so also to a process that is started anew."""
    if isinstance(reference, str):
        return _kept[reference]
    module = import_module(reference[0])
    return getattr(module, reference[1]) if reference[1:] else module


def _import(name: str, folder: "str | None") -> None:
    if folder:
        _folders.append(folder)
        sys.path.insert(0, folder)
    invalidate_caches()
    import_module(name)


def _export(module: str, name: str) -> object:
    value = _resolve([module, name])
    if callable(value):
        _references[id(value)] = [module, name]
    return value


def _names(module: str) -> "list[str]":
    members = vars(import_module(module))
    public = (name for name, value in members.items() if not isinstance(value, type(sys)))
    return list(members.get("__all__", [name for name in public if not name.startswith("_")]))


_VERBS: "dict[str, Callable[..., object]]" = {
    "import": _import,
    "export": _export,
    "names": _names,
    "call": lambda function, arguments, options: function(*arguments, **options),
    "next": lambda iterator: list(islice(iterator, 1)),
    **{each.__name__: each for each in (operator.getitem, operator.setitem, operator.delitem)},
    "contains": operator.contains,
    **{each.__name__: each for each in (getattr, setattr, delattr, iter, isinstance, len)},
    **{each.__name__: each for each in (bool, str, repr)},
}
