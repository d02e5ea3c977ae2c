"""Whatever a guest sends gives a result or a typed error."""

import asyncio
import errno
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_broker.errors import AenvError, GuestError
from aenv_broker.schema import Model
from aenv_tasks import data_port
from aenv_tasks.catalog import ExecRequest
from aenv_workers.guest import accounts, metrics
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.disk import GuestDisk
from aenv_workers.guest.files import GuestFiles, GuestWatches
from aenv_workers.guest.ports import GuestPorts
from aenv_workers.guest.protocol import Failure, Reply, ReplyDecoder
from aenv_workers.templates.built_in import BASE_DEFAULTS
from tests.rigs.fake_guest import encode_reply

EDGES = [0, 1, 2, 9, 127, 0o100644, 0o40755, 1 << 32, (1 << 63) - 1, 1 << 63, (1 << 64) - 1]
numbers = st.sampled_from(EDGES)
blobs = st.binary(max_size=12) | st.sampled_from([b"..", b"a/b", b"user:x:\xb2:\n", b"a:x:1000:\n"])


@st.composite
def spans(draw):
    start, data = draw(st.just(0) | numbers), draw(blobs)
    end = (start + len(data) + draw(st.sampled_from([0, 0, 1]))) % (1 << 64)
    return start, end, end, draw(numbers), data


def row(*parts):
    """Fields from strategies for one or for several."""
    return st.tuples(*parts).map(
        lambda drawn: [f for part in drawn for f in (part if isinstance(part, tuple) else [part])]
    )


def body_of(fields):
    (reply,) = ReplyDecoder().feed(encode_reply(1, *fields))
    return bytes(reply._rest)


# Bytes at random would nearly all be refused at their first length, so most have a reply's shape.
OUTPUT = row(*[numbers] * 5, spans(), spans())
ENTRY = row(numbers, blobs, numbers, numbers, blobs)
NUMBERS, DATA = row(numbers, numbers), row(blobs)
attributes = st.just((0,)) | st.tuples(numbers, blobs, blobs)
INODE = row(*[numbers] * 8, blobs, blobs, numbers, blobs, blobs, attributes).map(tuple)
launches = blobs | st.sampled_from([b"{}", b'{"tag": 5}', b'{"format": 2}', b'{"command": ["a"]}'])
PROCESS = row(numbers, st.just(b"id") | blobs, *[numbers] * 4, launches)
WATCH = {"sandbox": "box", "watch": "one"}
FILE = {"sandbox": "box", "path": b"/file"}
EXEC = ExecRequest(sandbox="box", command="true", timeout=1)
CONNECTION = {"sandbox": "box", "connection": "one"}


def commands(link):
    return GuestCommands(link, BASE_DEFAULTS)


def files(link):
    return GuestFiles(link, "root")


async def list_names(link):
    return [name async for name in GuestDisk(link).names("/")]


