"""Reading `multipart/form-data` as it arrives, holding no part whole."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from aenv_broker.errors import InvalidRequest

_MAX_HEADER_BYTES = 16 << 10  # of one part
# The library's own reading of these would cut a path with a backslash down to its last name.
_PARAMETER = re.compile(r';\s*([\w*]+)=(?:"((?:[^"\\]|\\.)*)"|([^;\s]*))')
_ESCAPE = re.compile(r'\\([\\"])|%(22|0A|0D)')


@dataclass(frozen=True)
class Part:
    name: str
    filename: str


async def parts_of(
    media_type: str, body: AsyncIterator[bytes]
) -> AsyncIterator[Part | bytes | None]:
    """For each part: its `Part`, then pieces of its content, then None."""
    if not (boundary := parse_options_header(media_type)[1].get(b"boundary")):
        raise InvalidRequest("a multipart body needs a boundary")
    events: list[Part | bytes | None] = []
    headers, ended = bytearray(), False

    def add_to_headers(data: bytes, start: int, end: int) -> None:
        headers.extend(data[start:end])
        if len(headers) > _MAX_HEADER_BYTES:
            raise InvalidRequest(f"a part's headers may have {_MAX_HEADER_BYTES} bytes")

    def finish() -> None:
        nonlocal ended
        ended = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": headers.clear,
                "on_header_begin": lambda: add_to_headers(b"\n", 0, 1),
                "on_header_field": add_to_headers,
                "on_header_value": add_to_headers,
                "on_headers_finished": lambda: events.append(_part_with(headers)),
                "on_part_data": lambda data, start, end: events.append(data[start:end]),
                "on_part_end": lambda: events.append(None),
                "on_end": finish,
            },
        )
        async for piece in body:
            parser.write(piece)
            for event in events:
                yield event
            events.clear()
    except FormParserError as error:
        raise InvalidRequest(f"the multipart body is malformed: {error}") from None
    if not ended:
        raise InvalidRequest("the multipart body ends early")


def _part_with(headers: bytearray) -> Part:
    lines = headers.decode(errors="surrogateescape").split("\n")
    disposition = "".join(line for line in lines if line.lower().startswith("content-disposition"))
    named = {
        name.lower(): _ESCAPE.sub(_unescaped, quoted) or bare
        for name, quoted, bare in _PARAMETER.findall(disposition)
    }
    return Part(named.get("name", ""), named.get("filename", ""))


def _unescaped(escape: re.Match[str]) -> str:
    return escape[1] or chr(int(escape[2], 16))
