"""A Redis of a test's own."""

import subprocess
from contextlib import ExitStack, contextmanager, suppress

import redis

from aenv_workers.images.tools import tethered_process_group
from aenv_workers.supervision.ports import claim_port
from tests.support.waiting import eventually


@contextmanager
def running_redis(folder):
    """Yields its URL."""
    with ExitStack() as undo:
        port, group = claim_port(0, undo), undo.enter_context(tethered_process_group())
        options = {"bind": "127.0.0.1", "port": str(port), "requirepass": "test", "save": ""}
        command = ["redis-server", *(word for k, v in options.items() for word in (f"--{k}", v))]
        server = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, process_group=group
        )
        undo.callback(server.wait, 60)
        undo.callback(server.kill)
        url = f"redis://:test@127.0.0.1:{port}/0"
        eventually(lambda: _answers(url), interval=0.02)
        yield url


def _answers(url):
    with suppress(redis.RedisError), redis.Redis.from_url(url) as client:
        return client.ping()
    return False
