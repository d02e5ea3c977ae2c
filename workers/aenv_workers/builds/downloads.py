"""`ADD` of a URL. The build's guest fetches it, so it reaches only what a `RUN` could."""

import asyncio
import hashlib
import posixpath
import stat
from email.utils import parsedate_to_datetime
from urllib.parse import unquote, urlsplit

from aenv_broker.errors import BuildFailed
from aenv_broker.models import new_id
from aenv_tasks.catalog import SpawnRequest
from aenv_tasks.collecting import split
from aenv_workers.builds.sources import Member, Source, Spool
from aenv_workers.builds.steps import Copy
from aenv_workers.guest.disk import Inode
from aenv_workers.guest.link import GuestLink
from aenv_workers.guest.readiness import tail
from aenv_workers.guest.roots import system_commands

_SAID_BYTES = 1000
_CURL = (
    *("curl", "--fail", "--silent", "--show-error", "--location", "--globoff"),
    *("--proto", "=http,https", "--connect-timeout", "60"),
    *("--speed-limit", "1", "--speed-time", "120"),
    *("--write-out", "%{stderr}%header{last-modified}"),
)


async def download(link: GuestLink, url: str, step: Copy, spool: Spool) -> Source:
    commands, process = system_commands(link), new_id("download")
    argv, proxies = [*_CURL, "--url", url], dict(step.proxies)
    await commands.spawn(
        process, SpawnRequest.checked(sandbox="build", command=argv, env=proxies, timeout=None)
    )
    origin, size, hasher, said = f"url {len(spool.offsets)}", 0, hashlib.sha256(), b""
    async for output in commands.follow(process):
        data, complaint = split(output)
        spool.reserve(len(data))
        await asyncio.to_thread(spool.append, origin, data)
        hasher.update(data)
        size, said = size + len(data), (said + complaint)[-_SAID_BYTES:]
    assert output.exit
    if output.exit.exit_code:
        raise BuildFailed(f"the download failed: {tail(said)}")
    if step.checksum not in ("", found := f"sha256:{hasher.hexdigest()}"):
        raise BuildFailed(f"the download has the checksum {found}, not {step.checksum}")
    name = posixpath.basename(unquote(urlsplit(url).path).rstrip("/"))
    name = "__unnamed__" if name in ("", ".", "..") or "\0" in name else name
    inode = Inode(stat.S_IFREG | 0o600, size=size, modified_ns=_modified_ns(said))
    return Source([Member(name, inode, origin)], False, spool)


def _modified_ns(header: bytes) -> int:
    """As under Docker, it is 0 where the server does not say."""
    try:
        seconds = int(parsedate_to_datetime(header.decode()).timestamp())
    except (ValueError, OverflowError):
        return 0
    return seconds * 10**9 if 0 < seconds < 1 << 32 else 0
