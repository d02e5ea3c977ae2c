"""Reading layers as the block server does, but waiting for what has to be fetched."""

from aenv_workers.blockserver.chain import LayerChain
from aenv_workers.blockserver.disk import Disk
from aenv_workers.blockserver.fetching import Fetcher, NotYet
from aenv_workers.blockserver.layers import LayerReader
from aenv_workers.store.extents import MAX_READ


def patiently(action, *arguments):
    for _ in range(1000):
        try:
            return action(*arguments)
        except NotYet as missing:
            missing.fetch.result(60)
    raise AssertionError("the data never stays")


def reader_of(staging, repository, cache=None, outage_seconds=1, kept_bytes=0, images=None):
    fetcher = Fetcher(repository, cache, outage_seconds, images)
    return LayerReader(staging, fetcher, kept_bytes, reserve=0)


def chain_of(reader, layers):
    chain = LayerChain.empty(reader)
    for layer in layers:
        chain = patiently(chain.under, layer)
    return chain


def disk_on(chain, size=1 << 40, top=None, **options):
    (disk := Disk(size, top, **options)).fill(chain)
    return disk


def read(source, start, end):
    """Of a disk or a chain."""
    disk = source if isinstance(source, Disk) else disk_on(source)
    into = bytearray(b"\xaa" * (end - start))  # so that a range left unfilled shows
    for at in range(0, len(into), MAX_READ):
        patiently(disk.read_into, memoryview(into)[at : at + MAX_READ], start + at)
    return into
