"""/etc/hosts lies in memory, over the disk's. These carry its entries across a boot."""

from contextlib import suppress

from aenv_broker.errors import FileError, GuestDiskFull, NotFound
from aenv_workers.guest.disk import GuestDisk
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.protocol import Op

_PATH = "/etc/hosts"
_OWN_ADDRESSES = (b"192.0.0.2\t", b"127.0.1.1\t")  # as envd begins the lines of its hostnames


async def load_hosts(link: GuestLink) -> None:
    """Add the disk's lines, unless they have no new name."""
    with suppress(NotFound, FileError):
        stored, present = await GuestDisk(link).read(_PATH, 0), await _read(link)
        known = set(present.split())
        lines = [line for line in stored.splitlines() if not known.issuperset(_names(line))]
        if lines:
            await link.call(Op.WRITE_FILE, "root", _PATH, len(present), b"\n".join([*lines, b""]))


async def save_hosts(link: GuestLink) -> None:
    lines = (await _read(link)).splitlines(keepends=True)
    text = b"".join(line for line in lines if not line.startswith(_OWN_ADDRESSES))
    with suppress(NotFound, FileError, GuestDiskFull):
        await GuestDisk(link).overwrite(_PATH, text)


async def _read(link: GuestLink) -> bytes:
    reply = await link.call(Op.READ_FILE, "root", _PATH, 0)
    return b"" if reply.error else reply.data()


def _names(line: bytes) -> list[bytes]:
    return line.partition(b"#")[0].split()[1:]
