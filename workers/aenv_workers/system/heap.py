"""Keeps a long-lived process's memory close to what it really uses."""

import asyncio
import ctypes
import gc

from aenv_workers.system.background import every

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")  # musl keeps nothing that was freed
_M_ARENA_MAX = -8
_TIDYING_SECONDS = 30


def share_one_arena() -> None:
    """Before any thread starts. glibc would give each an arena whose top it never trims."""
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)


async def tidy() -> None:
    """Left to itself, Python lets reference cycles pile up, and glibc keeps what was freed."""
    gc.collect()
    if _IS_GLIBC:
        await asyncio.to_thread(_libc.malloc_trim, ctypes.c_size_t(0))


async def keep_tidy() -> None:
    await every(_TIDYING_SECONDS, tidy)
