"""The calls that a worker makes to its keeper, mostly about VMM processes."""

from aenv_broker.rpc import Done, Method, NoArguments, WithData
from aenv_broker.schema import Id, Model, Request
from aenv_workers.keeper.confinement.plan import Plan


class VmName(Request):
    vm: Id


class Launch(VmName):
    """It makes the VM's folder, which `REMOVE` deletes."""

    argv: list[str]
    plan: Plan


class Launched(Model):
    pid: int


class Exit(Model):
    status: int
    """Minus the signal's number if one ended it."""
    console: str
    log: str
    reason: str | None
    """Set if the keeper or its cgroup ended it."""


class Running(Model):
    pids: dict[str, int]


LAUNCH = Method("launch", Launch, Launched)
AWAIT_EXIT = Method("await_exit", VmName, Exit)
READ_CONSOLE = Method("read_console", VmName, WithData)
KILL = Method("kill", VmName, Done)
REMOVE = Method("remove", VmName, Done)
LIST = Method("list", NoArguments, Running)
READY = Method("ready", NoArguments, Done)
"""The worker is serving. Until it first says so, a part that exits stops the node."""
