import asyncio
from contextlib import ExitStack

import pytest

from aenv_broker.connection import connect
from aenv_broker.errors import BrokerUnavailable
from aenv_broker.locks import FleetLocks
from aenv_broker.records.sweeps import SweepRecords


def test_every_kind_of_call_fails_with_our_error_and_works_again_after_an_outage(server):
    async def scenario():
        async with connect(server.url) as redis:
            script = redis.register_script("return 1")
            calls = redis.ping, script, lambda: redis.pipeline().ping().execute()
            with server.down():
                for call in (*calls, SweepRecords(redis).redis_run):
                    with pytest.raises(BrokerUnavailable):
                        await call()
            assert all([await call() for call in calls])  # Redis does not have the script yet

    asyncio.run(scenario())


def test_a_lock_may_lapse_or_lose_redis_while_it_is_held(server):
    async def scenario():
        async with connect(server.url) as redis:
            locks = FleetLocks(redis, lease_seconds=60)
            async with locks.hold("lapses"):
                await redis.flushall()
            with ExitStack() as outage:
                async with locks.hold("loses Redis"):
                    outage.enter_context(server.down())

    asyncio.run(scenario())


def test_a_redis_that_forbids_asking_for_its_run_has_an_empty_one(server):
    async def scenario():
        async with connect(server.url) as redis:
            assert await SweepRecords(redis).redis_run()
            await redis.execute_command("ACL", "SETUSER", "default", "-info")
            assert await SweepRecords(redis).redis_run() == ""

    asyncio.run(scenario())
