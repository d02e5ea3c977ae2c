"""What a guest says about its files, checked."""

from aenv_broker.errors import GuestError
from aenv_tasks.data_port import Entry, FoldersPage, Inode, Listing
from aenv_workers.guest.protocol import MAX_ATTRIBUTES_BYTES, MAX_DATA_BYTES, PAGE_BYTES, Reply

MAX_PATH_BYTES = 4096

_MAX_NAME_BYTES = 255
_MAX_INODE_BYTES = MAX_ATTRIBUTES_BYTES + 3 * MAX_PATH_BYTES


def take_entry(reply: Reply, name: bytes = b"") -> Entry:
    mode, size = reply.number() & 0xFFFF, reply.number()
    return Entry(name=name, mode=mode, size=size, target=reply.data(MAX_PATH_BYTES))


def take_listing(reply: Reply, cursor: int) -> Listing:
    reply.require_at_most(MAX_DATA_BYTES + 2 * MAX_PATH_BYTES)  # its last entry overshoots
    entries = []
    while reply.remaining:
        cursor = reply.number()
        entries.append(take_entry(reply, _take_name(reply)))
    return Listing(entries=entries, cursor=cursor)


def take_inode(reply: Reply, name: bytes = b"") -> Inode:
    return Inode(
        name=name,
        mode=reply.number() & 0xFFFF,
        size=reply.number() % (1 << 63),
        uid=reply.number(),
        gid=reply.number(),
        modified_ns=reply.number(),
        changed_ns=reply.number(),
        number=reply.number(),
        device=reply.number(),
        target=reply.data(MAX_PATH_BYTES),
        resolved=reply.data(MAX_PATH_BYTES),
        resolved_mode=reply.number() & 0xFFFF,
        owner=reply.data(_MAX_NAME_BYTES),
        group=reply.data(_MAX_NAME_BYTES),
        attributes=_take_attributes(reply),
    )


def take_folders_page(reply: Reply, folders: int) -> FoldersPage:
    reply.require_at_most(PAGE_BYTES + _MAX_INODE_BYTES)
    finished, cursor, home = reply.number(), reply.number(), reply.data(MAX_PATH_BYTES)
    entries = []
    while reply.remaining:
        entries.append((reply.number(), take_inode(reply, _take_name(reply))))
    if finished > folders or any(index >= folders for index, _ in entries):
        raise GuestError("the guest listed more folders than it was asked to")
    return FoldersPage(home=home, entries=entries, finished=finished, cursor=cursor)


def is_name(name: bytes) -> bool:
    return name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name


def _take_name(reply: Reply) -> bytes:
    if not is_name(name := reply.data(_MAX_NAME_BYTES)):
        raise GuestError(f"the guest listed {name!r}, which is not a file's name")
    return name


def _take_attributes(reply: Reply) -> list[tuple[bytes, bytes]]:
    count, limit, attributes = reply.number(), reply.remaining - MAX_ATTRIBUTES_BYTES - 8, []
    for _ in range(count):
        attributes.append((reply.data(_MAX_NAME_BYTES), reply.data(MAX_ATTRIBUTES_BYTES)))
        if reply.remaining < limit:
            raise GuestError("the guest sent more attributes than are allowed")
    return attributes
