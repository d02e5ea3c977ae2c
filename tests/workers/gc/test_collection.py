"""A collection beside uploads and restores, with each race forced at its worst moment."""

import asyncio
import os
import time
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from aenv_broker.connection import connect
from aenv_broker.errors import RepositoryRefused, StorageError
from aenv_broker.records import NodeRecords
from aenv_broker.records.rooms import Load
from aenv_broker.settings import ImageSettings
from aenv_workers.gc import census, collector
from aenv_workers.gc.collector import Collector, Scope
from aenv_workers.gc.pin_query import PinQuery
from aenv_workers.gc.reports import measure, verify
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import BLOCK
from aenv_workers.store.formats import CommandDefaults, Filesystem, Image, Template
from aenv_workers.store.pins import PinCounts
from aenv_workers.store.publishing import Publisher
from aenv_workers.store.registries.reading import Registries
from aenv_workers.store.repository import Repository
from aenv_workers.system.background import Background
from tests.broker.test_records import node
from tests.rigs.manifests import manifest_of
from tests.rigs.redis_server import running_redis
from tests.rigs.s3 import open_bucket


def template_of(*layers):
    defaults = CommandDefaults(shell=(), env={}, user="root")
    image = Image(
        filesystem=Filesystem(layers=layers, size=BLOCK), defaults=defaults, disk_bytes=BLOCK
    )
    return Template(name="t", source="", architecture="", created_at=datetime.now(UTC), image=image)


class Interrupted(FolderBucket):
    """Runs something else just before the first call of one kind on one key."""

    def __init__(self, location, call, key, meanwhile):
        super().__init__(Path(location))
        loop, original, pending = asyncio.get_running_loop(), getattr(self, call), [meanwhile]

        def interrupted(asked, *arguments):
            if (asked if isinstance(asked, str) else asked[0]).startswith(key) and pending:
                asyncio.run_coroutine_threadsafe(pending.pop()(), loop).result(60)
            return original(asked, *arguments)

        setattr(self, call, interrupted)


class Scene:
    def __init__(self, redis, staging, repository):
        self.redis, self.staging, self.repository = redis, staging, repository
        self.background = Background()

    async def add_node(self, name):
        async def nothing(*_):
            pass

        await NodeRecords(self.redis).renew(node(name, room=1), "key", Load(), lease=60)
        pin_counts = PinCounts(nothing)

        async def begin_watch(_):
            return pin_counts.begin_watch()

        self.background.start(PinQuery(self.redis).answer(name, begin_watch, pin_counts.end_watch))
        return pin_counts

    def interrupted(self, *when):
        return Repository(Interrupted(self.repository.bucket.location, *when))

    async def publish(self, key, *layers, repository=None):
        """As a node that no collection can hear."""
        publisher = Publisher(self.staging, repository or self.repository, self.background)
        await publisher.publish(key, template_of(*layers))

    async def collect(self, repository=None, **scope):
        collector = Collector(repository or self.repository, self.redis, lambda _: None)
        return await collector.run(Scope(**scope))

    def damage(self):
        return verify(self.repository, Registries(ImageSettings()), lambda _: None).damage


@pytest.fixture
def play(tmp_path, staging, repository):
    @asynccontextmanager
    async def scene():
        async with connect(url) as redis:
            yield (made := Scene(redis, staging, repository))
            await made.background.cancel_all()

    async def run(scenario):
        async with scene() as made:
            await scenario(made)

    with running_redis(tmp_path) as url:
        yield lambda scenario: asyncio.run(run(scenario))


@pytest.fixture
def layer(add_layer):
    return add_layer(b"x" * BLOCK)


@pytest.mark.parametrize("before", ["layers/", "templates/"])
def test_an_upload_that_a_whole_collection_overtakes_is_mended(play, layer, before):
    async def scenario(scene):
        async def collect():
            assert (await scene.collect()).layers == 1

        await scene.publish(
            "templates/t/a", layer, repository=scene.interrupted("put", before, collect)
        )
        assert scene.repository.has_layer(layer)
        assert scene.damage() == []

    play(scenario)


def test_a_root_is_not_taken_back_because_s3_refuses_to_show_its_layers(play, layer, add_layer):
    def refuse(_):
        raise RepositoryRefused("403")

    async def scenario(scene):
        async def collect_then_refuse():
            assert (await scene.collect()).layers == 1
            repository.has_layer = refuse

        await scene.publish("templates/kept/a", layer)
        await scene.publish("templates/gone/a", add_layer(b"y" * BLOCK))
        scene.repository.bucket.delete("templates/gone/a")
        repository = scene.interrupted("put", "templates/", collect_then_refuse)
        with pytest.raises(RepositoryRefused):
            await scene.publish("templates/t/a", layer, repository=repository)
        assert [each.key for each in repository.bucket.list("templates/t")] == ["templates/t/a"]

    play(scenario)


def test_a_root_that_is_written_after_the_scan_keeps_its_layers(play, layer):
    async def scenario(scene):
        await scene.publish("templates/old/a", layer)
        scene.repository.bucket.delete("templates/old/a")
        scene.staging.remove_layer(layer)
        late = scene.interrupted(
            "put", "upkeep/sweep", lambda: scene.publish("templates/t/a", layer)
        )
        assert (await scene.collect(late)).layers == 0
        assert scene.damage() == []

    play(scenario)


