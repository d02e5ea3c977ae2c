"""What was asked for is done, however soon the fleet is closed or the script ends."""

import asyncio
import subprocess
import sys

import pytest

from aenv_client import Fleet, State, errors
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

pytestmark = pytest.mark.only("qemu")

UNCLOSED = """
import asyncio, sys
from aenv_client import Fleet
fleet = Fleet.connect(sys.argv[1])
box = fleet.sandbox(sys.argv[2]).get()
async def main():
    for number in range(20):
        box.exec(f"touch /ran-{number}")
    fleet.build(sys.argv[3], name="unawaited")
    fleet.create(metadata={"by": "script"})
asyncio.run(main())
"""


def running(fleet):
    boxes = fleet.sandboxes().get()
    return sorted(box.info.metadata["by"] for box in boxes if box.info.state == State.RUNNING)


def test_closing_at_once_loses_no_operation(target, fleet):
    with Fleet.connect(target.redis_url) as brief:
        brief.create("base", metadata={"by": "with"})

    async def create():
        async with Fleet.connect(target.redis_url) as brief:
            brief.create("base", metadata={"by": "async with"})

    asyncio.run(create())
    assert running(fleet) == ["async with", "with"]

    first, second = fleet.sandboxes().get()
    snapshot = first.snapshot().get()
    with Fleet.connect(target.redis_url) as brief:
        rewound, written = (brief.sandbox(box.id).get() for box in (first, second))
        rewound.rollback(snapshot.id)
        written.write_file("/a/file", b"x" * 1_000_000)
    assert first.refresh().get().reset_at
    assert sh(second, "wc -c < /a/file") == "1000000"


def test_closing_waits_for_nothing_that_only_waits(target, box, caplog):
    with Fleet.connect(target.redis_url) as brief:
        same = brief.sandbox(box.id).get()
        waits = [same.exec("sleep 999"), same.spawn("sleep 999").get().wait()]
        same.forward(80).get()
        brief.job()
    for wait in waits:
        with pytest.raises(errors.IllegalState, match="closed"):
            wait.get(0)
    assert not caplog.records
    eventually(lambda: len(box.processes().get()) == 2)


def test_a_script_that_just_ends_loses_no_operation(target, fleet, tmp_path):
    box = fleet.create(metadata={"by": "test"}).get()
    (tmp_path / "Dockerfile").write_text("FROM base\nENV A=1\n")
    arguments = [sys.executable, "-c", UNCLOSED, target.redis_url, box.id, tmp_path]
    subprocess.run(arguments, check=True, timeout=120)
    eventually(lambda: sh(box, "ls / | grep -c ran- || true") == "20")
    eventually(lambda: running(fleet) == ["script", "test"])
    eventually(lambda: fleet.templates().get())[0].delete().get()
