"""The form of log lines, what they withhold, and the timing of stages."""

import asyncio
import json
import logging
from types import SimpleNamespace

import pytest

from aenv_broker import tracing
from aenv_broker.errors import BuildFailed, GuestCrashed, SandboxFailed, StorageError, as_aenv_error
from aenv_broker.logs import JsonLines
from aenv_broker.tracing import Stages, about, timed, timing


def line(logger, message, *arguments, error=None):
    raised = error and (type(error), error, error.__traceback__)
    record = logging.LogRecord(logger, logging.ERROR, "", 0, message, arguments, raised)
    text = JsonLines({"part": "worker"}).format(record)
    assert "\n" not in text
    return json.loads(text)


def test_ids_follow_work_into_its_tasks_and_threads():
    async def work():
        with about(sandbox="sb-1", snapshot="snap-1"), about(operation="op-1", snapshot=None):
            task = asyncio.create_task(asyncio.to_thread(line, "aenv_workers.x", "a\n%s", "\udcff"))
        return await task, line("aenv_workers.x", "later")

    inside, outside = asyncio.run(work())
    del inside["time"]
    ids = {"part": "worker", "operation": "op-1", "sandbox": "sb-1"}
    assert inside == {"level": "error", **ids, "message": "a\n\udcff"}
    assert "operation" not in outside


@pytest.mark.parametrize(
    ("error", "account"),
    [
        (BuildFailed("RUN echo hunter2"), "BuildFailed"),
        (GuestCrashed("its console said hunter2"), "GuestCrashed"),
        (SandboxFailed("the VMM exited: hunter2"), "SandboxFailed"),
        (KeyError("hunter2"), "KeyError"),
        (as_aenv_error(KeyError("hunter2")), "AenvError"),
        (StorageError("a pack is damaged"), "StorageError: a pack is damaged"),
        (OSError(5, "I/O error"), "OSError: [Errno 5] I/O error"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_the_infrastructures_errors_are_quoted(error, account):
    assert line("aenv_workers.x", "failed: %s", error)["message"] == f"failed: {account}"
    try:
        raise ExceptionGroup("hunter2", [ValueError("hunter2")]) from error
    except ExceptionGroup as raised:
        *causes, frame, last = line("aenv_workers.x", "failed", error=raised)["traceback"]
    assert (causes[0], causes[-1], last) == ("ValueError", account, "ExceptionGroup")
    assert "hunter2" not in str(causes)
    assert frame.startswith(__file__)


def test_what_a_library_quotes_is_withheld():
    assert (
        line("celery.x", "body %r, try %d\nhunter2", "hunter2", 3)["message"] == "body '...', try 3"
    )
    assert line("celery.x", "task %(args)s", {"args": ["hunter2"]})["message"] == "task ..."


def test_a_stage_counts_once_however_many_are_in_it(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(tracing, "time", clock)

    async def until(moment):
        while clock.now < moment:
            await asyncio.sleep(0)

    async def tick():
        for clock.now in range(10):
            for _ in range(10):
                await asyncio.sleep(0)

    async def operation():
        await asyncio.gather(timed("vmm", until(2)), timed("vmm", until(3)))
        await timed("template", timed("vmm", until(7)))
        await timed("vmm", until(8))

    async def both():
        await asyncio.gather(operation(), tick())

    with timing(stages := Stages()):
        asyncio.run(both())
    assert stages.seconds == {"vmm": 4, "template": 4}
