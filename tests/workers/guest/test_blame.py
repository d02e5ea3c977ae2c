"""The host's own troubles are not the guest's silence."""

import asyncio
import errno
import os
import time

import pytest

from aenv_broker.errors import AenvError, GuestUnresponsive
from aenv_workers.guest import link
from aenv_workers.guest.protocol import Op
from tests.rigs.fake_guest import against


def failure_to_connect(error):
    async def connect():
        raise error

    async def main():
        (guest := link.GuestLink()).open(connect)
        await asyncio.wait_for(guest.ready(), 20)

    with pytest.raises(AenvError) as failure:
        asyncio.run(main())
    return failure.value


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENOMEM, errno.EBADF, errno.ENOENT])
def test_a_host_that_cannot_connect_is_to_blame(monkeypatch, caplog, number):
    monkeypatch.setattr(link, "_HOST_TROUBLE_SECONDS", 0.05)
    assert failure_to_connect(OSError(number, os.strerror(number))).blame == "infrastructure"
    assert caplog.text.count("Traceback") == 1


def test_a_guest_that_refuses_every_connection_is_to_blame(monkeypatch, caplog):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(link, "_HOST_TROUBLE_SECONDS", 0.05)
    assert isinstance(failure_to_connect(ConnectionRefusedError()), GuestUnresponsive)
    assert not caplog.text


def test_a_worker_that_stood_still_hears_the_answer(monkeypatch):
    async def use(guest):
        monkeypatch.setattr(link, "SILENCE_SECONDS", 1)
        monkeypatch.setattr(link, "_OVERSLEPT_SECONDS", 0.1)
        asyncio.get_running_loop().call_soon(time.sleep, 1.3)
        return (await guest.call(Op.STAT)).number()

    assert against({Op.STAT: (7,)}, use) == 7
