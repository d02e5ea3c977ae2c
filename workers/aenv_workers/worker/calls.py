"""The calls that a node's workers make to each other. None is on the path of a start."""

from datetime import datetime

from pydantic import Field

from aenv_broker.models import Fault
from aenv_broker.reports import SandboxUsage
from aenv_broker.rpc import Done, Method, NoArguments
from aenv_broker.schema import Id, Model, Request
from aenv_workers.network.way_out import HostNetwork
from aenv_workers.sandboxes.hold import Place
from aenv_workers.worker.membership import Standing


class News(Request):
    """What only the lead finds out."""

    standing: Standing
    network: HostNetwork


class Recovered(Model):
    vmms: list[str]
    links: list[str]
    is_needed: bool
    """It has sandboxes, or something that is yet to be uploaded."""


class Stopped(Model):
    is_heard: bool
    """Redis knows how its sandboxes ended."""


class Closed(Model):
    has_slots: bool
    has_uploads: bool
    is_saved: bool
    """Each sandbox that it still has is paused, and saved."""


class Usages(Model):
    sandboxes: list[SandboxUsage]


class Family(Model):
    name: str
    meaning: str
    kind: str
    samples: list[tuple[str, dict[str, str], float]]


class Counts(Model):
    families: list[Family]


class Shortage(Request):
    wanted_bytes: int


class Sample(Model):
    """Of a running sandbox."""

    sandbox: str
    began: datetime
    size: int
    memory: int
    cpu_seconds: float
    place: Place
    wanted: Place
    can_swap: bool = True


class Samples(Model):
    samples: list[Sample]
    is_relieving: bool


class Orders(Request):
    places: dict[Id, Place]


class Weight(Model):
    vmm: str
    memory: int
    written: int


class Weights(Model):
    machines: list[Weight]


class Sacrifice(Request):
    vmm: Id
    cause: Fault


class Watch(Request):
    is_thorough: bool
    """Even what was used lately may go."""


class Pinned(Model):
    layers: list[str] = Field(default_factory=list)


class Leftover(Request):
    """A paused, uploaded sandbox that nobody wants."""

    sandbox: Id
    cause: str
    only_if_overdue: bool = False


class LeftoverSnapshot(Request):
    snapshot: Id


TELL = Method("tell", News, Done)
RECOVER = Method("recover", News, Recovered)
SERVE = Method("serve", NoArguments, Done)
STOP = Method("stop", NoArguments, Stopped)
CLOSE = Method("close", NoArguments, Closed)

MEASURE = Method("measure_share", NoArguments, Usages)
COUNT = Method("count", NoArguments, Counts)
RELIEVE = Method("relieve", Shortage, Done)
SAMPLE = Method("sample", NoArguments, Samples)
HOLD = Method("hold", Orders, Done)
WEIGH = Method("weigh", NoArguments, Weights)
SACRIFICE = Method("sacrifice", Sacrifice, Done)
BEGIN_WATCH = Method("begin_pin_watch", Watch, Pinned)
END_WATCH = Method("end_pin_watch", NoArguments, Pinned)
RENEW_HOLD = Method("renew_hold", NoArguments, Done)
END_LEFTOVER = Method("end_leftover", Leftover, Done)
DELETE_LEFTOVER = Method("delete_leftover", LeftoverSnapshot, Done)

CHECK_HOST = Method("check_host", NoArguments, HostNetwork)
MAKE_ROOM = Method("make_room", NoArguments, Done)
"""Only the lead answers these two."""
