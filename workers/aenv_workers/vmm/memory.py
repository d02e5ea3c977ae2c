"""Mapping a snapshot's layers into a VMM as its guest's memory, with workers/native/remap.c.

Each run is mapped privately from its layer's file, so nothing is copied, and all guests that are
built on a layer share its pages until they write to them. Every call here blocks.
"""

import ctypes
import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from aenv_broker.errors import VmmError, os_errors_as
from aenv_workers.blockserver.calls import ZEROS, MemoryMap
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.system import native
from aenv_workers.system.files import open_fd

RUN_BYTES = 24

_tracee_bytes = native.function("remap_tracee_bytes", "", "q")
_attach = native.function("remap_attach", "*i", "i")
_await_mapping = native.function("remap_await_mapping", "**", "i")
_map_runs = native.function("remap_runs", "***q*i", "i")
_detach = native.function("remap_detach", "*")
_Region = ctypes.c_uint64 * 3  # its address in the VMM, its offset in the guest's memory, its size


class NotMapped(VmmError):
    """The VMM has not been touched. After any other failure, its guest must not run again."""


def map_at(pid: int, address: int, size: int, memory: MemoryMap) -> None:
    """Over the memory of a VM that is not running."""
    with _opened(memory.files) as files, _traced(pid) as tracee:
        _map(tracee, _Region(address, 0, size), memory.data, files)


def map_on_load(pid: int, size: int, memory: MemoryMap, begin_loading: Callable[[], None]) -> None:
    """Over each part of a blank file, as soon as the VMM has mapped it, and before it reads any."""
    with _opened(memory.files) as files, _traced(pid) as tracee:
        begin_loading()
        while size > 0:
            native.checked(_await_mapping(tracee, region := _Region()), "tracing the VMM")
            _map(tracee, region, memory.data, files)
            size -= region[2]


def map_of_layer(file: str, data: Extents, zeros: Extents) -> MemoryMap:
    """For laying one layer over what is mapped already."""
    runs = [
        np.column_stack(
            (
                each.starts * BLOCK,
                (each.ends - each.starts) * BLOCK,
                np.full_like(each.ends, source),
            )
        )
        for each, source in ((data, 0), (zeros, ZEROS))
    ]
    return MemoryMap(files=[file], data=np.vstack(runs).tobytes())


def require_can_trace(pid: int) -> None:
    with _traced(pid):
        pass


def _map(tracee: object, region: object, runs: bytes, files: list[int]) -> None:
    given = runs, len(runs) // RUN_BYTES, (ctypes.c_int * len(files))(*files), len(files)
    native.checked(_map_runs(tracee, region, *given), "mapping the guest's memory")


@contextmanager
def _opened(paths: Sequence[str]) -> Iterator[list[int]]:
    with ExitStack() as undo:
        with os_errors_as(NotMapped, "cannot open a layer of its memory"):
            files = [undo.enter_context(open_fd(path, os.O_RDONLY)) for path in paths]
        if not all(stat.S_ISREG(os.fstat(file).st_mode) for file in files):
            raise NotMapped("a layer of its memory left the cache as it was being mapped")
        yield files


@contextmanager
def _traced(pid: int) -> Iterator[object]:
    tracee = ctypes.create_string_buffer(_tracee_bytes())
    if (result := _attach(tracee, pid)) == -errno.EPERM:
        raise NotMapped(
            "the worker may not trace its VMM, as it must to map a guest's memory: detach any "
            "debugger, and allow ptrace (CAP_SYS_PTRACE, or kernel.yama.ptrace_scope below 2)"
        )
    native.checked(result, "tracing the VMM")
    try:
        yield tracee
    finally:
        _detach(tracee)
