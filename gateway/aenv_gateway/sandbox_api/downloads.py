"""`GET /files`."""

import asyncio
import logging
import mimetypes
import re
from collections.abc import AsyncIterator
from functools import partial
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import ASGIApp, Send

from aenv_broker.errors import AenvError, InvalidRequest
from aenv_client import FileInfo
from aenv_gateway.sandbox_api.call import STALL_SECONDS, Call, guest_path, streamed
from aenv_gateway.sandbox_api.filesystem import find_file
from aenv_tasks.data_port import CHUNK_BYTES

log = logging.getLogger(__name__)

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")


async def download(call: Call) -> ASGIApp:
    path = call.request.query_params.get("path", "")
    named = await find_file(call, path)
    file = await find_file(call, named.resolved) if named.resolved else named
    if file.is_folder:
        raise InvalidRequest(f"path {named.path!r} is a directory")
    headers, wanted = _headers(named), _range_in(call.request.headers.get("range", ""), file.size)
    if wanted is not None and not wanted:
        return Response(status_code=416, headers={"content-range": f"bytes */{file.size}"})

    offset = wanted.start if wanted else 0
    rest = aiter(call.box.reader(guest_path(path), offset=offset, user=call.owner))
    first = await anext(rest, b"")
    if wanted:
        headers["content-range"] = f"bytes {wanted.start}-{wanted.stop - 1}/{file.size}"
        length = len(wanted)
    elif len(first) < CHUNK_BYTES:
        return Response(first, headers=headers)
    elif file.size >= len(first):
        length = file.size
    else:  # the size that the kernel gives for its own files is not their length
        return streamed(200, headers, partial(_relay, first, rest, None))
    headers["content-length"] = str(length)
    return streamed(206 if wanted else 200, headers, partial(_relay, first, rest, length))


def _headers(file: FileInfo) -> dict[str, str]:
    media_type, compression = mimetypes.guess_type(f"/{file.name}")
    return {
        "content-type": (not compression and media_type) or "application/octet-stream",
        "content-disposition": f"inline; filename*=utf-8''{quote(file.name, errors='replace')}",
        "accept-ranges": "bytes",
        # A page from a guest must not run with the gateway's origin.
        "content-security-policy": "sandbox",
        "x-content-type-options": "nosniff",
    }


def _range_in(header: str, size: int) -> range | None:
    """Any other form is ignored, as HTTP allows."""
    match = _ONE_RANGE.fullmatch(header)
    first, last = match.groups() if match else ("", "")
    if first:
        return range(int(first), min(int(last) + 1, size) if last else size)
    return range(max(size - int(last), 0), size) if last else None


async def _relay(piece: bytes, rest: AsyncIterator[bytes], left: int | None, send: Send) -> None:
    """A failure leaves the response unfinished, which the client sees as a broken connection."""
    try:
        while piece:
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": piece[:left], "more_body": True})
            if left is not None and (left := max(left - len(piece), 0)) == 0:
                break
            piece = await anext(rest, b"")
        if not left:  # else the file has shrunk
            await send({"type": "http.response.body"})
    except (AenvError, TimeoutError) as error:
        log.warning("a download was cut short by %s", type(error).__name__)
