"""Export and import, of small files under the names of the real ones."""

import asyncio
import random
import stat

import pytest

from aenv_broker.connection import connect
from aenv_broker.settings import Settings
from aenv_workers.boot_files import fleet, sets, transfer
from aenv_workers.gc.collector import Collector, Scope
from aenv_workers.store.repository import HOLDS, open_repository
from aenv_workers.system import native
from tests.rigs.redis_server import running_redis

SETS = {
    sets.native_recipe: ("confine", "libaenv.so"),
    sets.boot_recipe: (sets.KERNEL, sets.INITRAMFS, "envd", sets.SYSTEM),
    sets.base_recipe: (sets.BASE,),
}


def content_of(name, edition):
    """Its second part crosses chunks, and a disk's lies between two holes."""
    noise = random.Random(f"{name} {edition}").randbytes
    parts = noise(8192), bytes(1 << 20), noise(300 << 10)
    return b"".join((*parts, bytes(1 << 20) if name.endswith(".ext4") else b"end"))


@pytest.fixture
def exported(tmp_path):
    def export(edition):
        (folder := tmp_path / f"maker-{edition}").mkdir()
        settings = Settings(storage={"repository": folder / "repository"})
        (repository := open_repository(settings.storage)).bucket.prepare()
        for recipe, names in SETS.items():
            for name in names:
                with (folder / name).open("wb") as file:
                    file.write((content := content_of(name, edition))[:8192])
                    file.seek(second := 8192 + (1 << 20))
                    file.write(content[second:].rstrip(b"\0"))
                    file.truncate(len(content))
            files = sets.describe(folder / name for name in names)
            for name, stored in files.files.items():
                sets.upload(folder / name, stored.layer, repository)
            repository.put(recipe().key, files)
        transfer.export_files(folder / "guest.zip", folder / "cache", settings, afresh=False)
        return folder / "guest.zip"

    return export


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Of a host that can make nothing."""
    monkeypatch.setenv("AENV_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AENV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CC", "/nowhere/cc")
    monkeypatch.setattr(native, "ensure_native", native.ensure_native.__wrapped__)
    return tmp_path / "cache"


def test_a_stack_with_a_repository_of_its_own_gets_what_was_imported_last(exported, cache):
    found = {}
    for edition in (1, 2):
        assert transfer.import_files(exported(edition), cache, Settings()) == ""
        found[edition] = {}
        for recipe in SETS:
            found[edition] |= recipe().on_host(cache, Settings().guest)
    for edition, files in found.items():  # a node may still run on the first
        assert files.keys() == {name for names in SETS.values() for name in names}
        for name, file in files.items():
            assert file.read_bytes() == content_of(name, edition)
        assert files[sets.BASE].stat().st_blocks * 512 < 1 << 20


@pytest.mark.parametrize("compiler", ["/nowhere/cc", "false"], ids=["missing", "failing"])
@pytest.mark.parametrize("source", ["cache", "repository"])
def test_a_node_that_cannot_compile_takes_the_c_code(
    exported, cache, tmp_path, monkeypatch, compiler, source
):
    monkeypatch.setenv("CC", compiler)
    private = Settings(storage={"repository": tmp_path / "private"})
    transfer.import_files(exported(1), cache if source == "cache" else tmp_path, Settings())
    fleet.provide_native(cache, private if source == "cache" else Settings())
    assert (program := native.ensure_native() / "confine").read_bytes() == content_of("confine", 1)
    assert program.stat().st_mode & stat.S_IXUSR


def test_a_cache_that_cannot_be_written_is_only_warned_of(exported, cache):
    cache.touch()
    assert "Fleet.local()" in transfer.import_files(exported(1), cache, Settings())
    assert sets.boot_recipe().find(open_repository(Settings().storage))


def test_a_home_that_an_import_makes_is_private(exported, cache, tmp_path):
    transfer.import_files(exported(1), cache, Settings())
    assert stat.S_IMODE((tmp_path / "home").stat().st_mode) == 0o700


def test_collections_during_and_after_an_import_take_only_the_replaced_files(
    exported, cache, tmp_path, monkeypatch
):
    repository, collected = open_repository(Settings().storage), []
    copy_layers, files = transfer._copy_layers, [exported(1), exported(2)]

    async def collect():
        async with connect(url) as redis:
            found = await Collector(repository, redis, lambda _: None).run(Scope(caches=True))
            collected.append(found.layers)

    def copy_and_collect(*arguments):
        copy_layers(*arguments)
        asyncio.run(collect())

    monkeypatch.setattr(transfer, "_copy_layers", copy_and_collect)
    with running_redis(tmp_path) as url:
        for file in files:
            transfer.import_files(file, cache, Settings())
            asyncio.run(collect())
    assert collected == [0] * 7 + [sum(map(len, SETS.values()))]
    for recipe in SETS:
        assert all(map(repository.has_layer, recipe().find(repository).layers))
    assert not list(repository.bucket.list(HOLDS))
