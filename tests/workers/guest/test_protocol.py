"""The host's side of the link, against a guest that may send anything."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_broker.errors import DeadlineExceeded, GuestError, GuestUnresponsive
from aenv_tasks import data_port
from aenv_tasks.catalog import ExecRequest
from aenv_workers.guest import link
from aenv_workers.guest.commands import GuestCommands
from aenv_workers.guest.files import GuestFiles
from aenv_workers.guest.protocol import MAX_FRAME_BYTES, Op, ReplyDecoder
from aenv_workers.templates.built_in import BASE_DEFAULTS
from tests.rigs.fake_guest import against, encode_reply

awkward_bytes = st.lists(st.sampled_from([b"\xc0", b"\xdb", b"\xdc", b"\xdd", b"a"])).map(b"".join)


@given(awkward_bytes, awkward_bytes, st.integers(0, 200), st.integers(1, 50))
def test_a_reply_is_found_after_noise_and_a_frame_cut_short(data, noise, cut, step):
    stream = noise + encode_reply(1, data)[:-2][:cut] + encode_reply(2, data)
    decoder = ReplyDecoder()
    pieces = (stream[at : at + step] for at in range(0, len(stream), step))
    *_, last = (reply for piece in pieces for reply in decoder.feed(piece))
    assert (last.request, last.data(), last.remaining) == (2, data, 0)


def test_an_endless_frame_is_not_kept():
    decoder, frame = ReplyDecoder(), encode_reply(1, bytes(2 * MAX_FRAME_BYTES))
    pieces = (frame[at : at + 65536] for at in range(0, len(frame), 65536))
    assert [reply for piece in pieces for reply in decoder.feed(piece)] == []


def run_command(connection):
    request = ExecRequest(sandbox="box", command="true", timeout=1, max_output=1000)
    return GuestCommands(connection, BASE_DEFAULTS).run("command", request)


ENDED, EMPTY_STREAM = (1, 0, 0, 0, 0), (0, 0, 0, 1, b"")


def test_an_honest_guest_is_understood():
    answers = {Op.SPAWN: (7,), Op.READ_OUTPUT: (*ENDED, 0, 2, 2, 1, b"hi", *EMPTY_STREAM)}
    assert against(answers, run_command).stdout == b"hi"


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ((*ENDED, 0, 1 << 40, 1 << 40, 1, b"more", *EMPTY_STREAM), "more output"),
        ((*ENDED, 5, 1, 1, 1, b"", *EMPTY_STREAM), "does not add up"),
        ((*ENDED, 0, 0, 0, 1, 1 << 60), "allowed"),
        ((1, 0), "ends early"),
    ],
)
def test_a_lying_guest_is_blamed(output, cause):
    with pytest.raises(GuestError, match=cause):
        against({Op.SPAWN: (7,), Op.READ_OUTPUT: output}, run_command)


@pytest.mark.parametrize("name", [b"..", b".", b"", b"a/b", b"/etc", b"a\0"])
def test_a_listed_name_cannot_be_a_path(name):
    request = data_port.ListFolder(sandbox="box", path=b"/")
    with pytest.raises(GuestError, match="not a file's name"):
        against(
            {Op.LIST: (1, name, 0, 0, b"")}, lambda c: GuestFiles(c, "root").list_folder(request)
        )


def test_an_unknown_protocol_is_refused():
    with pytest.raises(GuestError, match="protocol 99"):
        against({Op.HELLO: (99,)}, run_command)


def test_a_silent_guest_is_given_up_on(monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 1)
    with pytest.raises(GuestUnresponsive):
        against({}, run_command)


def test_a_guest_that_the_host_holds_up_is_not_blamed(monkeypatch):
    for name, seconds in (("SILENCE", 2), ("_STALL", 0.2), ("MAX_WAITING", 3)):
        monkeypatch.setattr(link, f"{name}_SECONDS", seconds)
    with pytest.raises(DeadlineExceeded, match="held the guest up"):
        against({}, run_command, delayed_seconds=time.monotonic)
