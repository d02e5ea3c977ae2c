"""`POST /files`."""

import zlib
from collections.abc import AsyncIterator

from starlette.datastructures import Headers
from starlette.responses import Response

from aenv_broker.errors import InvalidRequest
from aenv_client import FileWriter
from aenv_gateway.e2b_wire import Json
from aenv_gateway.errors import TooLarge
from aenv_gateway.sandbox_api.call import Call, guest_path
from aenv_gateway.sandbox_api.connect import encode
from aenv_gateway.sandbox_api.filesystem import METADATA_PREFIX, metadata_of
from aenv_gateway.sandbox_api.multipart import Part, parts_of
from aenv_tasks.data_port import CHUNK_BYTES

MAX_FILES = 10_000
MAX_METADATA_BYTES = 4000  # the attributes of a file share one block

_METADATA_HEADER = "x-metadata-"
_MAX_KEY_BYTES = 255 - len(METADATA_PREFIX)
_GZIP = 16 + zlib.MAX_WBITS


async def upload(call: Call) -> Response:
    headers, path = call.request.headers, call.request.query_params.get("path")
    metadata, body = _metadata_in(headers), _decoded(headers, call.body())
    if (media_type := headers.get("content-type", "")).lower().startswith("multipart/"):
        written = await _write_parts(call, path, parts_of(media_type, body), metadata)
    else:
        writer = _writer(call, path)
        async for piece in body:
            await writer.write(piece)
        written = [await _finish(call, writer, metadata)]
    return Response(encode(written), media_type="application/json")


async def _write_parts(
    call: Call,
    path: str | None,
    events: AsyncIterator[Part | bytes | None],
    metadata: dict[str, str],
) -> list[Json]:
    written: dict[str, Json] = {}
    writer, target = None, ""
    async for event in events:
        if isinstance(event, Part) and event.name == "file":
            named = path or event.filename
            writer, target = _writer(call, named), guest_path(named)
            if target in written:
                raise InvalidRequest(
                    f"one upload cannot hold several files for the path {target!r}"
                )
            if len(written) == MAX_FILES:
                raise TooLarge(f"one upload may hold {MAX_FILES} files")
        elif writer and isinstance(event, bytes):
            await writer.write(event)
        elif writer and event is None:
            written[target], writer = await _finish(call, writer, metadata), None
    return list(written.values())


def _writer(call: Call, path: str | None) -> FileWriter:
    """In place, as E2B writes: watchers see the file itself written, and it keeps its mode."""
    if not path:
        raise InvalidRequest("the upload names no path")
    return call.box.writer(guest_path(path), in_place=True, user=call.owner)


async def _finish(call: Call, writer: FileWriter, metadata: dict[str, str]) -> Json:
    """The metadata replaces all that the file had."""
    file = await writer.close()
    changes: dict[str, bytes | None] = dict.fromkeys(metadata_of(file))
    changes |= {key: value.encode() for key, value in metadata.items()}
    if changes:
        named = {METADATA_PREFIX + key: value for key, value in changes.items()}
        await call.box.set_attributes(file.path, named, user=call.owner)
    described = {"name": file.name, "type": "file", "path": file.path}
    return described | ({"metadata": metadata} if metadata else {})


def _metadata_in(headers: Headers) -> dict[str, str]:
    metadata = {
        name.removeprefix(_METADATA_HEADER): value
        for name, value in headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    for key, value in metadata.items():
        if not (0 < len(key) <= _MAX_KEY_BYTES and value.isascii() and value.isprintable()):
            raise InvalidRequest(
                f"a metadata key must have 1 to {_MAX_KEY_BYTES} bytes, and its value be ASCII text"
            )
    if sum(len(key) + len(value) + 32 for key, value in metadata.items()) > MAX_METADATA_BYTES:
        raise InvalidRequest(
            f"metadata may have {MAX_METADATA_BYTES} bytes, counting 32 for each key"
        )
    return metadata


def _decoded(headers: Headers, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    encoding = headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip"):
        raise InvalidRequest("an upload's Content-Encoding must be gzip or identity")
    return _gunzipped(body) if encoding == "gzip" else body


async def _gunzipped(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A chunk at a time, however far a piece expands."""
    member = zlib.decompressobj(_GZIP)
    async for piece in body:
        full = False
        while piece or (full and not member.eof):
            if member.eof:
                member = zlib.decompressobj(_GZIP)
            try:
                data = member.decompress(piece, CHUNK_BYTES)
            except zlib.error as error:
                raise InvalidRequest(f"the body is not valid gzip: {error}") from None
            piece = member.unused_data if member.eof else member.unconsumed_tail
            full = len(data) == CHUNK_BYTES
            yield data
    if not member.eof:
        raise InvalidRequest("the body ends within its gzip stream")
