"""Failures that Python would keep quiet about."""

import asyncio

import pytest

from aenv_broker.concurrency import Stopwatch, cancel_all, excusing, outcomes_of, start_task
from aenv_broker.errors import NotFound


async def fail(error):
    raise error


def logged(caplog):
    return [record.exc_info[0] for record in caplog.records]


def test_a_task_that_fails_and_is_then_cancelled_is_logged(caplog):
    async def main():
        errors = (KeyError(), NotFound(), EOFError())
        tasks = [start_task(fail(error), expected=(EOFError,)) for error in errors]
        await asyncio.sleep(0)
        await cancel_all([*tasks, start_task(asyncio.sleep(60))])

    asyncio.run(main())
    assert logged(caplog) == [KeyError]


def test_a_bug_is_logged_even_if_another_error_comes_first(caplog):
    errors = [NotFound(), KeyError()]
    assert asyncio.run(outcomes_of(map(fail, errors))) == errors
    assert logged(caplog) == [KeyError]


def test_a_deadline_is_put_off_by_what_was_waited():
    async def scenario():
        waits, delays = Stopwatch(), []
        with pytest.raises(TimeoutError):
            async with excusing(0.05, waits.seconds, delays.append):
                waits.set("held", is_on=True)
                await asyncio.sleep(0.2)
                waits.set("held", is_on=False)
                delays.append("outlasted")
                await asyncio.sleep(60)
        assert delays == [1, "outlasted"]

    asyncio.run(scenario())
