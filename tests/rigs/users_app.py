"""A user's own Celery app, on the fleet's Redis. Its tasks leave a trace there."""

import json
import os

import redis
from celery import Celery

QUEUES = "mine,routed,chosen"


def make(url):
    app = Celery("users", broker=url, backend=url)
    app.conf.update(task_default_queue="mine", task_routes={"routed": {"queue": "routed"}})

    def trace(key, value):
        redis.Redis.from_url(url).rpush(f"trace:{key}", json.dumps(value))
        return value

    @app.task(name="note", shared=False)
    def note(value, key):
        return trace(key, value)

    @app.task(name="routed", bind=True, shared=False)
    def routed(self, _):
        return self.request.delivery_info["routing_key"]

    @app.task(name="chosen", queue="chosen", bind=True, shared=False)
    def chosen(self, earlier):
        return [earlier, self.request.delivery_info["routing_key"]]

    @app.task(name="on_error", shared=False)
    def on_error(request, error, traceback):
        trace("errors", [request["id"], error])

    @app.task(name="use_the_fleet", shared=False)
    def use_the_fleet(sandbox):
        from kombu import pools
        from kombu.transport.virtual import QoS

        from aenv_client import Fleet

        pools.set_limit(7)
        with Fleet.connect(url) as fleet:
            output = fleet.sandbox(sandbox).get().exec("echo hi").get().stdout.decode()
            fleet.tasks.refresh.delay(sandbox)
        return [output, QoS.restore_at_shutdown, pools.get_limit()]

    return app


if url := os.environ.get("USERS_REDIS_URL"):
    app = make(url)
