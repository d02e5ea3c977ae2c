"""Work that must be done before the interpreter exits, while threads can still help with it."""

import atexit
import concurrent.futures.thread  # noqa: F401  (its own hook must come first, so that it runs last)
import os
import sys
import threading
from collections.abc import Callable

_callbacks: set[Callable[[], None]] = set()

register, unregister = _callbacks.add, _callbacks.discard


def _run() -> None:
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for callback in _callbacks.copy():
            callback()


# By the time of `atexit`, asyncio has no threads to resolve names or read files with, and a child
# of multiprocessing never gets there. It still serves threads that outlive the main one.
threading._register_atexit(_run)  # type: ignore[attr-defined]
atexit.register(_run)
os.register_at_fork(after_in_child=_callbacks.clear)
