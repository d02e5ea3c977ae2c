"""Celery's worker, for a process that has its own log and its own event loop."""

import warnings
from collections.abc import Iterable
from typing import Any

from celery import signals
from celery.apps import worker as celery_program
from celery.exceptions import SecurityWarning
from kombu import Queue

from aenv_broker.app import App


def make_worker(app: App, name: str, queues: Iterable[Queue]) -> Any:
    """Call its `start` in a thread. It changes Celery's globals, so no client may make one."""
    warnings.simplefilter("ignore", SecurityWarning)  # about root, which the jailer needs
    signals.setup_logging.connect(lambda **_: None, weak=False)  # keeps Celery's hands off it
    # It would put plain text in the log.
    celery_program.safe_say = lambda *_, **__: None  # type: ignore[attr-defined]
    app.conf.task_queues = list(queues)
    # Tasks only hand over to the loop, so one thread is enough, and it keeps each queue in order.
    return app.Worker(
        hostname=name, pool="solo", quiet=True, without_mingle=True, without_gossip=True
    )
