"""A Redis of a test's own."""

import subprocess
from contextlib import ExitStack, contextmanager, suppress

import redis

from aenv_workers.system.sockets import claim_port
from aenv_workers.system.tools import tethered_process_group
from tests.rigs.embedded import frozen
from tests.rigs.waiting import eventually

PASSWORD = "the-tests-redis"


class RedisServer:
    def __init__(self, folder, undo, host="127.0.0.1", tls=None):
        port = claim_port(0, undo)
        self.url = f"redis://:{PASSWORD}@{host}:{port}/0"
        self._options = {"bind": host, "port": str(port), "requirepass": PASSWORD, "save": ""}
        if tls:
            self.url = f"rediss://:{PASSWORD}@{host}:{port}/0?ssl_ca_certs={tls.ca}"
            self._options |= {"port": "0", "tls-port": str(port), "tls-auth-clients": "no"}
            self._options |= {"tls-cert-file": tls.certificate, "tls-key-file": tls.key}
        self._folder = folder
        self._group = undo.enter_context(tethered_process_group())
        self.start()
        undo.callback(self.kill)

    @contextmanager
    def down(self, *, keep_data=True):
        """Without its data it comes back empty, or as it was at a `SAVE` since it last started."""
        if keep_data:
            with redis.Redis.from_url(self.url) as client:
                client.shutdown(save=True)
        self.kill()
        try:
            yield
        finally:
            self.start()

    def frozen(self):
        return frozen(self._process.pid)

    def start(self):
        options = (word for key, value in self._options.items() for word in (f"--{key}", value))
        self._process = subprocess.Popen(
            ["redis-server", *options],
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
            process_group=self._group,
        )
        eventually(self._answers, interval=0.02)
        (self._folder / "dump.rdb").unlink(missing_ok=True)

    def kill(self):
        self._process.kill()
        self._process.wait(60)

    def _answers(self):
        with suppress(redis.RedisError), redis.Redis.from_url(self.url) as client:
            return client.ping()
        return False


@contextmanager
def running_redis(folder):
    """Yields its URL."""
    with ExitStack() as undo:
        yield RedisServer(folder, undo).url
