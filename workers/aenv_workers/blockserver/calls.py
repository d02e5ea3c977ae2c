"""The calls that a worker makes to its block server.

Each export has a holder, a name of the worker's choosing, so that a restarted worker can tell
which exports are still needed.
"""

from pathlib import Path

from pydantic import Field

from aenv_broker.models import Fault
from aenv_broker.rpc import Done, Method, NoArguments
from aenv_broker.schema import Id, Model, Request
from aenv_broker.tracing import subject
from aenv_workers.store.formats import Layers


class Holder(Request):
    holder: Id


class Lineage(Request):
    """Whose working set to fetch first."""

    snapshot: Id | None = None
    """If it has none yet, this export records it."""
    origin: Id | None = None


class ExportRequest(Holder):
    layers: Layers
    size: int
    lineage: Lineage = Lineage()
    as_file: bool = False
    """Never as a block device."""
    subject: dict[str, str] = Field(default_factory=lambda: dict(subject()))
    """For the block server's log."""


class BlankRequest(Holder):
    size: int


class FillRequest(ExportRequest):
    blank: Id
    """The holder of a blank export, which passes to `holder`."""


class Exported(Model):
    path: Path
    trail: list[tuple[int, int]] = Field(default_factory=list)
    """What is worth reading ahead, of a memory file that is new."""


class Filled(Model):
    export: Exported | None = None
    """None if it was not done."""


class Abandon(Holder):
    process: int = 0
    """Memory is shared, so only this process's requests for it are refused."""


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
EXPORT_MEMORY = Method("export_memory", ExportRequest, Exported)
EXPORT_BLANK_DISK = Method("export_blank_disk", BlankRequest, Exported)
EXPORT_BLANK_MEMORY = Method("export_blank_memory", BlankRequest, Exported)
FILL_DISK = Method("fill_disk", FillRequest, Filled)
FILL_MEMORY = Method("fill_memory", ExportRequest, Filled)
"""It is not done if those layers have a file already, as the host would then hold them twice."""
SEAL = Method("seal", Holder, LayerList)
"""Replies with the disk's whole chain."""
ABANDON = Method("abandon", Abandon, Done)
RELEASE = Method("release", Holder, Done)
RELEASE_ALL_BUT = Method("release_all_but", Holders, Done)
FORGET_LAYERS = Method("forget_layers", LayerList, Done)
CACHE_LAYER = Method("cache_layer", Uploaded, Done)
"""Before its staged copy goes, so that the node need not fetch what it has just uploaded."""
AWAIT_FAULTS = Method("await_faults", Holders, Faults)
"""Waits a while for data to be lost to a holder other than those. Replies with all such."""
TAKE_WAITS = Method("take_waits", NoArguments, Waits)
"""For how long exports have had a request parked, since the last such call."""
COUNT_CACHES = Method("count_caches", NoArguments, CacheCounts)
