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
    try:
        reader = _Reader(boundary)
        async for piece in body:
            for event in reader.feed(piece):
                yield event
    except FormParserError as error:
        raise InvalidRequest(f"the multipart body is malformed: {error}") from None
    if not reader.ended:
        raise InvalidRequest("the multipart body ends early")


class _Reader:
    def __init__(self, boundary: bytes) -> None:
        self.ended = False
        self._events: list[Part | bytes | None] = []
        self._headers = bytearray()
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_begin": lambda: self._add_to_headers(b"\n", 0, 1),
                "on_header_field": self._add_to_headers,
                "on_header_value": self._add_to_headers,
                "on_headers_finished": self._begin_content,
                "on_part_data": lambda data, start, end: self._events.append(data[start:end]),
                "on_part_end": lambda: self._events.append(None),
                "on_end": self._end,
            },
        )

    def feed(self, piece: bytes) -> list[Part | bytes | None]:
        self._parser.write(piece)
        events, self._events = self._events, []
        return events

    def _add_to_headers(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]
        if len(self._headers) > _MAX_HEADER_BYTES:
            raise InvalidRequest(f"a part's headers may have {_MAX_HEADER_BYTES} bytes")

    def _begin_content(self) -> None:
        lines = self._headers.decode(errors="surrogateescape").split("\n")
        disposition = "".join(
            line for line in lines if line.lower().startswith("content-disposition")
        )
        named = {
            name.lower(): _ESCAPE.sub(_unescaped, quoted) or bare
            for name, quoted, bare in _PARAMETER.findall(disposition)
        }
        self._events.append(Part(named.get("name", ""), named.get("filename", "")))
        self._headers.clear()

    def _end(self) -> None:
        self.ended = True


def _unescaped(escape: re.Match[str]) -> str:
    return escape[1] or chr(int(escape[2], 16))