PARSERS = {
    "run": (OUTPUT, lambda g: commands(g).run("id", EXEC)),
    "read output": (OUTPUT, lambda g: commands(g).read("id", 0, 0, "output")),
    "write input": (NUMBERS, lambda g: commands(g).write("id", b"data")),
    "stat": (row(numbers, numbers, blobs), lambda g: files(g).stat(data_port.FileRequest(**FILE))),
    "list": (ENTRY, lambda g: files(g).list_folder(data_port.ListFolder(**FILE))),
    "read file": (DATA, lambda g: files(g).read(data_port.ReadFile(**FILE, offset=0))),
    "inspect": (row(*[numbers] * 8, blobs, blobs, blobs), lambda g: GuestDisk(g).inspect("/")),
    "names": (ENTRY, list_names),
    "describe": (row(blobs, INODE), lambda g: files(g).describe(data_port.FileRequest(**FILE))),
    "list folders": (
        row(numbers, numbers, blobs, numbers, blobs, INODE),
        lambda g: files(g).list_folders(data_port.ListFolders(sandbox="box", paths=[b"/", b"a"])),
    ),
    "write in place": (
        row(blobs, INODE),
        lambda g: files(g).write_in_place(data_port.WriteInPlace(**FILE, user="+", offset=0)),
    ),
    "remove": (NUMBERS, lambda g: files(g).remove_tree(data_port.FileRequest(**FILE))),
    "watch": (
        NUMBERS,
        lambda g: GuestWatches(g).start(
            data_port.StartWatch(**FILE | WATCH, recursive=True, lease_seconds=1), "root"
        ),
    ),
    "changes": (
        row(blobs, numbers, numbers, blobs),
        lambda g: GuestWatches(g).read(data_port.ReadChanges(**WATCH, offset=0, wait=True)),
    ),
    "processes": (PROCESS, lambda g: commands(g).running(data_port.ListProcesses(sandbox="box"))),
    "metrics": (row(*[numbers] * 8), metrics.measure_guest),
    "find account": (NUMBERS, lambda g: accounts.find_ids(g, "root")),
    "add account": (DATA, lambda g: accounts.add_user(g, "user")),
    "connect": (
        NUMBERS,
        lambda g: GuestPorts(g).connect(data_port.Connect(**CONNECTION, port=1, lease_seconds=1)),
    ),
    "receive": (
        row(spans(), numbers),
        lambda g: GuestPorts(g).receive(data_port.Receive(**CONNECTION, offset=0)),
    ),
    "send": (
        NUMBERS,
        lambda g: GuestPorts(g).send(data_port.Send(**CONNECTION, offset=0, data=b"data")),
    ),
}


class ScriptedLink:
    """It repeats its replies for a while, and then is given up on."""

    def __init__(self, bodies, error=0):
        self.account_lock = asyncio.Lock()
        self._replies = (Reply(1, error, memoryview(body)) for body in bodies * 20)

    async def call(self, *_):
        if not (reply := next(self._replies, None)):
            raise GuestError("the script has ended")
        return reply


@pytest.fixture(scope="module")
def run():
    with pytest.MonkeyPatch.context() as patch, asyncio.Runner() as runner:
        patch.setattr("aenv_workers.guest.protocol._FRUITLESS_SECONDS", 0)
        patch.setattr(metrics, "_SAMPLE_SECONDS", 0)
        yield runner.run


@pytest.mark.parametrize(("shape", "ask"), PARSERS.values(), ids=PARSERS)
@settings(max_examples=60)
@given(data=st.data())
def test_any_reply_is_understood_or_blamed_on_the_guest(run, shape, ask, data):
    shaped = shape.map(body_of)
    damaged = st.builds(
        lambda body, at, noise: body[:at] + noise + body[at + 1 :],
        shaped,
        st.integers(0, 99),
        blobs,
    )
    bodies = data.draw(st.lists(shaped | damaged | st.binary(), min_size=1, max_size=2))
    with suppress(GuestError):
        if isinstance(result := run(ask(ScriptedLink(bodies))), Model):
            sent_on = result.model_dump_json()
            assert type(result).model_validate_json(sent_on).model_dump_json() == sent_on


@pytest.mark.parametrize("ask", [ask for _, ask in PARSERS.values()], ids=PARSERS)
def test_any_error_number_is_a_typed_error_that_is_not_ours(run, ask):
    blames = set()
    for error in (*errno.errorcode, *Failure, 999, (1 << 32) - 1):
        try:
            run(ask(ScriptedLink([b""], error)))
        except AenvError as raised:
            blames.add(raised.blame)
    assert blames
    assert blames <= {"guest", "caller"}


framing = st.sampled_from([b"\xc0", b"\xdb", b"\xdc", b"\xdd", bytes(8), bytes(16)])
frames = st.builds(encode_reply, numbers, blobs)


@given(st.lists(framing | frames | st.binary()).map(b"".join), st.integers(1, 40))
def test_the_same_replies_are_found_however_the_stream_is_cut(stream, step):
    decoder = ReplyDecoder()
    pieces = (stream[at : at + step] for at in range(0, len(stream), step))
    piecemeal = [reply for piece in pieces for reply in decoder.feed(piece)]
    assert piecemeal == list(ReplyDecoder().feed(stream))
