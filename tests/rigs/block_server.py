"""A real block server in this process, behind blocking calls."""

import asyncio
import mmap
import os
import threading
from contextlib import ExitStack, contextmanager

from aenv_broker.settings import Settings
from aenv_workers.blockserver import calls as calls
from aenv_workers.blockserver.server import BlockServer
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.publishing import publish_layer
from aenv_workers.store.repository import PACKS, Repository
from aenv_workers.store.staging import Staging
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.fusermount import mount, unmount

SECONDS = 60


class GatedBucket(FolderBucket):
    """Its packs can be read only once `gate` is set."""

    def __init__(self, folder):
        super().__init__(folder)
        self.gate = threading.Event()
        self.asked = threading.Event()

    def get(self, key, span=None):
        if key.startswith(PACKS):
            self.asked.set()
            assert self.gate.wait(2 * SECONDS)
        return super().get(key, span)


class Blocks:
    def __init__(self, folder, storage, undo):
        self.layout = layout = NodeLayout(folder)
        for needed in (layout.exports, layout.tops, layout.devices):
            needed.mkdir(parents=True, exist_ok=True)
        self.staging = Staging(layout.staging)
        self.staging.prepare()
        self.bucket = GatedBucket(folder / "repository")
        self.bucket.prepare()

        self._loop = asyncio.new_event_loop()
        undo.callback(self._loop.close)
        _run_in_thread(self._loop.run_forever, undo)
        undo.callback(self._loop.call_soon_threadsafe, self._loop.stop)

        async def make():
            settings = Settings.model_validate({"storage": storage})
            return BlockServer(device, layout, Repository(self.bucket), settings)

        device = mount(layout.exports)
        undo.callback(os.close, device)
        undo.callback(unmount, layout.exports)
        self._server = self._await(make())
        _run_in_thread(self._server.folder.serve, undo)
        undo.callback(unmount, layout.exports)  # which ends that thread
        undo.callback(self._server.close)
        undo.callback(self.clear)

    @property
    def custodian(self):
        """The process id of ublk's."""
        return self._server._exports._ublk._custodian._process.pid

    def layer(self, content):
        (file := self.layout.folder / "new").write_bytes(content)
        with file.open("rb") as opened:
            return self.staging.add_layer(file, Extents.of_sparse_file(opened.fileno()))

    def distant_layer(self, content):
        """One whose data does not arrive until the bucket's gate is set."""
        layer = self.layer(content)
        publish_layer(layer, self.staging, Repository(self.bucket), threading.Event())
        self.staging.remove_layer(layer)
        return layer

    def keep_memory(self, layer):
        """As after its upload."""
        publish_layer(layer, self.staging, Repository(self.bucket), threading.Event())
        self._call("cache_layer", calls.Uploaded(layer=layer, is_memory=True))
        self.staging.remove_layer(layer)

    def stalled(self, holder):
        """Each request to its disk holds a thread meanwhile, as a slow host's disk would."""
        return self._server._holdings[holder].volume.disk._without_requests()

    def blank(self, holder, size):
        return self._call("export_disk", calls.ExportRequest(holder=holder, size=size)).path

    def fill(self, holder, *layers, memory=None):
        return self._call("fill", calls.FillRequest(holder=holder, disk=layers, memory=memory))

    def disk(self, holder, size, *layers):
        path = self.blank(holder, size)
        self.fill(holder, *layers)
        return path

    def memory(self, holder, size, *layers, process=0):
        self.blank(holder, BLOCK)
        return self.fill(holder, memory=calls.Memory(layers=layers, size=size, process=process))

    def memory_again(self, holder, size, *layers):
        memory = calls.Memory(layers=layers, size=size, process=0)
        return self._call("map_memory", calls.MapRequest(holder=holder, memory=memory))

    def seal(self, holder, process=0):
        return self._call("seal", calls.SealRequest(holder=holder, process=process)).layers

    def rebase(self, holder, before, after):
        self._call("rebase", calls.RebaseRequest(holder=holder, before=before, after=after))

    def scrub(self):
        self._await(self._server.scrub())

    def abandon(self, holder):
        self._call("abandon", calls.Holder(holder=holder))

    def release(self, holder):
        self._call("release", calls.Holder(holder=holder))

    def clear(self):
        self._call("release_all_but", calls.Holders(holders=[]))
        self.bucket.gate.set()

    def faults(self):
        """Waits for the first."""
        return self._call("await_faults", calls.Holders(holders=[])).faults

    def _call(self, method, request):
        return self._await(getattr(self._server, method)(request))

    def _await(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(2 * SECONDS)


@contextmanager
def block_server(folder, **storage):
    with ExitStack() as undo:
        yield Blocks(folder, storage, undo)


def opened(path, flags=0):
    return open(path, "r+b", 0, opener=lambda name, mode: os.open(name, mode | flags))


def read_uncached(path, size, offset):
    with opened(path, os.O_DIRECT) as disk, mmap.mmap(-1, size) as aligned:
        return aligned[: os.preadv(disk.fileno(), [aligned], offset)]


def write_uncached(path, content, offset):
    with opened(path, os.O_DIRECT) as disk, mmap.mmap(-1, len(content)) as aligned:
        aligned[:] = content
        assert os.pwrite(disk.fileno(), aligned, offset) == len(content)


def _run_in_thread(work, undo):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    undo.callback(thread.join, 10)
