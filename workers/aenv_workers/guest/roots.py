"""Requests to the guest's other roots: a Compose service's, or the system's. See envd/roots.h."""

from aenv_broker.errors import ServiceExited
from aenv_tasks.containers import process_of
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.link import Link
from aenv_workers.guest.protocol import Failure, Field, Op, Reply
from aenv_workers.store.formats import CommandDefaults

_SYSTEM = "+system"
_SYSTEM_DEFAULTS = CommandDefaults(
    shell=("/bin/sh", "-ec"), env={"PATH": "/usr/sbin:/usr/bin"}, user="root", cwd="/"
)
# The others name what one of these has made. They work from anywhere, and after its service's end.
_SEE_A_ROOT = frozenset(
    {
        *(Op.SPAWN, Op.ADOPT_SHELL, Op.CONNECT, Op.WATCH, Op.FIND_ACCOUNT),
        *(Op.STAT, Op.DESCRIBE, Op.LIST, Op.LIST_FOLDERS, Op.READ_FILE, Op.WRITE_FILE),
        *(Op.MAKE_FOLDERS, Op.SYMLINK, Op.RENAME, Op.UNLINK, Op.REMOVE_TREE),
        *(Op.CHMOD, Op.CHOWN, Op.SET_ATTRIBUTE, Op.BIND_DRIVE, Op.UNBIND_DRIVE),
    }
)


class RootLink:
    """Without a `service` it leads to the system's root."""

    def __init__(self, link: Link, service: str | None = None) -> None:
        self.account_lock = link.account_lock
        self._link, self._service = link, service
        self._root = process_of(service) if service else _SYSTEM

    async def call(self, operation: Op, *fields: Field) -> Reply:
        if operation not in _SEE_A_ROOT:
            return await self._link.call(operation, *fields)
        reply = await self._link.call(Op.WITHIN, self._root, operation, *fields)
        if reply.error == Failure.SERVICE_EXITED:
            hint = f"the process {self._root} has its output"
            raise ServiceExited(f"the service {self._service} is not running: {hint}")
        return reply


def system_commands(link: Link) -> GuestCommands:
    return GuestCommands(RootLink(link), _SYSTEM_DEFAULTS)
