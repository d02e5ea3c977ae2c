"""An upload is read the same however it is cut, and a damaged one gives a typed error."""

import asyncio
import gzip
from contextlib import suppress

import httpx
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_broker.errors import InvalidRequest
from aenv_gateway.sandbox_api.multipart import Part, parts_of
from aenv_gateway.sandbox_api.uploads import _gunzipped
from aenv_tasks.data_port import CHUNK_BYTES

MEDIA_TYPE = "multipart/form-data; boundary=edge"
names = st.text('a/\\";= é\n', min_size=1)
contents = st.lists(st.sampled_from([b"\r\n", b"--", b"edg", b"\r\n--edg!", b"\xff"])).map(b"".join)
forms = st.lists(st.tuples(names, contents), min_size=1, max_size=3)
steps = st.integers(1, 200)


def read(parse, body, step):
    async def pieces():
        for start in range(0, len(body), step):
            yield body[start : start + step]

    async def gather():
        return [event async for event in parse(pieces())]

    return asyncio.run(gather())


def encoded(form):
    files = [("file", file) for file in form]
    return httpx.Request("POST", "/", files=files, headers={"Content-Type": MEDIA_TYPE}).read()


@settings(max_examples=60)
@given(forms, steps)
def test_a_form_gives_back_its_names_and_contents(form, step):
    found = []
    for event in read(lambda body: parts_of(MEDIA_TYPE, body), encoded(form), step):
        if isinstance(event, Part):
            found.append((event.filename, b""))
        elif event:
            found[-1] = found[-1][0], found[-1][1] + event
    assert found == form


@settings(max_examples=60)
@given(forms, st.integers(0, 300), st.binary(max_size=4), steps)
def test_a_damaged_form_is_refused_or_has_only_whole_parts(form, at, noise, step):
    body = encoded(form)
    with suppress(InvalidRequest):
        events = read(lambda b: parts_of(MEDIA_TYPE, b), body[:at] + noise + body[at + 1 :], step)
        assert events.count(None) == sum(isinstance(event, Part) for event in events)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([0, 1, CHUNK_BYTES, 3 * CHUNK_BYTES + 1]), min_size=1, max_size=3),
    st.integers(1, 3000),
)
def test_gzip_members_expand_a_chunk_at_a_time(sizes, step):
    pieces = read(_gunzipped, b"".join(gzip.compress(bytes(size)) for size in sizes), step)
    assert max(map(len, pieces)) <= CHUNK_BYTES
    assert b"".join(pieces) == bytes(sum(sizes))
