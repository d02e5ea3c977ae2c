import asyncio

import pytest

from aenv_broker.errors import NoCapacity, NodeUnavailable
from aenv_tasks.data_port import GiveLogin
from aenv_tasks.recipes import Login
from aenv_workers.templates import logins

LOGIN = Login(user="someone", password="secret")


def test_a_login_serves_one_build_and_those_that_nobody_takes_are_few_and_brief(monkeypatch):
    async def scenario():
        held = logins.ClientLogins()
        for number in range(1024):
            await held.keep(GiveLogin(login_id=f"login-{number}", login=LOGIN))
        with pytest.raises(NoCapacity):
            await held.keep(GiveLogin(login_id="login-more", login=LOGIN))
        assert held.take("login-0") == LOGIN
        with pytest.raises(NodeUnavailable):
            held.take("login-0")
        await asyncio.sleep(0.01)
        with pytest.raises(NodeUnavailable, match="start another build"):
            held.take("login-1")

    monkeypatch.setattr(logins, "_KEPT_SECONDS", 0)
    asyncio.run(scenario())
