import asyncio

from aenv_workers.system.background import Background, SharedWork


def test_shared_work_ends_with_its_last_waiter_and_a_later_one_starts_afresh():
    seen = []

    async def endless():
        try:
            await asyncio.Event().wait()
        finally:
            seen.append("cancelled")
            await asyncio.sleep(0.05)

    async def main():
        shared = SharedWork(Background())
        waiters = [asyncio.ensure_future(shared.join_while_wanted("a", endless)) for _ in range(2)]
        await asyncio.sleep(0.01)
        for waiter, expected in zip(waiters, ([], ["cancelled"]), strict=True):
            waiter.cancel()
            await asyncio.sleep(0.01)
            assert seen == expected
        return await shared.join_while_wanted("a", lambda: asyncio.sleep(0.1, "afresh"))

    assert asyncio.run(main()) == "afresh"
