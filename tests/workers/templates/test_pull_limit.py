"""A node's workers share one limit on pulls. Each worker is a process, whose pulls only wait."""

import asyncio
import multiprocessing
import time
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest

from aenv_broker.errors import InvalidImage
from aenv_workers.store.staging import Staging
from aenv_workers.system.background import Background
from aenv_workers.templates.service import TemplateService
from tests.rigs.waiting import eventually


def work(folder, number, images):
    """Each pull has a file in `folder` as it runs, and fails once that is removed."""

    @asynccontextmanager
    async def new_workspace(report):
        (mark := folder / f"{number}-{report.image}.pulling").touch()
        while mark.exists():
            await asyncio.sleep(0.01)
        raise InvalidImage("it was ended")
        yield

    async def pull_all():
        store = Mock(staging=Staging(folder / "staging"))
        fleet_locks = Mock(hold=lambda _: asyncio.Lock())
        service = TemplateService(
            Mock(), "x86_64", Mock(), store, fleet_locks, Mock(), new_workspace, Background()
        )
        pins = Mock(load=AsyncMock(return_value=None))
        pulls = (service.resolve(f"{image}:1", pins, Mock(image=image)) for image in images)
        await asyncio.gather(*pulls, return_exceptions=True)

    asyncio.run(pull_all())


@pytest.fixture
def start_worker(tmp_path):
    workers = []

    def start(images):
        arguments = tmp_path, len(workers), images
        worker = multiprocessing.get_context("fork").Process(target=work, args=arguments)
        worker.start()
        workers.append(worker)
        return worker

    yield start
    for worker in workers:
        worker.kill()
        worker.join()


@pytest.fixture
def pulling(tmp_path):
    """The marks of the pulls that run, which must come to that many and no more."""

    def marks(count):
        eventually(lambda: len(list(tmp_path.glob("*.pulling"))) >= count)
        time.sleep(0.3)
        found = sorted(tmp_path.glob("*.pulling"))
        assert len(found) == count
        return found

    return marks


def test_a_node_pulls_four_images_at_once_whichever_workers_ask(start_worker, pulling):
    first = start_worker("abc")
    pulling(3)
    start_worker("defgh")
    pulling(4)[0].unlink()
    assert [mark.name[0] for mark in pulling(4)] == ["0", "0", "1", "1"]

    first.kill()
    assert [mark.name[0] for mark in pulling(6)].count("1") == 4  # the dead worker's marks stay


def test_workers_that_ask_for_one_image_leave_room_for_others(start_worker, pulling):
    for _ in range(4):
        start_worker("a")
    pulling(1)
    start_worker("bcd")
    pulling(4)
