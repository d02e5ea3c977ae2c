"""Whose fault it is when a guest keeps answering, and a call still does not end."""

import asyncio
import errno
import socket
import time

import pytest

from aenv_broker.errors import DeadlineExceeded, GuestUnresponsive
from aenv_workers.guest import link
from aenv_workers.guest.disk import GuestDisk
from aenv_workers.guest.protocol import Op
from tests.rigs.fake_guest import against

ALWAYS_BUSY = {Op.DISK_CLOSE: errno.EAGAIN}


@pytest.fixture(autouse=True)
def _short_silence(monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.5)


@pytest.mark.parametrize(
    ("hosts_share", "error"),
    [(0, GuestUnresponsive), (0.1, GuestUnresponsive), (0.6, DeadlineExceeded)],
)
def test_the_blame_goes_to_whoever_had_most_of_the_time(hosts_share, error):
    with pytest.raises(error, match="write its disk out"):
        against(
            ALWAYS_BUSY,
            lambda guest: GuestDisk(guest).close(seconds=2),
            delayed_seconds=lambda: hosts_share * time.monotonic(),
        )


def test_the_time_that_a_guest_was_asked_to_take_is_not_held_against_it():
    async def wait(guest):
        async with guest.deadline(1, "end", asked=60):
            await asyncio.Event().wait()

    with pytest.raises(DeadlineExceeded):
        against({}, wait)


def test_the_time_for_which_a_guest_was_paused_is_not_held_against_it():
    async def wait(guest):
        async with guest.deadline(2, "end"):
            await guest.suspend()
            await guest.call(Op.DISK_CLOSE)

    with pytest.raises(DeadlineExceeded):
        against(ALWAYS_BUSY, wait)


def test_a_connection_that_the_guest_has_forgotten_is_soon_given_up(monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 15)  # which would end the wait otherwise
    opened, forgotten = link.GuestLink.open, [socket.socketpair()]

    def open_with_a_dud(self, connect, *others):
        async def dud_first():
            if forgotten:
                return await asyncio.open_connection(sock=forgotten.pop()[0])
            return await connect()

        opened(self, dud_first, *others)

    monkeypatch.setattr(link.GuestLink, "open", open_with_a_dud)
    with forgotten[0][1]:
        assert against(ALWAYS_BUSY, lambda guest: guest.call(Op.DISK_CLOSE)).error == errno.EAGAIN
