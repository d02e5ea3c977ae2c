"""Flower, told about the fleet: how to reach its Redis, and which nodes and queues there are."""

# mypy: disable-error-code="import-untyped"

import asyncio
import logging
from collections.abc import Iterable
from typing import Any

from flower import command, urls
from flower.app import Flower
from flower.options import options
from flower.views import BaseHandler

from aenv_broker.app import make_app, node_queue, queue_depths, worker_name
from aenv_broker.connection import connect
from aenv_broker.errors import BrokerUnavailable, ConfigError, SetupError
from aenv_broker.records import NodeRecords
from aenv_broker.redis_address import RedisAddress
from aenv_broker.settings import Settings
from aenv_workers.monitoring.loose_ends import LooseEnds
from aenv_workers.supervision.child import stop_event
from aenv_workers.supervision.ports import LOOPBACK

log = logging.getLogger(__name__)

_ROUND_SECONDS = 3


async def run_flower(settings: Settings) -> None:
    if not settings.redis_url:
        raise ConfigError("Flower needs redis_url, or AENV_REDIS_URL; `aenv up` starts a Redis")
    _configure(settings)
    stopping = stop_event()
    async with connect(settings.redis_url) as redis:
        app = make_app(settings.redis_url, with_backend=False)
        flower = Flower(capp=app, options=options, **urls.settings)
        # Its own client knows only what a Celery URL can say.
        flower.broker_uri = str(RedisAddress.parse(settings.redis_url))
        BaseHandler.get_broker = lambda _: _Queues(redis)
        try:
            port = flower.start_http_server()
        except OSError as error:
            raise SetupError(f"Flower cannot listen on port {options.port}: {error}") from None
        log.info("listening on %s port %s", options.address, port)
        flower.events.start()
        async with asyncio.TaskGroup() as group:
            following = group.create_task(_follow_fleet(flower, redis))
            await stopping.wait()
            following.cancel()
        flower.events.stop()


def _configure(settings: Settings) -> None:
    options.address, options.port = LOOPBACK, settings.stack.flower_port
    options.tasks_columns = "name,uuid,state,args,received,runtime,worker,exception"
    try:
        command.apply_env_options()
    except ValueError:
        raise ConfigError("a FLOWER_* variable has a value of the wrong type") from None
    options.read_only, options.enable_events = True, False  # the workers always send them
    logins = options.basic_auth or ()
    if not (options.auth or (logins and all(login.partition(":")[2] for login in logins))):
        raise ConfigError("Flower needs a login: set FLOWER_BASIC_AUTH=USER:PASSWORD")
    command.extract_settings()
    command.setup_logging()


class _Queues:
    def __init__(self, redis: Any) -> None:
        self._redis = redis

    async def queues(self, _: Iterable[str]) -> list[dict[str, object]]:
        nodes = await NodeRecords(self._redis).all()
        depths = await queue_depths(self._redis, (node.id for node in nodes))
        return [{"name": node_queue(*key).name, "messages": n} for key, n in depths.items()]


async def _follow_fleet(flower: Any, redis: Any) -> None:
    records, loose_ends = NodeRecords(redis), LooseEnds(flower.events.state, redis)
    while True:
        try:
            boots = {worker_name(node.id): node.boot_id for node in await records.all()}
            # By itself it asks the workers about themselves only at its start.
            if any("active_queues" not in flower.workers.get(name, ()) for name in boots):
                flower.update_workers()
            await loose_ends.tie(boots)
        except BrokerUnavailable as error:
            log.warning("%s", error)
        await asyncio.sleep(_ROUND_SECONDS)
