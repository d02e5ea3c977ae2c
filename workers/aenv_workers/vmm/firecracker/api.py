"""Firecracker's API: one small HTTP request at a time over a Unix socket."""

import asyncio
import json
import re
from contextlib import closing
from pathlib import Path

from aenv_broker.errors import VmmError
from aenv_workers.vmm.untrusted import connect_when_listening

_MAX_REPLY_BYTES = 64 << 10


async def request(socket: Path, method: str, path: str, **fields: object) -> bytes:
    """Returns the reply's body. The caller sets the deadline."""
    body = json.dumps(fields) if fields else ""
    reader, writer = await asyncio.open_unix_connection(sock=await connect_when_listening(socket))
    with closing(writer):
        writer.write(
            f"{method} {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: *(\d+)", head, re.IGNORECASE)
        reply = await reader.readexactly(min(int(length[1]), _MAX_REPLY_BYTES) if length else 0)
        if not head.startswith(b"HTTP/1.1 2"):
            raise VmmError(f"{method} {path}: {reply.decode(errors='replace')}")
        return reply
