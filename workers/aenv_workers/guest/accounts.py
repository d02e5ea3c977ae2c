"""A guest's accounts. The E2B SDK assumes one called `user`, so it is made when first named."""

import asyncio
import errno
from itertools import count

from aenv_broker.errors import GuestDiskFull, InvalidRequest, UnknownUser
from aenv_tasks.data_port import PRIVILEGED
from aenv_workers.guest.link import Link
from aenv_workers.guest.protocol import MAX_DATA_BYTES, Failure, Field, Op, Reply, describe_errno

ASSUMED_USER = "user"

_SUDO_RULES = f"/etc/sudoers.d/{ASSUMED_USER}"
_FIRST_ID = 1000
_MAX_DATABASE_BYTES = 1 << 20


async def call_as(link: Link, user: str, operation: Op, *fields: Field) -> Reply:
    """Make a call that names `user` among its fields."""
    reply = await link.call(operation, *fields)
    user = user.removeprefix(PRIVILEGED)
    if reply.error == Failure.NO_USER and user in (ASSUMED_USER, f"{ASSUMED_USER}:{ASSUMED_USER}"):
        await add_user(link, ASSUMED_USER)
        reply = await link.call(operation, *fields)
    if reply.error == Failure.NO_USER:
        raise UnknownUser(f"the guest has no user {user!r}")
    return reply


async def find_ids(link: Link, user: str) -> tuple[int, int]:
    """The uid and gid of USER or USER:GROUP, each a name or a number."""
    reply = await call_as(link, user, Op.FIND_ACCOUNT, user)
    return reply.number(), reply.number()


async def add_user(link: Link, name: str) -> None:
    """With a group and a home of its own, unless the guest has one of that name."""
    async with link.account_lock:
        try:
            await _add_user(link, name)
        except (GuestDiskFull, InvalidRequest) as error:
            why = f"the guest has no user {name!r}, and it cannot be added: {error}"
            raise type(error)(why) from None


class _Database:
    """A file like /etc/passwd: a line for each name, with its id in the third field."""

    def __init__(self, link: Link, path: str) -> None:
        self._link = link
        self._path = path
        self._text = b""

    async def load(self) -> dict[str, int | None]:
        while len(self._text) < _MAX_DATABASE_BYTES:
            reply = await self._link.call(Op.READ_FILE, "root", self._path, len(self._text))
            chunk = b"" if reply.error == errno.ENOENT else _checked(reply, self._path).data()
            self._text += chunk
            if len(chunk) < MAX_DATA_BYTES:
                return await asyncio.to_thread(_ids_by_name, self._text)  # it may be all lines
        raise InvalidRequest(f"{self._path}: {describe_errno(errno.EFBIG)}")

    async def add(self, name: str, fields: str) -> None:
        start = "\n" if self._text and not self._text.endswith(b"\n") else ""
        line = f"{start}{name}:{fields}\n".encode()
        await _as_root(self._link, Op.WRITE_FILE, self._path, len(self._text), line)


def _ids_by_name(text: bytes) -> dict[str, int | None]:
    lines = text.decode("ascii", "replace").split("\n")
    rows = (line.split(":", 3) for line in lines if line.count(":") >= 2)
    return {row[0]: int(row[2][:10]) if row[2].isdigit() else None for row in rows}


async def _add_user(link: Link, name: str) -> None:
    """The account's own line comes last, so an attempt that was cut short is just made again."""
    passwd, group = _Database(link, "/etc/passwd"), _Database(link, "/etc/group")
    if name in (users := await passwd.load()):
        return
    groups = await group.load()
    gid = groups.pop(name, None)
    taken = {*users.values(), *groups.values()}
    uid = next(number for number in count(_FIRST_ID) if number not in taken)

    await _as_root(link, Op.MAKE_FOLDERS, "/etc")
    if gid is None:
        gid = uid
        await group.add(name, f"x:{gid}:")
    for path, no_password in (("/etc/shadow", "*:::::::"), ("/etc/gshadow", "!::")):
        shadow = _Database(link, path)
        if await _exists(link, path) and name not in await shadow.load():
            await shadow.add(name, no_password)
    await _as_root(link, Op.MAKE_FOLDERS, home := f"/home/{name}")
    await _as_root(link, Op.CHOWN, home, uid, gid)
    if name == ASSUMED_USER and await _exists(link, "/etc/sudoers.d"):
        rule = f"{ASSUMED_USER} ALL=(ALL:ALL) NOPASSWD: ALL\n".encode()
        await _as_root(link, Op.WRITE_FILE, _SUDO_RULES, 0, rule)
        await _as_root(link, Op.CHMOD, _SUDO_RULES, 0o440)
    shell = "/bin/bash" if await _exists(link, "/bin/bash") else "/bin/sh"
    await passwd.add(name, f"x:{uid}:{gid}::{home}:{shell}")


async def _exists(link: Link, path: str) -> bool:
    return not (await link.call(Op.STAT, "root", path)).error


async def _as_root(link: Link, operation: Op, path: str, *fields: Field) -> None:
    _checked(await link.call(operation, "root", path, *fields), path)


def _checked(reply: Reply, path: str) -> Reply:
    if reply.error:
        error = GuestDiskFull if reply.error == errno.ENOSPC else InvalidRequest
        raise error(f"{path}: {describe_errno(reply.error)}")
    return reply
