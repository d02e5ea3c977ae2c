"""The worker process: Celery consumes in the main thread, and the node runs on a loop beside it."""

import asyncio
import gc
import logging
import secrets
import threading
import warnings
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar, get_args

from celery import signals
from celery.apps import worker as celery_program
from celery.exceptions import SecurityWarning

from aenv_broker.app import Lane, make_app, node_queue, worker_name
from aenv_tasks.events import BatchingConsumer
from aenv_tasks.outcomes import Reporter
from aenv_tasks.runner import TaskRunner
from aenv_workers.configuration import NodeConfiguration
from aenv_workers.images.boot_files import ensure_boot_files
from aenv_workers.node_service import NodeService
from aenv_workers.vmm.selection import Selector

log = logging.getLogger(__name__)

T = TypeVar("T")

_REPORTING_SECONDS = 5


def run_worker(configuration: NodeConfiguration) -> None:
    settings, cache = configuration.settings, configuration.cache
    boot_files = partial(ensure_boot_files, cache, settings.guest)
    selector = Selector(cache, configuration.layout.folder, boot_files, settings.node.emulate)
    choice = selector.choose(settings.node.vmm)
    log.info("using %s. %s", choice.vmm.platform, choice.reason)

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="node", daemon=True).start()

    def on_loop(work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    boot_id, hostname = secrets.token_hex(8), worker_name(configuration.node)
    service = NodeService(configuration, choice.vmm, boot_id)
    try:
        on_loop(service.start())
    except BaseException:
        on_loop(service.abandon())
        raise

    warnings.simplefilter("ignore", SecurityWarning)  # about root, which the jailer needs
    app = make_app(configuration.redis_url)
    app.conf.task_queues = [node_queue(configuration.node, lane) for lane in get_args(Lane)]
    app.conf.worker_consumer = BatchingConsumer
    reporter = Reporter(app, hostname, service.metrics.observe)
    runner = TaskRunner(app, service.node, loop, reporter, boot_id)
    service.metrics.open_operations.set_function(lambda: runner.open_operations)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # keeps Celery's hands off it
    # It would put plain text in the log.
    celery_program.safe_say = lambda *_, **__: None  # type: ignore[attr-defined]
    signals.worker_ready.connect(lambda **_: on_loop(service.advertise()), weak=False)
    # Tasks only hand over to the loop, so one thread is enough, and it keeps each queue in order.
    worker: Any = app.Worker(
        hostname=hostname, pool="solo", quiet=True, without_mingle=True, without_gossip=True
    )
    gc.freeze()  # or each full collection, in the middle of some call, would walk all our imports
    worker.start()
    if worker.exitcode:
        return  # not asked to stop: leave the VMs for the next worker to adopt

    log.info("stopping")
    on_loop(service.stop())
    runner.drain(_REPORTING_SECONDS)
    on_loop(service.close())
