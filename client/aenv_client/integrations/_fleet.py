"""A process's one connection to its fleet. Frameworks make an environment for each episode."""

import atexit
import os
import threading
from contextlib import suppress

from aenv_broker import errors
from aenv_client.fleet import Fleet, find_redis_url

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
    # Python now starts no thread, so a job's kills may not be sent. That is no surprise to log: it
    # has been marked as ended by then, and the nodes see to the rest.
    errors.log.addFilter(
        lambda record: not (record.exc_info and record.exc_info[0] is RuntimeError)
    )
    for fleet in _fleets.values():
        with suppress(errors.AenvError):
            fleet.close()


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.Lock()
    _fleets.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
