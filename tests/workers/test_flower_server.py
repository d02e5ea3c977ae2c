"""What Flower is told of tasks whose last event never came, and of workers that have gone."""

import asyncio
import time
import weakref
from types import SimpleNamespace

from celery.events.state import State
from flower.events import EventsState
from prometheus_client import generate_latest

from aenv_broker.app import PROGRESS, App, claim_key
from aenv_broker.connection import connect
from aenv_broker.errors import NotFound
from aenv_workers.flower_server import StuckTasks, forget_departed
from aenv_workers.system import heap
from tests.rigs.redis_server import running_redis


def test_a_task_ends_as_its_result_says_or_with_its_worker(tmp_path):
    state = State()

    async def watch(url):
        async with connect(url) as redis:
            stuck_tasks = StuckTasks(state, redis)
            for _ in range(10):
                await stuck_tasks.end_overdue({"aenv@up": "this-boot"})

    with running_redis(tmp_path) as url, App(url) as app:
        for task in ("succeeded", "failed", "running", "unclaimed", "restarted", "lost"):
            worker, now = "aenv@down" if task == "lost" else "aenv@up", time.time()
            origin = {"hostname": worker, "clock": 1, "timestamp": now, "local_received": now}
            state.event({"type": "task-started", "uuid": task, **origin})
            if task != "unclaimed":
                boot = "earlier-boot" if task == "restarted" else "this-boot"
                app.backend.client.set(claim_key(task), boot)
        app.backend.mark_as_done("succeeded", {"stdout": "FAILURE"})
        app.backend.mark_as_failure("failed", NotFound("a secret path"))
        app.backend.store_result("running", "SUCCESS", PROGRESS)
        heartbeats = list(state.workers["aenv@down"].heartbeats)
        asyncio.run(watch(url))

    assert {id_: (task.state, task.exception) for id_, task in state.tasks.items()} == {
        "succeeded": ("SUCCESS", None),
        "failed": ("FAILURE", "NotFound"),
        "running": ("STARTED", None),
        "unclaimed": ("STARTED", None),
        "restarted": ("FAILURE", "NodeUnavailable"),
        "lost": ("FAILURE", "NodeUnavailable"),
    }
    assert state.workers["aenv@down"].heartbeats == heartbeats


def test_a_worker_is_forgotten_an_hour_after_it_left():
    state, names, now = EventsState(), ("idle", "just-left", "long-gone"), time.time()
    for name in names:
        origin = {"hostname": name, "clock": 1, "timestamp": now, "local_received": now}
        state.event({"type": "worker-online", **origin})
    flower = SimpleNamespace(events=SimpleNamespace(state=state), workers=dict.fromkeys(names))
    last_seen = dict.fromkeys(("idle", "long-gone"), time.monotonic() - 3601)

    forget_departed(flower, {"idle"}, last_seen)

    for known in (state.workers, state.counter, flower.workers, last_seen):
        assert set(known) == {"idle", "just-left"}
    assert b"just-left" in (metrics := generate_latest()) and b"long-gone" not in metrics


def test_tasks_that_flower_has_dropped_do_not_pile_up():
    state, alive = EventsState(max_tasks_in_memory=20), weakref.WeakSet()
    for number in range(32):
        origin = {"hostname": "node", "clock": number, "timestamp": 1, "local_received": 1}
        state.event({"type": "task-received", "uuid": str(number), "name": "exec", **origin})
        alive.add(state.tasks[str(number)])
    asyncio.run(heap.tidy())
    assert len(alive) == 20
