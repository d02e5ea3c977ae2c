"""A view outlives its VMs, so a request for it that has failed must not be left waiting.

The kernel would keep that page locked, and would not ask for it again on behalf of the next VM.
"""

import os
import subprocess
from contextlib import closing, contextmanager

import pytest

from aenv_workers.store.extents import BLOCK
from aenv_workers.store.repository import PACKS
from tests.rigs.block_server import SECONDS, block_server
from tests.rigs.waiting import eventually

CONTENT = os.urandom(BLOCK)


class Scene:
    """VMs whose memory is one layer, which only the repository has."""

    def __init__(self, blocks):
        self.blocks, self._readers = blocks, []
        self._layer = blocks.distant_layer(CONTENT)
        blocks.bucket.gate.set()

    def start(self, vm):
        (view,) = self.blocks.memory(vm, BLOCK, self._layer).files
        return view

    def read(self, view):
        """In another process. Ours could not even be killed while it waited on its own mount."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._readers.append(subprocess.Popen(["cat", view], env={"LC_ALL": "C"}, **pipes))
        return self._readers[-1]

    def output_of_read(self, view):
        return self.read(view).communicate(timeout=SECONDS)[0]

    @contextmanager
    def pack_missing(self):
        bucket = self.blocks.bucket
        (pack,) = bucket.list(PACKS)
        stored = bucket.get(pack.key)
        bucket.delete(pack.key)
        yield
        bucket.put(pack.key, stored)

    def assert_next_vm_reads(self, view):
        assert self.start("next") == view
        assert self.output_of_read(view) == CONTENT

    def close(self):
        """A test that failed has left a reader waiting, which cannot die until it is refused."""
        self.start("last")
        for reader in self._readers:
            reader.kill()
            reader.stdout.close()
        eventually(
            lambda: self.blocks.abandon("last") or None not in [r.poll() for r in self._readers]
        )


@pytest.fixture
def scene(tmp_path):
    with block_server(tmp_path) as blocks, closing(Scene(blocks)) as scene:
        yield scene


def test_a_failed_request_goes_with_the_views_last_holder(scene):
    view = scene.start("first")
    with scene.pack_missing():
        scene.read(view)
        assert list(scene.blocks.faults()) == ["first"]
    scene.blocks.release("first")
    scene.assert_next_vm_reads(view)


def test_a_request_that_fails_after_the_last_holder_has_gone_is_refused(scene):
    view = scene.start("first")
    scene.blocks.release("first")
    with scene.pack_missing():
        assert b"Input/output error" in scene.output_of_read(view)
    scene.assert_next_vm_reads(view)


def test_a_failed_request_that_none_of_the_sharers_made_is_refused(scene):
    view, _, _ = map(scene.start, ("first", "second", "third"))
    scene.blocks.release("first")
    with scene.pack_missing():
        assert b"Input/output error" in scene.output_of_read(view)
    scene.assert_next_vm_reads(view)
