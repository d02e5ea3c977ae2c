"""The calls that a worker makes to its block server.

Each export has a holder, a name of the worker's choosing, so that a restarted worker can tell
which exports are still needed.
"""

from pathlib import Path

from pydantic import Field

from aenv_broker.models import Fault
from aenv_broker.rpc import Done, Method, NoArguments, WithData
from aenv_broker.schema import Id, Model, Request
from aenv_broker.tracing import subject
from aenv_workers.store.formats import Layers, Window

ZEROS = -1
"""In place of a run's file."""
MAX_RUNS = 4096
"""Each costs a start some microseconds, and the kernel some memory."""
NOTABLE_SHARE = 1 / 16
"""Of the disk's reserve. On a full disk, a guest that has written more waits, and may be ended."""


class Holder(Request):
    holder: Id


class Lineage(Request):
    """Whose working set to fetch first."""

    snapshot: Id | None = None
    """If it has none yet, this export records it."""
    origin: Id | None = None


class ExportRequest(Holder):
    """For a blank disk, which refuses every request until it is filled."""

    size: int
    as_file: bool = False
    """Never as a block device."""


class Exported(Model):
    path: Path


class Memory(Request):
    layers: Layers
    size: int
    process: int
    """The VMM that will map it."""


class FillRequest(Holder):
    disk: Layers
    windows: tuple[Window, ...] = ()
    """They lie beneath `disk`."""
    memory: Memory | None = None
    lineage: Lineage = Lineage()
    subject: dict[str, str] = Field(default_factory=lambda: dict(subject()))
    """For the block server's log."""


class MapRequest(Holder):
    memory: Memory
    has_last: bool = True
    """Whether the VMM took the last such map."""


class RebaseRequest(Holder):
    before: Layers
    after: Layers
    """They must read as those `before` do."""


class Trim(Model):
    number: int


class TrimRequest(Holder, WithData):
    """Its data is packed `Extents`, which the guest has called free since the trim began."""

    number: int


class Chain(Request):
    layers: Layers
    windows: tuple[Window, ...] = ()
    is_memory: bool


class LayerUse(Model):
    """In bytes."""

    size: int
    live: int
    """What the chain still shows of it."""
    overwritten: int
    """The rest has been freed."""


class Survey(Model):
    layers: dict[Id, LayerUse]
    """Lowest first, without those whose data lies in a registry."""


class MergeRequest(Request):
    chain: Chain
    layers: Layers
    folder: Path
    """It is given the file `data`, with what shows of those, and the layer's `map`."""


class SealRequest(Holder):
    process: int = 0
    """Its VMM, which may go on to map what it captures."""
    size: int | None = None
    """What was written beyond this is dropped."""


class MemoryMap(WithData):
    """Its data is runs, to be mapped in order: each an offset, a size and a file, in 64 bits.

    A run lies at the same offset in its file as in the guest's memory.
    """

    files: list[str] = Field(default_factory=list)


class LayerList(Request):
    layers: Layers


class Uploaded(Request):
    layer: Id
    is_memory: bool


class Holders(Request):
    holders: list[Id]


class Faults(Model):
    faults: dict[Id, Fault]


class Waits(Model):
    seconds: dict[Id, float]
    """By holder. Those that have not waited are left out."""
    stalled: list[Id]
    """Those that are waiting now, and have for a while."""


class CacheCount(Model):
    """In chunks, since the block server started."""

    hits: int
    misses: int
    prefetches: int
    fetched_bytes: int
    cached_bytes: int


class CacheCounts(Model):
    disk: CacheCount
    memory: CacheCount


EXPORT_DISK = Method("export_disk", ExportRequest, Exported)
FILL = Method("fill", FillRequest, MemoryMap)
MAP_MEMORY = Method("map_memory", MapRequest, MemoryMap)
"""For a VMM that has run. It leaves alone some of what that has mapped already."""
SEAL = Method("seal", SealRequest, LayerList)
"""Replies with the disk's whole chain, but for its windows."""
REBASE = Method("rebase", RebaseRequest, Done)
BEGIN_TRIM = Method("begin_trim", Holder, Trim)
TRIM = Method("trim", TrimRequest, Done)
SURVEY = Method("survey", Chain, Survey)
MERGE = Method("merge", MergeRequest, Done)
ABANDON = Method("abandon", Holder, Done)
"""Refuses the requests that its VMM waits for, so that the VMM can die."""
RELEASE = Method("release", Holder, Done)
RELEASE_ALL_BUT = Method("release_all_but", Holders, Done)
FORGET_LAYERS = Method("forget_layers", LayerList, Done)
CACHE_LAYER = Method("cache_layer", Uploaded, Done)
"""Before its staged copy goes, so that the node need not fetch what it has just uploaded."""
AWAIT_FAULTS = Method("await_faults", Holders, Faults)
"""Waits a while for data to be lost to a holder other than those. Replies with all such."""
TAKE_WAITS = Method("take_waits", Holders, Waits)
"""For how long exports have had a request parked, since the last such call."""
COUNT_CACHES = Method("count_caches", NoArguments, CacheCounts)
