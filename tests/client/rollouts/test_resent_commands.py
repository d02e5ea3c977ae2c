"""A command that is sent again runs once, though a reset has made the guest forget it."""

import pytest

from aenv_broker.app import RESULT_PREFIX, claim_key
from aenv_client.errors import SandboxReset
from tests.rigs.guest import sh


def test_a_reset_refuses_the_commands_before_it_and_no_others(fleet, busybox, monkeypatch):
    session = fleet._session

    def send_as(operation):
        with monkeypatch.context() as patch:
            patch.setattr(session._dispatcher, "next_id", lambda: operation)
            return box.exec("echo ran >> /runs")

    with fleet.create(busybox, auto_resume=True).get() as box:
        (first := box.exec("echo ran >> /runs")).get()
        box.pause(disk_only=True).get()
        # As if its first node had died, so that this one takes it over.
        send_as(f"{session._dispatcher.next_id()}.1").get()

        session.run(session.redis.delete(claim_key(first.id), RESULT_PREFIX + first.id)).get()
        with pytest.raises(SandboxReset):
            send_as(first.id).get()
        assert sh(box, "cat /runs").split() == ["ran", "ran"]
