"""Flower, told about the fleet: how to reach its Redis, and which nodes and queues there are."""

# mypy: disable-error-code="import-untyped"
import asyncio
import gc
import json
import logging
import time
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from itertools import product
from typing import Any

from celery import states
from flower import command, urls
from flower.app import Flower
from flower.options import options
from flower.views import BaseHandler
from tornado.netutil import ssl_options_to_context

from aenv_broker.app import (
    RESULT_PREFIX,
    TASKS_QUEUE,
    App,
    claim_key,
    node_queue,
    queue_depths,
    worker_name,
)
from aenv_broker.connection import connect
from aenv_broker.errors import BrokerUnavailable, ConfigError, NodeUnavailable, SetupError
from aenv_broker.records import NodeRecords
from aenv_broker.records.runners import ATTACHED, RunnerRecords
from aenv_broker.redis_address import RedisAddress
from aenv_broker.settings import Settings
from aenv_workers.system import heap
from aenv_workers.system.processes import stop_event
from aenv_workers.system.sockets import LOOPBACK

log = logging.getLogger(__name__)

_ROUNDS_OF_GRACE = 3  # in which an event may arrive, or a restarted worker take the task up
_ROUND_SECONDS = 3
_OFFLINE_SECONDS = 3600
_REMEMBERED_TASKS = 5000


async def run_flower(settings: Settings) -> None:
    url = settings.require_redis_url("Flower")
    _configure(settings)
    stopping = stop_event()
    async with connect(url) as redis:
        app = App(url, backend=None, max_retries=0)
        flower = Flower(capp=app, options=options, **urls.settings)
        # Its own client knows only what a Celery URL can say.
        flower.broker_uri = str(RedisAddress.parse(url))
        BaseHandler.get_broker = lambda _: _Queues(redis)
        try:
            port = flower.start_http_server()
        except OSError as error:
            raise SetupError(f"Flower cannot listen on port {options.port}: {error}") from None
        log.info("listening on %s port %s", options.address, port)
        flower.events.start()
        async with asyncio.TaskGroup() as group:
            following = group.create_task(_follow_fleet(flower, redis))
            gc.freeze()  # our imports
            tidying = group.create_task(heap.keep_tidy())  # as the tasks that it drops are cycles
            await stopping.wait()
            following.cancel()
            tidying.cancel()
        flower.events.stop()


class StuckTasks:
    """Ending the tasks that Flower would show as running for ever.

    Events are not stored, so an outage loses them, and a worker that is killed sends none.
    """

    def __init__(self, state: Any, redis: Any) -> None:
        self._state = state
        self._redis = redis
        self._overdue: Counter[str] = Counter()

    async def end_overdue(self, boots: Mapping[str, str]) -> None:
        """`boots` has the boot id of each worker that is up."""
        tasks = [task for task in self._state.tasks.values() if task.worker and not task.ready]
        pipeline = self._redis.pipeline(transaction=False)
        for task in tasks:
            # A result can be large, and its status comes first.
            pipeline.get(claim_key(task.uuid)).getrange(RESULT_PREFIX + task.uuid, 0, 20)
        replies = await pipeline.execute()
        earlier, self._overdue = self._overdue, Counter()
        for task, claim, head in zip(tasks, replies[::2], replies[1::2], strict=True):
            boot = boots.get(task.worker.hostname)
            ended = any(status in (head or "") for status in (states.SUCCESS, states.FAILURE))
            if ended or not boot or claim not in (boot, None):
                self._overdue[task.uuid] = earlier[task.uuid] + 1
            if self._overdue[task.uuid] > _ROUNDS_OF_GRACE:
                await self._end(task)

    async def _end(self, task: Any) -> None:
        """If the node reports a success after all, that takes the place of a failure."""
        stored = json.loads(await self._redis.get(RESULT_PREFIX + task.uuid) or "{}")
        if stored.get("status") == states.SUCCESS:
            event = {"type": "task-succeeded"}
        elif stored.get("status") == states.FAILURE:
            event = {"type": "task-failed", "exception": stored["result"]["exc_type"]}
        else:
            event = {"type": "task-failed", "exception": NodeUnavailable.__name__}
        origin = {"uuid": task.uuid, "hostname": task.worker.hostname, "clock": task.clock}
        if not task.ready:
            # Without a time of receipt, so that it is not taken for a sign of the worker's life.
            self._state.event(event | origin | {"timestamp": time.time(), "local_received": None})


class _Queues:
    def __init__(self, redis: Any) -> None:
        self._redis = redis

    async def queues(self, _: Iterable[str]) -> list[dict[str, object]]:
        nodes = await NodeRecords(self._redis).all()
        depths = await queue_depths(self._redis, (node.id for node in nodes))
        lengths = {node_queue(*key).name: length for key, length in depths.items()}
        lengths[TASKS_QUEUE] = await self._redis.llen(TASKS_QUEUE)
        return [{"name": name, "messages": length} for name, length in lengths.items()]


def _configure(settings: Settings) -> None:
    options.address, options.port = LOOPBACK, settings.stack.flower_port
    options.tasks_columns = "name,uuid,state,kwargs,result,exception,args,received,runtime,worker"
    options.max_tasks = _REMEMBERED_TASKS
    options.purge_offline_workers = _OFFLINE_SECONDS
    try:
        command.apply_env_options()
    except ValueError:
        raise ConfigError("a FLOWER_* variable has a value of the wrong type") from None
    options.read_only, options.enable_events = True, False  # the workers always send them
    logins = options.basic_auth or ()
    if not (options.auth or (logins and all(login.partition(":")[2] for login in logins))):
        raise ConfigError("Flower needs a login: set FLOWER_BASIC_AUTH=USER:PASSWORD")
    command.extract_settings()
    if tls := urls.settings.get("ssl_options"):
        try:  # Tornado reads them for each connection, so it would start and then fail them all
            ssl_options_to_context(tls, server_side=True)
        except OSError as error:
            raise ConfigError(f"cannot use FLOWER_CERTFILE and FLOWER_KEYFILE: {error}") from None
    command.setup_logging()


def forget_departed(flower: Any, present: Container[str], last_seen: dict[str, float]) -> None:
    """Each start of a runner has a new name, and Flower by itself forgets only on a page's view."""
    state, now = flower.events.state, time.monotonic()
    for name in state.counter:
        last_seen[name] = now if name in present else last_seen.get(name, now)
    if departed := {name for name, at in last_seen.items() if now - at > _OFFLINE_SECONDS}:
        state.metrics.remove_workers(departed)
        for name, known in product(
            departed, (last_seen, state.counter, state.workers, flower.workers)
        ):
            known.pop(name, None)


async def _follow_fleet(flower: Any, redis: Any) -> None:
    records, stuck_tasks = NodeRecords(redis), StuckTasks(flower.events.state, redis)
    last_seen: dict[str, float] = {}
    while True:
        try:
            boots = {
                worker_name(node.id, index): node.boot_id
                for node in await records.all()
                for index in range(node.workers)
            }
            boots |= {name: name for name in await RunnerRecords(redis).all(attached=True)}
            # By itself it asks the workers about themselves only at its start.
            workers = (name for name in boots if not name.startswith(ATTACHED))
            if any("active_queues" not in flower.workers.get(name, ()) for name in workers):
                flower.update_workers()
            await stuck_tasks.end_overdue(boots)
            forget_departed(flower, boots.keys(), last_seen)
        except BrokerUnavailable as error:
            log.warning("%s", error)
        await asyncio.sleep(_ROUND_SECONDS)