def test_a_root_that_comes_during_the_deletions_is_never_called_durable(play, layer):
    async def scenario(scene):
        await scene.publish("templates/old/a", layer)
        scene.repository.bucket.delete("templates/old/a")
        scene.staging.remove_layer(layer)
        attempts = []

        async def begin_publishing():
            attempts.append(asyncio.create_task(scene.publish("templates/t/a", layer)))
            await asyncio.wait(attempts, timeout=0.3)

        await scene.collect(scene.interrupted("delete_all", "layers/", begin_publishing))
        with pytest.raises(StorageError, match="neither staged nor in the repository"):
            await attempts[0]
        assert scene.damage() == []

    play(scenario)


def test_a_layer_that_passes_from_a_root_to_a_pin_during_the_scan_is_kept(play, layer):
    async def scenario(scene):
        pins = (await scene.add_node("a")).pin()
        await scene.publish("templates/t/a", layer)

        async def restore_and_delete():
            await pins.load(lambda: scene.repository.get(Template, "templates/t/a"))
            scene.repository.bucket.delete("templates/t/a")

        racing = scene.interrupted("list", "templates", restore_and_delete)
        assert (await scene.collect(racing)).layers == (await scene.collect()).layers == 0
        await pins.release()
        assert (await scene.collect()).layers == 1
        assert measure(scene.repository).unreferenced_bytes == 0

    play(scenario)


def test_a_damaged_root_stops_it_and_a_node_that_starts_meanwhile_is_asked_too(play, layer):
    async def scenario(scene):
        await scene.publish("templates/t/a", layer)
        scene.repository.bucket.put("templates/t/a", b"rubbish")
        with pytest.raises(StorageError, match="until templates/t/a is deleted"):
            await scene.collect()
        scene.repository.bucket.delete("templates/t/a")

        async def start_node():
            (await scene.add_node("late")).pin([layer])

        found = await scene.collect(scene.interrupted("list", "filesystems", start_node))
        assert (found.layers, scene.repository.has_layer(layer)) == (0, True)

    play(scenario)


def test_it_ends_however_slow_the_scan_and_deletes_nothing_on_a_lapsed_notice(
    play, add_layer, monkeypatch
):
    for name, seconds in ("NOTICE", 1), ("MARGIN", 0.3), ("RENEWAL", 0.1):
        monkeypatch.setattr(collector, f"_{name}_SECONDS", seconds)
    monkeypatch.setattr(collector, "_LAYERS_A_NOTICE", 2)

    async def scenario(scene):
        await scene.publish("templates/t/a", *(add_layer(bytes([n]) * BLOCK) for n in range(5)))
        (bucket := scene.repository.bucket).delete("templates/t/a")
        put, delete_all, listing, stalls = bucket.put, bucket.delete_all, bucket.list, [0, 1.5]

        def stalling_put(key, content):
            time.sleep(stalls.pop(0) if stalls else 0)
            put(key, content)

        def checked_deletion(keys):
            notice = scene.repository.sweep()
            assert time.time() < notice.until and keys[0].split("/")[1] in notice.layers
            notices.append(notice.id)
            delete_all(keys)

        def slow_listing(folder):
            time.sleep(1.1 * (folder == "snapshots"))
            return listing(folder)

        notices = []
        bucket.put, bucket.delete_all, bucket.list = stalling_put, checked_deletion, slow_listing
        assert (await scene.collect()).layers == 5
        assert len(set(notices)) == len(notices) == 3

    play(scenario)


def test_unasked_it_keeps_new_build_steps_and_the_latest_boots(play, add_layer):
    async def scenario(scene):
        publisher = Publisher(scene.staging, scene.repository, scene.background)
        await scene.publish("templates/t/a", image := add_layer(b"i" * BLOCK))
        step = Filesystem(layers=(image, add_layer(b"s" * BLOCK)), size=BLOCK)
        await publisher.publish("filesystems/step", step)
        for number in range(10):
            facts = {"id": f"template-{number}", "template": template_of(image).id}
            boot = manifest_of(image, add_layer(b"b" * BLOCK)).model_copy(update=facts)
            await publisher.publish(f"snapshots/{boot.id}", boot)
            os.utime(Path(scene.repository.bucket.location, "snapshots", boot.id), (number, number))
        assert (await scene.collect(is_thorough=False)).layers == 2
        assert scene.repository.snapshot_ids() == {f"template-{n}" for n in range(2, 10)}
        assert (await scene.collect()).layers == 1
        assert scene.repository.bucket.get("filesystems/step") is None

    play(scenario)


def test_what_a_deletion_leaves_in_s3_keeps_nothing_and_goes_later(play, layer, s3, monkeypatch):
    async def scenario(scene):
        scene.repository = repository = Repository(open_bucket(s3.new_bucket()))
        publisher = Publisher(scene.staging, repository, scene.background)
        await publisher.publish("snapshots/snap-1", manifest_of(layer, layer))
        repository.delete_snapshot("snap-1")
        assert (await scene.collect()).layers == 1
        assert (scene.damage(), measure(repository).items) == ([], [])
        assert len([*repository.bucket.list("snapshots")]) == 1
        monkeypatch.setattr(census, "_TOMBSTONE_SECONDS", -60)
        await scene.collect()
        assert [*repository.bucket.list("snapshots")] == []

    play(scenario)
