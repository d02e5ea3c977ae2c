"""A process's one connection to its fleet. Frameworks make an environment for each episode."""

import atexit
import os
import threading
from contextlib import suppress

from aenv_client._fleet import Fleet, find_redis_url

_fleets: dict[str, Fleet] = {}
_lock = threading.Lock()


def shared_fleet() -> Fleet:
    url = find_redis_url()
    with _lock:
        if url not in _fleets:
            _fleets[url] = Fleet.connect(url)
        return _fleets[url]


@atexit.register
def _close_all() -> None:
    for fleet in _fleets.values():
        # Python now starts no thread, so a job's kills cannot be sent. It has been marked as ended
        # by then, and the nodes see to the rest.
        with suppress(RuntimeError):
            fleet.close()


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.Lock()
    _fleets.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
