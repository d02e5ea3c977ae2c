import asyncio

import pytest

from aenv_broker import multiplexer
from aenv_broker.errors import BrokerUnavailable
from aenv_broker.multiplexer import Multiplexer


def test_each_caller_gets_its_own_reply_though_others_fail_or_give_up(server):
    async def scenario():
        redis = Multiplexer(server.url)
        await redis.execute(("PING",))
        commands = [("ECHO", f"é\r\n{n}") if n % 3 else ("NONSENSE",) for n in range(90)]
        calls = [asyncio.ensure_future(redis.execute(("PING",), each)) for each in commands]
        await asyncio.sleep(0)
        for call in calls[1::3]:
            call.cancel()
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert outcomes[2::3] == [text for _, text in commands[2::3]]
        assert {type(each) for each in outcomes[::3]} == {BrokerUnavailable}

    asyncio.run(scenario())


def test_it_fails_in_an_outage_and_works_afterwards(server):
    async def scenario():
        script = Multiplexer(server.url).register_script("return ARGV[1]")
        assert await script(["before"]) == "before"
        with server.down():
            for _ in range(2):
                with pytest.raises(BrokerUnavailable):
                    await script(["meanwhile"])
        assert await script(["after"]) == "after"  # Redis has forgotten the script

    asyncio.run(scenario())


def test_a_reply_that_comes_too_late_goes_to_nobody(server, monkeypatch):
    async def scenario():
        redis = Multiplexer(server.url)
        await redis.execute(("PING",))
        with server.frozen(), monkeypatch.context() as patch:
            patch.setattr(multiplexer, "SOCKET_TIMEOUT", 0.1)
            with pytest.raises(BrokerUnavailable, match="in time"):
                await redis.execute(("ECHO", "late"))
        assert await redis.execute(("ECHO", "next")) == "next"

    asyncio.run(scenario())
