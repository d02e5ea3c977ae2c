"""Which nodes may use a repository: the protocol alone, over real Redis servers and buckets."""

import asyncio
import shutil
import time
from contextlib import AsyncExitStack, ExitStack
from itertools import count

import pytest

from aenv_broker.concurrency import cancel_all
from aenv_broker.connection import connect
from aenv_broker.errors import (
    FleetConflict,
    RepositoryInUse,
    RepositoryUnavailable,
    WrongRepository,
)
from aenv_broker.settings import Settings
from aenv_workers.system.configuration import NodeConfiguration, NodeLayout
from aenv_workers.worker.membership import BEAT_SECONDS, Membership
from tests.rigs.paths import RELEASED
from tests.rigs.redis_server import RedisServer


class Scene:
    def __init__(self, folder, urls, undo):
        self.folder, self.urls = folder, urls
        self.redis = [connect(url) for url in urls]
        self.storage = {"repository": folder / "repository"}
        self.beating = {}
        self._numbers = count(1)
        for client in self.redis:
            undo.push_async_callback(client.aclose)
        undo.push_async_callback(lambda: cancel_all(self.beating.values()))

    def node(self, fleet=0, name=None, **storage):
        name = name or f"node-{next(self._numbers)}"
        (folder := self.folder / name).mkdir(exist_ok=True)
        settings = Settings(node={"lost_after_seconds": 6}, storage=storage or self.storage)
        configuration = NodeConfiguration(
            settings, name, self.urls[fleet], NodeLayout(folder), self.folder
        )
        return Membership(configuration, self.redis[fleet])

    async def start(self, *arguments, **options):
        node = self.node(*arguments, **options)
        try:
            await node.join()
        except FleetConflict:
            await node.leave()
            raise
        self.thaw(node)
        return node

    def thaw(self, node):
        async def beat():
            while True:
                await node.renew()
                await asyncio.sleep(BEAT_SECONDS)

        self.beating[node] = asyncio.create_task(beat())

    async def freeze(self, node):
        await cancel_all([self.beating.pop(node)])

    async def stop(self, node):
        await self.freeze(node)
        await node.leave()

    def copy_repository(self):
        copy = self.folder / "copy"
        shutil.copytree(self.folder / "repository", copy, ignore=shutil.ignore_patterns(".*"))
        return copy


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    with ExitStack() as undo:
        yield [RedisServer(tmp_path_factory.mktemp("redis"), undo).url for _ in range(2)]


@pytest.fixture
def play(tmp_path, urls, monkeypatch):
    monkeypatch.setenv("AENV_HOME", str(tmp_path))

    async def run(scenario):
        async with AsyncExitStack() as undo, asyncio.timeout(120):
            scene = Scene(tmp_path, urls, undo)
            for client in scene.redis:
                await client.flushall()
            await scenario(scene)

    return lambda scenario: asyncio.run(run(scenario))


def outcomes(*starts):
    return asyncio.gather(*starts, return_exceptions=True)


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_of_two_fleets_that_start_together_one_gets_the_repository(play, request, kind):
    s3 = request.getfixturevalue("s3").new_bucket() if kind == "s3" else None

    async def scenario(scene):
        if s3:
            scene.storage = {"overlaybd": {"s3": s3}}
        started = await outcomes(*(scene.start(number % 2) for number in range(6)))
        kinds = [{type(each) for each in started[fleet::2]} for fleet in (0, 1)]
        assert kinds in ([{Membership}, {RepositoryInUse}], [{RepositoryInUse}, {Membership}])

    play(scenario)


def test_of_two_repositories_that_a_fleet_starts_with_it_keeps_one(play):
    async def scenario(scene):
        started = await outcomes(*(scene.start(repository=scene.folder / name) for name in "ab"))
        assert {type(each) for each in started} == {Membership, WrongRepository}

    play(scenario)


