"""One supervisor for each folder."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_broker.errors import SetupError

_TRIES = 10  # a client that checks whether we are running holds the lock for an instant


@contextmanager
def sole_owner(lock_file: Path, what: str) -> Iterator[None]:
    lock_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with lock_file.open("a") as lock:
        for _ in range(_TRIES):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.01)
        else:
            raise SetupError(f"{what} is already running in {lock_file.parent}")
        yield
