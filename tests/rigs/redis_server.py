"""A Redis, or a Valkey, of a test's own."""

import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest
import redis

from aenv_workers.system.sockets import claim_port
from aenv_workers.system.tools import tethered_process_group
from tests.rigs.embedded import frozen
from tests.rigs.paths import CHECKOUT
from tests.rigs.waiting import eventually

PASSWORD = "the-tests-redis"


def _find_valkey():
    program = "valkey-server"
    found = shutil.which(program, path=CHECKOUT / ".venv/valkey/bin") or shutil.which(program)
    return found or pytest.skip("Valkey is not installed: see scripts/setup.sh")


class RedisServer:
    def __init__(self, folder, undo, host="127.0.0.1", tls=None, *, valkey=False, **options):
        """Other keywords are its settings, with _ for -."""
        port = claim_port(0, undo)
        self._program = _find_valkey() if valkey else "redis-server"
        self.url = f"redis://:{PASSWORD}@{host}:{port}/0"
        self._options = {"bind": host, "port": str(port), "requirepass": PASSWORD, "save": ""}
        if tls:
            self.url = f"rediss://:{PASSWORD}@{host}:{port}/0?ssl_ca_certs={tls.ca}"
            self._options |= {"port": "0", "tls-port": str(port), "tls-auth-clients": "no"}
            self._options |= {"tls-cert-file": tls.certificate, "tls-key-file": tls.key}
        self._options |= {key.replace("_", "-"): value for key, value in options.items()}
        self._folder = folder
        self._group = undo.enter_context(tethered_process_group())
        self.start()
        undo.callback(self.kill)

    def ask(self, *command):
        with redis.Redis.from_url(self.url, decode_responses=True) as client:
            return client.execute_command(*command)

    def url_with_documented_rights(self, *changes):
        """Of a user who has those of docs/redis.md, until the server restarts."""
        page = (CHECKOUT / "docs/redis.md").read_text()
        rights = re.search(r"^user aenv on >PASSWORD (.*)$", page, re.MULTILINE)[1].split()
        self.ask("ACL", "SETUSER", "aenv", "reset", "on", ">limited", *rights, *changes)
        return self.url.replace(f":{PASSWORD}@", "aenv:limited@")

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
            [self._program, *options],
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
