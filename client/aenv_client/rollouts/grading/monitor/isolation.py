"""The tests' side of `isolate`: stand-ins for modules that run in another process."""

import builtins
import json
import os
import subprocess
import sys
import threading
from importlib import machinery
from types import ModuleType

from . import plan
from .values import ERROR_SLOTS, Table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_MAX_REPLY_BYTES = 256 << 20
_RUNNERS = ("_pytest", "pytest", "unittest", "bdb", plan.PACKAGE)
_CONTROL_FLOW = (StopIteration, StopAsyncIteration)
_RUNNERS_PREFIXES = ("test", "Test", "pytest", "setUp", "tearDown")
_RUNNERS_NAMES = {"load_tests"} | {
    step + scope for step in ("setup", "teardown") for scope in ("", "_module", "_function")
}


class IsolationError(Exception):
    """The isolated process ended, or something could not cross."""


class Remote:
    """A function, class or object that stays over there.

    It has no operators, with which it could claim to equal or be near to anything.
    """

    def __init__(self, reference: object) -> None:
        vars(self)["__reference__"] = reference

    def __getattr__(self, name: str) -> object:
        if name.startswith(("__", "_pytest")):
            raise AttributeError(name)
        return _named(_server.ask("getattr", self, name), name)

    def __setattr__(self, name: str, value: object) -> None:
        _server.ask("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        _server.ask("delattr", self, name)

    def __enter__(self) -> object:
        return _server.ask("getattr", self, "__enter__")()

    def __exit__(self, *_: object) -> None:
        """It neither sees nor swallows a test's failure."""
        _server.ask("getattr", self, "__exit__")(None, None, None)

    def __call__(*arguments: object, **options: object) -> object:
        __tracebackhide__ = True
        result = _server.ask("call", arguments[0], arguments[1:], options)
        if type(result) is Remote and vars(arguments[0]).get("__name__", "")[:1].isupper():
            vars(result)["__constructed__"] = True
        return result

    def __contains__(self, item: object) -> bool:
        """What a function returned in place of a list could claim to hold anything."""
        if "__constructed__" in vars(self):
            return _server.ask("contains", self, item) is True
        return any(each is item or each == item for each in self)

    def __iter__(self) -> "Iterator[object]":
        return _Iterator(_server.ask("iter", self))

    def __next__(self) -> object:
        return next(_Iterator(self))

    def __getitem__(self, key: object) -> object:
        return _server.ask("getitem", self, key)

    def __setitem__(self, key: object, value: object) -> None:
        _server.ask("setitem", self, key, value)

    def __delitem__(self, key: object) -> None:
        _server.ask("delitem", self, key)

    def __instancecheck__(self, instance: object) -> bool:
        return type(instance) is Remote and _server.ask("isinstance", instance, self) is True

    def __len__(self) -> "Any":
        return _server.ask("len", self)

    def __bool__(self) -> "Any":
        return _server.ask("bool", self)

    def __str__(self) -> "Any":
        return _server.ask("str", self)

    def __repr__(self) -> "Any":
        return _server.ask("repr", self)


class _Iterator:
    def __init__(self, remote: object) -> None:
        self._remote = remote

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> object:
        for item in _server.ask("next", self._remote):
            return item
        raise StopIteration


class _Module(ModuleType):
    def __getattr__(self, name: str) -> object:
        module = vars(self)["__isolated__"]
        if name == "__all__":
            taken = {*vars(builtins), *sys._getframe(1).f_globals, *_RUNNERS_NAMES}
            offered = map(str, _server.ask("names", module))
            return [n for n in offered if n not in taken and not n.startswith(_RUNNERS_PREFIXES)]
        if name.startswith(("__", "_pytest")) and name != "__version__":
            raise AttributeError(name)
        return _named(_server.ask("export", module, name), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("__") or isinstance(value, ModuleType):
            super().__setattr__(name, value)
        else:
            _server.ask("setattr", Remote([vars(self)["__isolated__"]]), name, value)

    def __delattr__(self, name: str) -> None:
        _server.ask("delattr", Remote([vars(self)["__isolated__"]]), name)


class _Loader:
    def create_module(self, spec: machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _stand_in(module, module.__name__)


class _Server:
    """It is started on first use, and again if it ends."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = 0
        self._lock = threading.RLock()
        self._remotes: dict[str, object] = {}

    def ask(self, verb: str, *arguments: object) -> "Any":
        __tracebackhide__ = True
        table = Table(self._refer, self._resolve)
        request = json.dumps([verb, table.pack(arguments), sys.path]).encode() + b"\n"
        with self._lock:
            reply = self._exchange(request)
        try:
            raised, value, out, err = table.unpack(json.loads(reply))
            error = _error(*value) if raised else None
        except Exception:
            raise IsolationError("the isolated process ended, or did not answer") from None
        # The real stdout may be where the reward is printed.
        (sys.stderr if sys.stdout is sys.__stdout__ else sys.stdout).write(out)
        sys.stderr.write(err)
        if error:
            raise error
        return value

    def _exchange(self, request: bytes) -> bytes:
        if not self._process or self._owner != os.getpid():
            self._process, self._owner = _launch(), os.getpid()
        process: Any = self._process
        reply = b""
        try:
            process.stdin.write(request)
            process.stdin.flush()
            reply = process.stdout.readline(_MAX_REPLY_BYTES)
        except BrokenPipeError:
            pass
        finally:
            if not reply.endswith(b"\n"):  # also when a test's time limit broke in
                self._process = None
                process.kill()
        return reply

    def _refer(self, value: object) -> object:
        if type(value) is _Iterator:
            value = value._remote
        if type(value) is Remote:
            return vars(value)["__reference__"]
        problem = f"the tests pass a {type(value).__name__} to an isolated module"
        plan.record("misuse", text=problem)
        raise IsolationError(problem)

    def _resolve(self, reference: "Any") -> object:
        key = json.dumps(reference)
        if key not in self._remotes:
            is_exception = isinstance(reference, dict)
            self._remotes[key] = (
                _exception_class(**reference) if is_exception else Remote(reference)
            )
        return self._remotes[key]


def start() -> None:
    """Tests may also load a module by its file, which on this side is still the set-up's."""
    sys.dont_write_bytecode = True  # which others could read
    load = machinery.SourceFileLoader.exec_module

    def exec_module(loader: "Any", module: ModuleType) -> None:
        for name in plan.isolate:
            if loader.path.endswith(f"/{name.replace('.', '/')}.py") and plan.is_work(loader.path):
                folder = os.path.abspath(loader.path)[: -len(f"/{name}.py")]
                return _stand_in(module, name, folder or "/")
        return load(loader, module)

    machinery.SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]


def spec_for(name: str) -> machinery.ModuleSpec:
    return machinery.ModuleSpec(name, _Loader(), is_package=True)  # type: ignore[arg-type]


def _stand_in(module: ModuleType, name: str, folder: "str | None" = None) -> None:
    plan.record("isolated", module=name)
    vars(module)["__isolated__"] = name
    _server.ask("import", name, folder)
    module.__class__ = _Module


def _launch() -> "subprocess.Popen[bytes]":
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.Popen(
        [sys.executable, "-c", f"from {plan.PACKAGE}.server import main; main()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=dict(env, **{plan.ISOLATED: "1"}),
    )


def _named(value: object, name: str) -> object:
    """Its name is the one that the tests asked for, which they may use to find their cases."""
    if type(value) is Remote:
        vars(value)["__name__"] = name
    return value


def _exception_class(module: str, name: str, bases: "list[Any]") -> type:
    """This side's own if it has one, or a likeness. None can skip a test or end a loop."""
    known = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if isinstance(known, type):
        is_runners = any(base.__module__.startswith(_RUNNERS) for base in known.__mro__)
        is_error = issubclass(known, Exception) and not issubclass(known, _CONTROL_FLOW)
        return known if is_error and not is_runners else IsolationError
    parents = tuple(dict.fromkeys(_server._resolve(dict(base)) for base in bases))
    return type(name, parents or (IsolationError,), {"__module__": module, "__str__": _text})  # type: ignore[arg-type]


def _error(kind: "Any", arguments: "Any", text: str, members: "Any", trace: str) -> Exception:
    error: Exception = kind.__new__(kind)
    if not isinstance(error, Exception):
        raise TypeError
    error.args = tuple(arguments)
    vars(error).update({n: v for n, v in members.items() if not n.startswith("_")}, __text__=text)
    for name in ERROR_SLOTS:
        if hasattr(kind, name) and members.get(name) is not None:
            setattr(error, name, members[name])
    error.__cause__ = IsolationError(f"in the isolated process:\n{trace}")
    return error


def _text(error: Exception) -> str:
    return str(vars(error).get("__text__", Exception.__str__(error)))


_server = _Server()
