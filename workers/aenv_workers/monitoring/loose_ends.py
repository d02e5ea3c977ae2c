"""Ending the tasks that Flower would show as running for ever.

Events are not stored, so an outage loses them, and a worker that is killed sends none.
"""

import json
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from celery import states

from aenv_broker.app import RESULT_PREFIX
from aenv_broker.claims import claim_key
from aenv_broker.connection import reaching_redis
from aenv_broker.errors import NodeUnavailable

_ROUNDS_OF_GRACE = 3  # in which an event may arrive, or a restarted worker take the task up


class LooseEnds:
    def __init__(self, state: Any, redis: Any) -> None:
        self._state = state
        self._redis = redis
        self._overdue: Counter[str] = Counter()

    async def tie(self, boots: Mapping[str, str]) -> None:
        """`boots` has the boot id of each worker that is up."""
        tasks = [task for task in self._state.tasks.values() if task.worker and not task.ready]
        pipeline = self._redis.pipeline(transaction=False)
        for task in tasks:
            # A result can be large, and its status comes first.
            pipeline.get(claim_key(task.uuid)).getrange(RESULT_PREFIX + task.uuid, 0, 20)
        with reaching_redis():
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
        with reaching_redis():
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
