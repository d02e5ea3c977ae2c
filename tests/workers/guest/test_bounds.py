"""What a guest can make the host do. A slow machine only makes these counts smaller."""

import asyncio
import time
from contextlib import suppress
from itertools import count

import pytest

from aenv_broker.errors import GuestError
from aenv_tasks import data_port
from aenv_tasks.catalog import ExecRequest
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.disk import GuestDisk
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.link import BURST_BYTES, BYTES_PER_SECOND
from aenv_workers.guest.ports import GuestPorts
from aenv_workers.guest.protocol import MAX_DATA_BYTES, Op
from aenv_workers.templates.built_in import BASE_DEFAULTS
from tests.rigs.fake_guest import against, encode_reply, linked_to, shake_hands

MIB = 1 << 20
CONNECTION = {"sandbox": "box", "connection": "one"}
RUNNING, ENDED, SILENT = (0, 0, 0, 0, 0), (1, 0, 0, 0, 0), (0, 0, 0, 0, b"")


def commands(link):
    return GuestCommands(link, BASE_DEFAULTS)


def seconds_of(work):
    """Cuts `work(link)` short after a moment, and says how long it really had."""

    async def use(link):
        began = time.monotonic()
        with suppress(TimeoutError):
            await asyncio.wait_for(work(link), 0.4)
        return time.monotonic() - began

    return use


@pytest.mark.parametrize("hanging_up", [False, True], ids=["staying", "hanging up"])
@pytest.mark.parametrize(
    "unit", [b"\xc0", b"a", encode_reply(1)], ids=["delimiters", "endless", "unasked"]
)
def test_junk_is_read_no_faster_than_its_allowance(monkeypatch, unit, hanging_up):
    monkeypatch.setattr("aenv_workers.guest.link.BURST_BYTES", 1000)
    flood, sent = unit * (65536 // len(unit)), 0

    async def guest(reader, writer):
        nonlocal sent
        await shake_hands(reader, writer)
        for _ in range(16) if hanging_up else count():
            writer.write(flood)
            await writer.drain()
            sent += len(flood)

    seconds = linked_to(guest, seconds_of(lambda _: asyncio.Event().wait()))
    in_buffers = MIB
    assert 0 < sent < in_buffers + seconds * BYTES_PER_SECOND


def test_answers_do_not_use_up_the_allowance_for_junk(monkeypatch):
    monkeypatch.setattr("aenv_workers.guest.link.BYTES_PER_SECOND", 1)
    escaped = b"\xc0" * MAX_DATA_BYTES

    async def read_much(link):
        rounds = range(2 * BURST_BYTES // MAX_DATA_BYTES)
        return {await GuestDisk(link).read("/file", 0) for _ in rounds}

    assert against({Op.DISK_READ: (escaped,)}, read_much) == {escaped}


POLLS = {
    "exit": lambda link: commands(link).read("id", 0, 0, "exit"),
    "output": lambda link: commands(link).read("id", 0, 0, "output"),
    "input": lambda link: commands(link).write("id", b"data"),
    "receive": lambda link: GuestPorts(link).receive(data_port.Receive(**CONNECTION, offset=0)),
    "send": lambda link: GuestPorts(link).send(data_port.Send(**CONNECTION, offset=0, data=b"a")),
}


@pytest.mark.parametrize("poll", POLLS.values(), ids=POLLS)
def test_a_guest_that_never_waits_cannot_make_the_host_spin(poll):
    nothing_yet = {
        Op.READ_OUTPUT: (*RUNNING, *SILENT, *SILENT),
        Op.WRITE_INPUT: (0,),
        Op.AWAIT_INPUT: (),
        Op.RECEIVE: (*SILENT, 0),
        Op.SEND: (0,),
    }
    polls = 0

    async def keep_polling(link):
        nonlocal polls
        while polls := polls + 1:
            await poll(link)

    seconds = against(nothing_yet, seconds_of(keep_polling))
    assert 0 < polls <= 1 + 5 * seconds


def test_requests_do_not_pile_up_for_a_guest_that_answers_without_reading():
    ends, guesses = [], None

    async def guest(reader, writer):
        nonlocal guesses
        guesses = count(await shake_hands(reader, writer) + 1)
        ends.append(writer)
        await asyncio.Event().wait()

    async def write_much(link):
        for written in range(64):
            call = asyncio.create_task(link.call(Op.WRITE_FILE, bytes(MIB)))
            await asyncio.sleep(0)
            ends[0].write(encode_reply(next(guesses)))
            while not call.done():
                if len(ends) > 1:
                    return written
                await asyncio.sleep(0.001)
        raise AssertionError("the connection was never dropped")

    assert linked_to(guest, write_much) <= 10


def test_hanging_up_does_not_get_requests_resent_without_limit():
    connections, size = 0, 8 * MIB

    async def guest(reader, writer):
        nonlocal connections
        connections += 1
        await shake_hands(reader, writer)
        await reader.read(1)

    seconds = linked_to(guest, seconds_of(lambda link: link.call(Op.WRITE_FILE, bytes(size))))
    assert 0 < connections <= 2 + seconds * 32 * MIB / size


def test_a_result_holds_no_more_output_than_was_asked_for():
    request = ExecRequest(sandbox="box", command="true", timeout=1, max_output=10)
    much = (0, 1000, 1000, 1, bytes(1000))
    answers = {Op.SPAWN: (7,), Op.READ_OUTPUT: (*ENDED, *much, *much)}
    result = against(answers, lambda link: commands(link).run("id", request))
    assert (result.stdout, result.stderr, result.truncated) == (bytes(10), bytes(10), True)


def test_a_reply_cannot_hold_endless_entries_or_attributes():
    folder = data_port.ListFolder(sandbox="box", path=b"/")
    entries = {Op.LIST: (1, b"a", 0, 0, b"") * 7000}
    with pytest.raises(GuestError, match="allowed"):
        against(entries, lambda link: GuestFiles(link, "root").list_folder(folder))
    attributes = {Op.DISK_INSPECT: (0o100644, *[0] * 7, b"", *[b""] * 40_000)}
    with pytest.raises(GuestError, match="allowed"):
        against(attributes, lambda link: GuestDisk(link).inspect("/"))


def test_a_connection_cannot_skip_bytes():
    with pytest.raises(GuestError, match="another part"):
        against({Op.RECEIVE: (5, 6, 6, 0, b"a", 0)}, POLLS["receive"])
