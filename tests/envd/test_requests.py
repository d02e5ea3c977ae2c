"""envd's own parser, compiled here under the address and undefined-behaviour sanitizers."""

import errno
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_workers.guest.protocol import ReplyDecoder, encode_request
from tests.rigs.paths import CHECKOUT

ENVD = CHECKOUT / "workers" / "envd"
KINDS = [int, bytes, str, list]
MAX_REQUEST_BYTES = 4 << 20
LAST = 0xABCDEF


@pytest.fixture(scope="module")
def replies_to(tmp_path_factory):
    program = tmp_path_factory.mktemp("envd") / "echo_fields"
    sources = [ENVD / name for name in ("fields.c", "loop.c", "system.c")]
    subprocess.run(
        [
            *shlex.split(os.environ.get("CC", "cc")),
            *("-std=gnu11", "-D_GNU_SOURCE", "-I", ENVD, "-o", program),
            *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
            *(Path(__file__).with_name("echo_fields.c"), *sources),
        ],
        check=True,
        timeout=120,
    )

    def replies_to(stream):
        # Finding leaks takes ptrace, which a container may forbid.
        options = {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run([program], input=stream, capture_output=True, env=options, timeout=60)
        assert done.returncode == 0, done.stderr.decode()
        return list(ReplyDecoder().feed(done.stdout))

    return replies_to


def code_for(kinds):
    return sum(KINDS.index(kind) << 2 * n for n, kind in enumerate(kinds)) | 1 << 2 * len(kinds)


def echo_of(request, fields):
    texts = (text for field in fields for text in (field if isinstance(field, list) else [field]))
    echoed = (text.encode() if isinstance(text, str) else text for text in texts)
    (reply,) = ReplyDecoder().feed(encode_request(request, 0, *echoed))
    return reply


awkward = st.lists(st.sampled_from([b"\xc0", b"\xdb", b"\xdc", b"\xdd", b"\0", b"a" * 7]))
blobs = awkward.map(b"".join) | st.binary()
texts = st.text("aۀ", max_size=9)
numbers = st.integers(0, 40) | st.sampled_from([1 << 32, 1 << 61, 1 << 63, (1 << 64) - 1])
rows = st.lists(numbers | blobs | texts | st.lists(texts, max_size=3), max_size=5)
codes = st.lists(st.sampled_from(KINDS), max_size=6).map(code_for)
mismatched = st.builds(lambda code, fields: encode_request(1, code, *fields), codes, rows)
cut_short = st.builds(lambda frame, size: frame[:size], mismatched, st.integers(0, 60))


@settings(max_examples=80)
@given(st.lists(mismatched | cut_short | blobs, max_size=12).map(b"".join), rows)
def test_a_request_is_understood_after_anything(replies_to, noise, fields):
    request = encode_request(LAST, code_for([*map(type, fields)]), *fields)
    *others, last = replies_to(noise + request)
    assert last == echo_of(LAST, fields)
    assert {reply.error for reply in others} <= {0, errno.EPROTO}


@pytest.mark.parametrize("filler", [b"a", b"\xc0"])
def test_an_oversized_request_is_passed_over(replies_to, filler):
    oversized = encode_request(1, code_for([bytes]), filler * MAX_REQUEST_BYTES)
    assert replies_to(oversized + encode_request(LAST, code_for([int]), 7)) == [echo_of(LAST, [7])]
