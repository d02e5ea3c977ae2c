"""The worker process: Celery consumes in one thread, and the node runs on a loop in another.

The main thread only starts and stops them, so a stop never waits for a Redis that hangs.
"""

import asyncio
import gc
import logging
import secrets
import signal
import threading
import warnings
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar, get_args

from celery import signals
from celery.apps import worker as celery_program
from celery.exceptions import SecurityWarning
from celery.worker import state as celery_state

from aenv_broker.app import Lane, make_app, node_queue, worker_name
from aenv_broker.concurrency import log_failure
from aenv_tasks.events import BatchingConsumer
from aenv_tasks.outcomes import Reporter
from aenv_tasks.runner import TaskRunner
from aenv_workers.boot_files import ensure_boot_files
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.vmm.selection import Selector
from aenv_workers.worker.service import NodeService

log = logging.getLogger(__name__)

T = TypeVar("T")

_REPORTING_SECONDS = 5
_CELERY_SECONDS = 2
_SIGNAL_SECONDS = 0.25  # a signal that another thread took is handled only when this one wakes


def run_worker(configuration: NodeConfiguration) -> None:
    settings, cache = configuration.settings, configuration.cache
    boot_files = partial(ensure_boot_files, cache, settings.guest)
    selector = Selector(cache, configuration.layout.folder, boot_files, settings.node.emulate)
    choice = selector.choose(settings.node.vmm)
    log.info("using %s. %s", choice.vmm.platform, choice.reason)

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="node", daemon=True).start()
    boot_id = secrets.token_hex(8)
    service = NodeService(configuration, choice.vmm, boot_id)
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(service.stopping.set))

    runner = None
    _on(loop, service.start())
    if not service.stopping.is_set():
        runner, worker = _make_consumer(configuration, service, loop, boot_id)
        gc.freeze()  # or each full collection, in the middle of some call, would walk our imports
        consuming = ThreadPoolExecutor(1, "celery").submit(worker.start)
        consuming.add_done_callback(log_failure)
        while not service.stopping.is_set():
            if wait([consuming], _SIGNAL_SECONDS).done and not service.stopping.is_set():
                return  # leave the VMs for the next worker to adopt
        celery_state.should_stop = 0  # type: ignore[assignment]
        wait([consuming], _CELERY_SECONDS)

    log.info("stopping")
    if _on(loop, service.stop()) and runner:
        runner.drain(_REPORTING_SECONDS)
    _on(loop, service.close())
    if service.refusal:
        raise service.refusal


def _on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    outcome = asyncio.run_coroutine_threadsafe(work, loop)
    while not wait([outcome], _SIGNAL_SECONDS).done:
        pass
    return outcome.result()


def _make_consumer(
    configuration: NodeConfiguration,
    service: NodeService,
    loop: asyncio.AbstractEventLoop,
    boot_id: str,
) -> tuple[TaskRunner, Any]:
    hostname = worker_name(configuration.node)
    warnings.simplefilter("ignore", SecurityWarning)  # about root, which the jailer needs
    app = make_app(configuration.redis_url)
    app.conf.task_queues = [node_queue(configuration.node, lane) for lane in get_args(Lane)]
    app.conf.worker_consumer = BatchingConsumer
    reporter = Reporter(app, hostname, service.metrics.observe)
    runner = TaskRunner(app, service.handlers, loop, reporter, boot_id)
    service.metrics.open_operations.set_function(lambda: runner.open_operations)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # keeps Celery's hands off it
    # It would put plain text in the log.
    celery_program.safe_say = lambda *_, **__: None  # type: ignore[attr-defined]
    signals.worker_ready.connect(lambda **_: _on(loop, service.advertise()), weak=False)
    # Tasks only hand over to the loop, so one thread is enough, and it keeps each queue in order.
    worker: Any = app.Worker(
        hostname=hostname, pool="solo", quiet=True, without_mingle=True, without_gossip=True
    )
    return runner, worker
