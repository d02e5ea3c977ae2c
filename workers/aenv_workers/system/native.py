"""The node's C code. It ships as source, and is compiled on first use into the shared cache."""

import ctypes
import os
import shlex
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from blake3 import blake3

from aenv_broker.errors import SetupError, os_errors_as
from aenv_broker.home import cache_from_environment
from aenv_workers.system.build_cache import build_once, entry_name
from aenv_workers.system.tools import find_tool, run_tool

FLAGS = ("-O2", "-s", "-std=gnu11", "-D_GNU_SOURCE")

_FORMAT = 1
_COMPILE_SECONDS = 300
_LIBRARY, _CONFINE = "libaenv.so", "confine"


def source_folder(name: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    # In site-packages, a neighbour of that name would be somebody else's.
    folder = (package.parent if package.parent.name == "workers" else package) / name
    if not any(folder.glob("*.c")):
        raise SetupError(f"the source of {name} is missing from {package}: reinstall aenv-fleet")
    return folder


def digest_of(source: Path, *inputs: object) -> str:
    """Leaves out the compiler, so that a host without one can use a cache built elsewhere."""
    files = [(path.name, path.read_bytes()) for path in sorted(source.glob("*.[ch]"))]
    return blake3(repr((*inputs, FLAGS, files)).encode()).hexdigest(8)


def compile_c(output: Path, sources: Iterable[Path], *flags: str) -> None:
    compiler, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    compiler = find_tool(compiler, package="gcc libc6-dev")
    run_tool(
        [compiler, *options, *FLAGS, *flags, "-o", output, *sorted(sources)],
        purpose=f"compile {output.name}",
        advice="It needs a C compiler and a static C library, from libc6-dev or glibc-static.",
        timeout=_COMPILE_SECONDS,
    )


@cache
def ensure_native() -> Path:
    source = source_folder("native")

    def build(folder: Path) -> None:
        program = source / f"{_CONFINE}.c"
        compile_c(folder / _CONFINE, [program], "-static")
        parts = set(source.glob("*.c")) - {program}
        compile_c(folder / _LIBRARY, parts, "-shared", "-fPIC", "-pthread")

    return build_once(cache_from_environment() / entry(), build)


def entry() -> str:
    return entry_name("native", _FORMAT, digest_of(source_folder("native")))


@cache
def confine_program() -> str:
    return str(ensure_native() / _CONFINE)


@cache
def _library() -> ctypes.CDLL:
    folder = ensure_native()
    with os_errors_as(SetupError, f"cannot load the node's C code: install gcc, delete {folder}"):
        return ctypes.CDLL(str(folder / _LIBRARY))


_TYPES: dict[str, type | None] = {
    "*": ctypes.c_void_p,
    "i": ctypes.c_int,
    "q": ctypes.c_int64,
    "?": ctypes.c_bool,
    "-": None,
}


def function(name: str, arguments: Sequence[str], result: str = "-") -> Callable[..., int]:
    """One of the library's, with types named as in `struct`. Other threads run during a call."""

    @cache
    def bound() -> Callable[..., int]:
        found = getattr(_library(), name)
        found.argtypes, found.restype = [_TYPES[each] for each in arguments], _TYPES[result]
        return found  # type: ignore[no-any-return]

    return lambda *values: bound()(*values)


def checked(result: int, what: str) -> int:
    """The library's functions fail with minus an errno."""
    if result < 0:
        raise OSError(-result, os.strerror(-result), what)
    return result


def owned_by(owner: object, pointer: int | None, free: Callable[[int], object]) -> int:
    if not pointer:
        raise MemoryError
    weakref.finalize(owner, free, pointer).atexit = False  # the library's threads still run then
    return pointer


def address_of(buffer: memoryview | bytearray) -> int:
    """Of one that is writable and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
