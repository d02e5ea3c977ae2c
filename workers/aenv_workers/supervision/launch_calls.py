"""The calls that a worker makes to its keeper, mostly about VMM processes."""

from pathlib import Path

from aenv_broker.rpc import Done, Method, WithData
from aenv_broker.schema import Id, Model, Request


class VmName(Request):
    vm: Id


class Launch(VmName):
    """The VM's folder must exist. It is the working folder, and is deleted by `REMOVE`."""

    argv: list[str]
    binds: dict[Path, Path]
    """Sources by target, mounted in namespaces of the process's own."""
    cgroups: list[Path]
    """That the process will create, to be removed after it."""
    network: Path | None = None
    """The network namespace to live in."""
    tap_on_stdin: bool = False
    ignore_hole_punching: bool = False


class Launched(Model):
    pid: int


class Exit(Model):
    status: int
    """Minus the signal's number if one ended it."""
    console: str
    log: str
    reason: str | None
    """Set if the keeper ended it."""


class Nothing(Request):
    pass


class Running(Model):
    pids: dict[str, int]


LAUNCH = Method("launch", Launch, Launched)
AWAIT_EXIT = Method("await_exit", VmName, Exit)
READ_CONSOLE = Method("read_console", VmName, WithData)
KILL = Method("kill", VmName, Done)
REMOVE = Method("remove", VmName, Done)
LIST = Method("list", Nothing, Running)
READY = Method("ready", Nothing, Done)
"""The worker is serving. Until it first says so, a part that exits stops the node."""
