"""The baseline for a queued call: a task that does nothing, on Celery as it comes.

Only its pool is chosen. Solo is the quickest, and is what nodes use.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery import Celery

_URL = "AENV_BENCH_REDIS_URL"
_SECONDS = 300


def _nothing() -> None:
    pass


def _make_app(redis_url: str) -> tuple[Celery, Any]:
    app = Celery("noop", broker=redis_url, backend=redis_url, set_as_current=False)
    return app, app.task(name="noop", shared=False)(_nothing)


@contextmanager
def noop_worker(redis_url: str) -> Iterator[tuple[Callable[[], None], int]]:
    """Yields a function that makes one round trip, and the worker's pid."""
    app, task = _make_app(redis_url)
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env={**os.environ, _URL: redis_url},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def round_trip() -> None:
        task.delay().get(_SECONDS)

    try:
        round_trip()
        yield round_trip, worker.pid
    finally:
        worker.kill()
        worker.wait(_SECONDS)
        app.close()


if __name__ == "__main__":
    _make_app(os.environ[_URL])[0].worker_main(
        ["worker", "--pool=solo", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    )
