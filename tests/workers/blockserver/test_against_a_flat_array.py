"""Whatever is done to the store, it must read as a plain array of bytes would."""

import asyncio
import random
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from aenv_broker.models import new_id
from aenv_workers.blockserver import calls, memory, merging
from aenv_workers.blockserver.cache import ChunkCache
from aenv_workers.blockserver.calls import ZEROS
from aenv_workers.blockserver.chain import Chains
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.formats import StagedLayer
from aenv_workers.store.publishing import publish_layer
from aenv_workers.store.repository import Repository
from aenv_workers.store.staging import Staging
from tests.rigs.reading import chain_of, disk_on, patiently, read, reader_of

BLOCKS = 200  # a little over three chunks
SIZE = BLOCKS * BLOCK

near_an_edge = st.builds(
    lambda block, by: block * BLOCK + by, st.integers(0, BLOCKS), st.integers(-1, 1)
)
positions = st.one_of(near_an_edge, st.integers(0, SIZE)).map(lambda at: min(max(at, 0), SIZE))
ranges = st.tuples(positions, positions).map(sorted).filter(lambda r: r[0] < r[1])
seeds = st.integers(0, 1000)


class Store(RuleBasedStateMachine):
    disks = Bundle("disks")

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.staging, self.repository = (
            Staging(self.folder / "s"),
            Repository(FolderBucket(self.folder / "r")),
        )
        self.staging.prepare()
        self.repository.bucket.prepare()
        cache = ChunkCache(self.folder / "c", 3 * SIZE, reserve=0)
        self.reader = reader_of(self.staging, self.repository, cache, kept_bytes=3 * SIZE)
        self.flat = {}

    def open_disk(self, layers, content):
        disk = disk_on(chain_of(self.reader, layers), SIZE, self.folder / new_id("top"))
        self.flat[disk] = bytearray(content)
        return disk

    @initialize(target=disks)
    def empty_disk(self):
        return self.open_disk((), bytes(SIZE))

    @rule(disk=disks, span=ranges, seed=seeds)
    def write(self, disk, span, seed):
        start, end = span
        data = random.Random(seed).randbytes(end - start) if seed else bytes(end - start)
        patiently(disk.write, memoryview(bytearray(data)), start)
        self.flat[disk][start:end] = data

    @rule(disk=disks, span=ranges)
    def discard(self, disk, span):
        start, end = span
        patiently(disk.discard, start, end - start)
        self.flat[disk][start:end] = bytes(end - start)

    @rule(disk=disks, span=ranges, reused=ranges, is_overtaken=st.booleans())
    def trim(self, disk, span, reused, is_overtaken):
        """The guest writes to some blocks after it has called them free."""
        number, free = disk.begin_trim(), np.arange(span[0] // BLOCK, span[1] // BLOCK)
        self.write(disk, reused, seed=1)
        if is_overtaken:
            disk.begin_trim()
        disk.trim(number, Extents.of_blocks(free))
        for block in () if is_overtaken else free:
            if not reused[0] // BLOCK <= block <= (reused[1] - 1) // BLOCK:
                self.flat[disk][block * BLOCK : (block + 1) * BLOCK] = bytes(BLOCK)

    @rule(disk=disks, seed=seeds)
    def merge_some_layers(self, disk, seed):
        rng, folder, layers = random.Random(seed), self.folder / new_id("m"), disk.chain.layers
        chosen = tuple(layer for layer in layers if rng.random() < 0.6)
        folder.mkdir()
        chain = calls.Chain(layers=layers, is_memory=False)
        request = calls.MergeRequest(chain=chain, layers=chosen, folder=folder)
        uses = asyncio.run(merging.survey(Chains(self.reader), chain)).layers
        asyncio.run(merging.merge(Chains(self.reader), request))
        blocks = StagedLayer.decode((folder / "map").read_bytes(), "map")
        data, zeros = map(Extents.from_bytes, (blocks.data, blocks.zeros))
        assert data.size == sum(uses[layer].live for layer in chosen)
        merged = self.staging.add_layer(folder / "data", data, zeros)
        disk.fill(chain_of(self.reader, [*(each for each in layers if each not in chosen), merged]))

    @rule(disk=disks, span=ranges)
    def read_part(self, disk, span):
        assert read(disk, *span) == self.flat[disk][slice(*span)]

    @rule(target=disks, disk=disks)
    def fork(self, disk):
        disk.seal(self.staging)
        return self.open_disk(disk.chain.layers, self.flat[disk])

    @rule(target=disks, disk=disks, seed=seeds)
    def fork_with_a_capture_of_memory(self, disk, seed):
        """Scattered pages, some of them declared to be zeros."""
        disk.seal(self.staging)
        rng, content, file = random.Random(seed), self.flat[disk].copy(), self.folder / "capture"
        kinds = np.array(
            rng.choices(("same", "data", "zero"), [rng.random() for _ in "..."], k=BLOCKS)
        )
        with file.open("wb") as out:
            for block in np.flatnonzero(kinds != "same"):
                page = rng.randbytes(BLOCK) if kinds[block] == "data" else bytes(BLOCK)
                content[block * BLOCK : (block + 1) * BLOCK] = page
                if kinds[block] == "data":
                    out.seek(block * BLOCK)
                    out.write(page)
        with file.open("rb") as written:
            data = Extents.of_sparse_file(written.fileno())
        layer = self.staging.add_layer(
            file, data, Extents.of_blocks(np.flatnonzero(kinds == "zero"))
        )
        return self.open_disk((*disk.chain.layers, layer), content)

    @rule(seed=seeds)
    def move_a_layer_to_the_repository(self, seed):
        staged = self.staging.layers()
        if in_order := [
            layer for disk in self.flat for layer in disk.chain.layers if layer in staged
        ]:
            layer = in_order[seed % len(in_order)]
            publish_layer(layer, self.staging, self.repository, threading.Event())
            if seed % 3:
                self.reader.keep(layer)
            self.staging.remove_layer(layer)
            self.reader.forget(layer)

    @rule(
        disk=disks,
        most_runs=st.sampled_from([1, 8, 4096]),
        most_files=st.sampled_from([1, 200]),
        seed=seeds,
    )
    def map_as_memory(self, disk, most_runs, most_files, seed):
        """Afresh, or over what a VMM has mapped of the layers that it began with."""
        chain, mapped = disk.seal(self.staging), bytearray(b"\xaa" * SIZE)
        left = Extents.of_blocks(np.arange(BLOCKS if seed % 2 else seed % BLOCKS))
        if inherited := seed % (len(chain.layers) + 1):
            mapped[:] = read(chain_of(self.reader, chain.layers[:inherited]), 0, SIZE)
        with mock.patch.multiple(memory, MAX_RUNS=most_runs, _MAX_FILES=most_files):
            plan = memory.plan(chain, SIZE, inherited, left)
        assert not (plan.left - left).size
        assert not set(plan.layers) & set(range(inherited))
        files = [
            chain if place is None else chain_of(self.reader, [chain.layers[place]])
            for place in plan.layers
        ]
        runs = np.frombuffer(plan.runs, np.int64).reshape(-1, 3).tolist()
        for start, size, file in runs:
            content = bytes(size) if file == ZEROS else read(files[file], start, start + size)
            mapped[start : start + size] = content
        assert mapped == self.flat[disk]
        assert len(runs) <= most_runs + 1 and len(files) <= most_files + 1

    @invariant()
    def every_disk_reads_as_its_array(self):
        for disk, content in self.flat.items():
            assert read(disk, 0, SIZE) == content

    def teardown(self):
        for disk in self.flat:
            disk.close()
        for layer in self.staging.layers():
            self.reader.forget(layer)
        self.reader.close()
        shutil.rmtree(self.folder)


TestStore = Store.TestCase
TestStore.settings = settings(max_examples=60, stateful_step_count=25)