def test_another_prefix_is_refused_even_while_no_node_is_up(play, s3):
    async def scenario(scene):
        bucket = s3.new_bucket()
        await scene.stop(await scene.start(overlaybd={"s3": bucket | {"prefix": "ours"}}))
        with pytest.raises(WrongRepository, match=r"/theirs on .* which has s3://.*/ours, as node"):
            await scene.start(overlaybd={"s3": bucket | {"prefix": "theirs"}})

    play(scenario)


def test_a_copy_of_the_repository_is_refused_but_a_move_is_not(play):
    async def scenario(scene):
        first = await scene.start()
        copy = scene.copy_repository()
        with pytest.raises(WrongRepository, match="as node node-1"):
            await scene.start(repository=copy)
        await scene.stop(first)

        (scene.folder / "repository").rename(moved := scene.folder / "moved")
        await scene.stop(await scene.start(repository=moved))
        with pytest.raises(WrongRepository, match=r"which has .*/moved"):
            await scene.start(repository=copy)

    play(scenario)


def test_a_copy_of_redis_is_another_fleet(play):
    async def scenario(scene):
        await scene.start()
        original, copy = scene.redis
        await copy.set("aenv:fleet", await original.get("aenv:fleet"))
        await copy.hset("aenv:presences", mapping=await original.hgetall("aenv:presences"))
        with pytest.raises(RepositoryInUse, match="node node-1 on "):
            await scene.start(1)

    play(scenario)


def test_an_emptied_redis_is_still_the_same_fleet_whatever_gets_in_first(play):
    async def scenario(scene):
        first = await scene.start()
        await scene.redis[0].flushall()
        second = await scene.start()
        assert second.claim == first.claim

        for node in (first, second):
            await scene.freeze(node)
        await scene.redis[0].flushall()
        intruder = await scene.start(repository=scene.folder / "other")
        scene.thaw(first)
        with pytest.raises(WrongRepository):
            await scene.beating[intruder]
        assert not scene.beating[first].done()

    play(scenario)


def test_a_silent_node_follows_the_new_term_of_its_own_fleet(play):
    async def scenario(scene):
        await scene.freeze(first := await scene.start())
        second = await scene.start()
        assert second.claim.number == first.claim.number + 1
        await first.renew()
        assert first.claim == second.claim
        first.repository.bucket.put("a/b", b"")

    play(scenario)


def test_a_fleet_that_was_taken_over_is_shut_out_whatever_its_clock_says(play, monkeypatch):
    async def scenario(scene):
        await scene.freeze(first := await scene.start())
        monkeypatch.setattr(time, "time", lambda real=time.time: real() - 86_400)
        second = await scene.start(1)
        second.repository.bucket.put("snapshots/kept", b"kept")
        await scene.stop(second)

        with pytest.raises(RepositoryUnavailable, match="taken over by node node-2"):
            first.repository.bucket.delete("snapshots/kept")
        scene.thaw(first)
        with pytest.raises(RepositoryInUse, match=r"took over .* node node-2"):
            await scene.beating[first]
        assert (scene.folder / "repository/snapshots/kept").exists()

    play(scenario)


def test_nobody_waits_for_a_node_that_has_stopped_or_for_its_own_last_worker(play, monkeypatch):
    async def scenario(scene):
        await scene.stop(await scene.start())
        monkeypatch.setattr("aenv_workers.worker.membership._JOIN_SECONDS", 0)  # a wait raises
        await scene.freeze(await scene.start(1, "crashes"))
        await scene.redis[1].flushall()
        assert (await scene.start(1, "crashes")).claim.number == 3

    play(scenario)


def test_what_an_earlier_version_wrote_is_adopted_and_checked(play):
    async def scenario(scene):
        shutil.copytree(RELEASED / "repository", scene.folder / "repository")
        (scene.folder / "repository/upkeep/identity").write_text("known")
        await scene.redis[0].sadd("aenv:indexed", "known")
        with pytest.raises(WrongRepository, match="listed another"):
            await scene.start(repository=scene.folder / "other")
        node = await scene.start()
        assert (node.claim.repository, node.repository.manifest("snap-1").id) == ("known", "snap-1")

    play(scenario)
