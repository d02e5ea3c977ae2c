"""The calls that a worker makes to its block server.

Each export has a holder, a name of the worker's choosing, so that a restarted worker can tell
which exports are still needed.
"""

from aenv_broker.rpc import Done, Method
from aenv_broker.schema import Id, Model, Request
from aenv_workers.storage.formats import Layers


class Holder(Request):
    holder: Id


class ExportRequest(Holder):
    layers: Layers
    size: int


class Exported(Model):
    name: str


class LayerList(Request):
    layers: Layers


class Holders(Request):
    holders: list[Id]


EXPORT_DISK = Method("export_disk", ExportRequest, Exported)
EXPORT_MEMORY = Method("export_memory", ExportRequest, Exported)
SEAL = Method("seal", Holder, LayerList)
"""Replies with the disk's whole stack."""
RELEASE = Method("release", Holder, Done)
RELEASE_ALL_BUT = Method("release_all_but", Holders, Done)
FORGET_LAYERS = Method("forget_layers", LayerList, Done)
