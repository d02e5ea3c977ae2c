"""Nodes that share nothing but Redis and a bucket, each run by `aenv worker` in its own home."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count

import redis
import yaml

from aenv_broker import rpc
from aenv_broker.connection import connect
from aenv_broker.records import NodeRecords
from aenv_broker.rpc import NoArguments
from aenv_client import Fleet
from aenv_tasks.data_connection import open_data_connection
from aenv_tasks.data_port import READ_NODE_METRICS
from aenv_workers.store.repository import Repository
from tests.rigs.embedded import LOOPBACK_IMAGES, Embedded, frozen
from tests.rigs.redis_server import RedisServer
from tests.rigs.s3 import open_bucket
from tests.rigs.targets import NODE_SETTINGS
from tests.rigs.waiting import eventually

_NODE = {
    "vmm": "qemu",
    "default_resources": {"memory_mb": 256},
    "lease_seconds": 4,
    "max_microvms": 128,
    "release_after_seconds": 3600,
    "spare_vmms": NODE_SETTINGS["spare_vmms"],
}


class Node(Embedded):
    def __init__(self, cluster, home, settings):
        super().__init__(home)
        self.id = settings["node"]["id"]
        self.folder = home / "nodes" / self.id
        self._cluster = cluster
        self._keeper = None
        self.prefix = []
        """A command that runs `aenv worker`, and passes signals on to it."""
        home.mkdir()
        (home / "agentenv.yaml").write_text(yaml.safe_dump(settings))

    def start(self):
        self.launch()
        eventually(self.info)

    def launch(self):
        with (self.home.parent / f"{self.id}.log").open("ab") as log:
            self._keeper = subprocess.Popen(
                [*self.prefix, self.program, "worker"],
                cwd=self.home,
                env=self.env,
                stdout=log,
                stderr=log,
            )

    @property
    def has_exited(self):
        return self._keeper.poll() is not None

    def info(self):
        assert self._keeper.poll() is None, (self.home.parent / f"{self.id}.log").read_text()
        return next((n for n in self._cluster.fleet.nodes().get() if n.id == self.id), None)

    def kill(self, role):
        """The keeper starts the part again. This returns at once."""
        os.kill(self.pid_of(role), signal.SIGKILL)

    def frozen(self):
        """All of its processes stand still meanwhile."""
        return frozen(*self.processes())

    def crash(self):
        """With no warning. Its disk is left, and it can be started again."""
        self.kill_outright()
        if self._keeper:
            self._keeper.wait(60)

    def terminate(self):
        self._keeper.terminate()

    def await_exit(self):
        self._keeper.wait(120)

    def stop(self):
        """Returns the seconds that it took."""
        began = time.monotonic()
        self.terminate()
        self.await_exit()
        return time.monotonic() - began

    def destroy(self):
        """With no warning, and with its disk."""
        self.crash()
        if self.home.exists():
            self.output("down")  # for the mount
            shutil.rmtree(self.home)

    def await_lapse(self):
        eventually(lambda: self.id not in [node.id for node in self._cluster.fleet.nodes().get()])

    def traces(self):
        """The files of its microVMs, their disks and their records."""
        folders = (self.folder / name for name in ("vms", "tops", "records"))
        return [path for folder in folders for path in folder.glob("*")]

    def spares(self):
        """The folders of VMMs without a guest, but no more of them than it says it keeps."""

        async def read_metrics():
            async with connect(self._cluster.redis_url) as redis:
                info, key = await NodeRecords(redis).data_access(self.id)
            streams = await open_data_connection(info, key)
            with closing(streams[1]):
                return (await rpc.call(streams, READ_NODE_METRICS, NoArguments())).data

        metrics = asyncio.run(asyncio.wait_for(read_metrics(), 30))
        kept = int(re.search(rb"^aenv_spare_vmms\S* (\d+)", metrics, re.MULTILINE)[1])
        folders = self.folder.glob("vms/*")
        return [each for each in folders if not (each / "handover.json").exists()][:kept]

    def cached_bytes(self, kind=""):
        """As the filesystem counts them."""
        used = 0
        for path in (self.folder / "cache" / kind).rglob("*"):
            with suppress(FileNotFoundError):
                used += path.stat().st_blocks * 512
        return used


class Cluster:
    def __init__(self, folder, bucket_settings, undo, host="127.0.0.1", tls=None):
        self.bucket_settings = bucket_settings
        self.bucket = open_bucket(bucket_settings)
        self.redis_server = server = RedisServer(folder, undo, host, tls)
        self.redis_url, self.redis_down = server.url, server.down
        self.redis = undo.enter_context(redis.Redis.from_url(self.redis_url))
        self.fleet = undo.enter_context(Fleet.connect(self.redis_url))
        self._folder = folder
        self._undo = undo
        self._numbers = count(1)

    def add_node(self, **settings):
        (added := self.new_node(**settings)).start()
        return added

    def new_node(self, *, endpoint=None, cache_size_gb=100, outage_seconds=45, images=None, **node):
        """It is not started. Other keywords are the keys of `node` in its agentenv.yaml."""
        name, s3 = f"node-{next(self._numbers)}", self.bucket_settings
        s3 = s3 | {"endpoint": endpoint or s3["endpoint"]}
        overlaybd = {"s3": s3, "cache_size_gb": cache_size_gb}
        settings = {
            "redis_url": self.redis_url,
            "node": {**_NODE, **node, "id": name},
            "storage": {"overlaybd": overlaybd, "outage_seconds": outage_seconds},
            "images": LOOPBACK_IMAGES | (images or {}),
        }
        added = Node(self, self._folder / name, settings)
        self._undo.callback(added.destroy)
        return added

    def stored_bytes(self):
        folders = ("packs", "layers", "snapshots", "templates", "filesystems", "working-sets")
        return sum(listed.size for folder in folders for listed in self.bucket.list(folder))

    def saved(self):
        """The ids of the snapshots and paused sandboxes' states that the repository has."""
        ids = Repository(self.bucket).snapshot_ids()
        return {id_ for id_ in ids if id_.startswith(("snap-", "paused-"))}

    def settle(self, node):
        """Wait for its uploads."""
        eventually(lambda: not any((node.folder / "staging").glob("*.manifest")))


@contextmanager
def running_cluster(folder, s3):
    with ExitStack() as undo:
        yield Cluster(folder, s3.new_bucket(), undo, s3.host, s3.tls)
