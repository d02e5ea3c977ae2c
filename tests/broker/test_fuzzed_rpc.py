"""Whatever arrives on a data port or a local socket is answered or hung up on."""

import asyncio
import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_broker import rpc
from aenv_broker.errors import AenvError
from aenv_tasks import data_port

HEADER = struct.Struct("<BII")


def frame(name, text, data=b""):
    return HEADER.pack(len(name), len(text), len(data)) + name + text + data


GREETING = frame(b"greet", b'{"key": "secret"}')
SEND = {"sandbox": "box", "connection": "one", "offset": 0}

values = st.sampled_from([None, True, -1, 0, 1 << 70, 0.5, float("nan"), "", "\ud800", "a", [], {}])
keys = st.sampled_from([*SEND, "key", "size", "code", "message", "data", "\ud800"])
messages = st.builds(
    lambda base, changes: json.dumps(base | changes).encode(),
    st.sampled_from([{}, SEND, {"size": 1}, {"code": "not_found", "message": "gone"}]),
    st.dictionaries(keys, values, max_size=2),
)
texts = messages | st.binary(max_size=20) | st.just(b"[" * 900)
names = st.sampled_from([b"greet", b"send", b"ok", b"error", b"", b"\xff"])
headers = st.builds(HEADER.pack, st.integers(0, 255), *[st.integers(0, (1 << 32) - 1)] * 2)
frames = st.builds(frame, names, texts, st.binary(max_size=4))
streams = st.lists(frames | headers | st.binary(max_size=12), max_size=4).map(b"".join)


class Sink:
    def __init__(self):
        self.frames, self.closed = [], False

    def write(self, data):
        self.frames.append(data)

    async def drain(self):
        pass

    def close(self):
        self.closed = True


def reader_of(received, ended=True):
    reader = asyncio.StreamReader()
    reader.feed_data(received)
    if ended:
        reader.feed_eof()
    return reader


def serve(received):
    """The requests that reached a handler, and the replies."""
    service, handled, sink = rpc.Service(greeting=data_port.GREET), [], Sink()

    async def greet(request):
        if request.key != "secret":
            raise AenvError("refused")

    async def send(request):
        handled.append(request)

    async def main():
        await asyncio.wait_for(service.serve(reader_of(received), sink), 5)

    service.on(data_port.GREET, greet)
    service.on(data_port.SEND, send)
    asyncio.run(main())
    assert sink.closed
    return handled, sink.frames


@given(streams)
def test_nothing_is_handled_without_the_greeting(received):
    handled, replies = serve(received)
    assert (handled, len(replies) <= 1) == ([], True)


@given(streams)
def test_a_malformed_call_is_the_callers_fault(received):
    handled, (_, *replies) = serve(GREETING + received)
    refusals = [reply for reply in replies if reply[HEADER.size :].startswith(b"error")]
    assert all(b'"invalid_request"' in refusal for refusal in refusals)
    assert len(handled) <= len(replies) - len(refusals)


@given(frames | streams)
def test_any_reply_is_a_result_a_typed_error_or_a_broken_connection(received):
    async def call():
        ends = reader_of(received), Sink()
        return await rpc.call(ends, data_port.SEND, data_port.Send(**SEND))

    try:
        reply = asyncio.run(call())
    except (AenvError, ConnectionError):
        return
    assert isinstance(reply.size, int)
    assert received[HEADER.size :].startswith(b"ok")


@pytest.mark.parametrize("size", [4 << 20, (1 << 32) - 1])
def test_an_oversized_frame_is_refused_at_its_header(size):
    async def call():
        ends = reader_of(HEADER.pack(2, 2, size), ended=False), Sink()
        await asyncio.wait_for(rpc.call(ends, data_port.SEND, data_port.Send(**SEND)), 5)

    with pytest.raises(ConnectionError, match="over the limit"):
        asyncio.run(call())
