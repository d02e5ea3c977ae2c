"""The worker processes. In each, Celery consumes in one thread, and all else runs on a loop.

The first is the lead, and forks the others. They live and die together: if any exits, all do, and
the keeper starts a new lead, whose workers adopt the VMs.
"""

import asyncio
import gc
import logging
import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, NoReturn, get_args

import uvloop
from celery import signals
from celery.worker import state as celery_state

from aenv_broker.app import App, Lane, node_queue, worker_name
from aenv_broker.concurrency import log_failure
from aenv_tasks.outcomes import Reporter
from aenv_tasks.runner import TaskRunner
from aenv_tasks.worker import make_worker
from aenv_workers.boot_files.fleet import boot_files_to_probe
from aenv_workers.machine.ledger import Ledger
from aenv_workers.system import heap
from aenv_workers.system.configuration import NodeConfiguration
from aenv_workers.system.processes import fork, on_exit
from aenv_workers.system.sockets import serve_locally
from aenv_workers.vmm.selection import Selector
from aenv_workers.worker.data_socket import listen
from aenv_workers.worker.lead import Lead
from aenv_workers.worker.service import Common, Worker

log = logging.getLogger(__name__)

_BLOCKING_CALLS = 256  # so that those which wait for S3 do not hold up a capture
_ALLOCATIONS_A_COLLECTION = 50_000  # so that most operations end before one finds their objects
_REPORTING_SECONDS = 5
_CELERY_SECONDS = 2


def run_workers(configuration: NodeConfiguration) -> None:
    heap.share_one_arena()
    settings, cache, count = (
        configuration.settings,
        configuration.cache,
        configuration.share.workers,
    )
    boot_files = partial(boot_files_to_probe, cache, settings)
    node, folder = settings.node, configuration.layout.folder
    choice = Selector(cache, folder, boot_files, node.emulate, node.cpu_template).choose(node.vmm)
    log.info("using %s. %s", choice.vmm.platform, choice.reason)
    if choice.caveat:
        log.warning("%s", choice.caveat)
    common = Common(
        vmm=choice.vmm,
        ledger=Ledger(count),
        boot_id=secrets.token_hex(8),
        lead_pid=os.getpid(),
        data_socket=listen(settings.node),
    )
    gc.freeze()  # or each full collection would walk our imports, and so copy them in every fork
    others = [fork(partial(_run, configuration.for_worker(n), common, [])) for n in range(1, count)]
    _run(configuration, common, others)


def _run(configuration: NodeConfiguration, common: Common, others: list[int]) -> None:
    """`asyncio.run` would afterwards await the threads that are still trying to reach Redis."""
    common.ledger.worker = configuration.share.index
    loop = uvloop.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_BLOCKING_CALLS))
    loop.run_until_complete(_live(configuration, common, others))


async def _live(configuration: NodeConfiguration, common: Common, others: list[int]) -> None:
    worker, index = Worker(configuration, common), configuration.share.index
    lead = None if index else Lead(worker)
    # Only the lead heeds it, so that they stop in order even if each is signalled.
    on_signal = lead.stopping.set if lead else lambda: None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, on_signal)
    for pid in others:
        on_exit(pid, partial(_abort, "another worker has exited"))
    worker.background.start(_consume(worker, common)).add_done_callback(_abort_if_failed)
    async with serve_locally(worker.for_peers, configuration.layout.worker_socket(index)):
        await (lead.run() if lead else asyncio.Future())


async def _consume(worker: Worker, common: Common) -> None:
    await worker.serving.wait()
    runner, consumer = _make_consumer(worker, common)
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    worker.background.start(heap.keep_tidy())
    consuming = asyncio.wrap_future(ThreadPoolExecutor(1, "celery").submit(consumer.start))
    consuming.add_done_callback(log_failure)

    async def stop_consuming() -> None:
        celery_state.should_stop = 0  # type: ignore[assignment]
        await asyncio.wait([consuming], timeout=_CELERY_SECONDS)

    worker.stop_consuming = stop_consuming
    worker.finish_reporting = partial(runner.drain, _REPORTING_SECONDS)
    await asyncio.wait([consuming])
    if not worker.stopping.is_set():
        _abort("Celery has stopped")


def _abort_if_failed(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception():
        _abort("Celery did not start")


def _abort(why: str) -> NoReturn:
    """The VMs are left for the next workers to adopt."""
    log.error(why)
    os._exit(1)


def _make_consumer(worker: Worker, common: Common) -> tuple[TaskRunner, Any]:
    configuration, loop = worker.configuration, asyncio.get_running_loop()
    node, share = configuration.node, configuration.share
    hostname = worker_name(node, share.index)
    app = App(configuration.redis_url)
    redis = worker.multiplexer
    reporter = Reporter(configuration.redis_url, redis, hostname, worker.metrics.observe)
    subjects = worker.job_of, worker.waited_by
    runner = TaskRunner(
        app, worker.handlers, loop, redis, reporter, common.boot_id, share, *subjects
    )
    worker.metrics.open_operations.set_function(lambda: runner.open_operations)

    def advertise(**_: object) -> None:
        asyncio.run_coroutine_threadsafe(worker.advertise(), loop).result()

    signals.worker_ready.connect(advertise, weak=False)
    queues = (node_queue(node, *each) for each in product(get_args(Lane), share.shards))
    return runner, make_worker(app, hostname, queues)
