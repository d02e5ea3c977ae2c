"""What a recipe's steps mean, and how its build is reported through a real Redis."""

import asyncio
import gzip
import subprocess
import tarfile
from datetime import UTC, datetime

import pytest

from aenv_broker.connection import connect
from aenv_broker.errors import BuildFailed, IllegalState, InvalidRequest, NotFound
from aenv_broker.models import BuildInfo, BuildLine
from aenv_broker.records import builds
from aenv_broker.records.builds import BuildRecords
from aenv_tasks.recipes import CopyStep, EnvStep, RunStep, UserStep, WorkdirStep
from aenv_workers.builds.archives import Context, decompressed
from aenv_workers.builds.recipes import RecipeScope
from aenv_workers.store.formats import CommandDefaults
from aenv_workers.templates.build_log import MAX_OUTPUT_BYTES, recipe_log
from tests.rigs.redis_server import running_redis

INFO = BuildInfo(id="b", template="t", tags=["default"], created_at=datetime.now(UTC))


@pytest.fixture
def scope():
    return RecipeScope(CommandDefaults(shell=(), env={"PATH": "/bin", "A": "a"}, user="user"))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("$A-${A}x-$UNSET-${UNSET:-d}", "a-ax--d"),
        ("$HOME/bin:$PATH", "/home/user/bin:/bin"),
        (r"\$A", "$A"),
        *((same, same) for same in (r"C:\dir\n", "pa$$word $1 $", "$(id) `id`", "'\"\n#", "end\\")),
    ],
)
def test_only_variables_are_special_in_a_value(scope, written, meant):
    scope.apply(EnvStep(variables={"B": written}))
    assert scope.defaults.env["B"] == meant


def test_a_command_reaches_the_shell_as_it_was_written(scope):
    scope.apply(EnvStep(variables={"PATH": "/it's $(odd):$PATH"}))
    run = scope.apply(RunStep(script='cat <<\'EOF\'\n"$0" \\\nEOF\necho "${PATH%%:*}" # end'))
    said = subprocess.check_output(run.argv, env=dict(run.env), text=True, timeout=60)
    assert said.splitlines()[-2:] == ['"$0" \\', "/it's $(odd)"]


def test_relative_paths_start_at_the_working_folder_or_else_at_home(scope):
    def destination():
        return scope.apply(CopyStep(upload="u", source="s", destination="d")).destination

    assert destination() == "/home/user/d"
    assert scope.apply(UserStep(user="root")) is None
    assert destination() == "/root/d"
    assert scope.apply(UserStep(user="app:staff")).name == "app"
    assert scope.apply(WorkdirStep(path="../../../$A")).path == "/a"
    assert destination() == "/a/d"


@pytest.mark.parametrize(
    ("pattern", "copied"),
    [
        ("a/b/f", ["f"]),
        ("./a/", ["b", "b/f"]),
        ("a/*/f", ["b", "b/f"]),
        ("a/{b,c}/f", ["b", "b/f"]),
        ("[x]", ["[x]"]),
        ("link", ["link"]),
        ("*", ["[x]", "a", "link", "a/b", "a/b/f"]),
    ],
)
def test_an_upload_is_copied_from_above_its_first_wildcard(tar, tmp_path, pattern, copied):
    files = {"a/b/f": b"", "[x]": b"", "link": {"type": tarfile.SYMTYPE, "linkname": "a"}}
    (archive := tmp_path / "upload").write_bytes(gzip.compress(tar(files)))

    async def match():
        async with decompressed(archive, tmp_path, 1 << 20) as plain:
            return await (await Context.of(plain)).matched(pattern)

    assert [member.path for member in asyncio.run(match()).members] == copied


def test_an_upload_may_not_inflate_beyond_the_disk(tmp_path):
    (archive := tmp_path / "upload").write_bytes(gzip.compress(bytes(8 << 20)))

    async def inflate():
        async with decompressed(archive, tmp_path, 1 << 20):
            pass

    with pytest.raises(InvalidRequest, match="do not fit"):
        asyncio.run(inflate())


@pytest.fixture
def with_build(tmp_path):
    """Runs `scenario(records, info)` for a build that has just been started."""

    async def run(url, scenario):
        async with connect(url) as redis, asyncio.timeout(60):
            await (records := BuildRecords(redis)).add(INFO)
            await scenario(records, await records.start(INFO))

    with running_redis(tmp_path) as url:
        yield lambda scenario: asyncio.run(run(url, scenario))


def test_a_build_that_nobody_reports_on_fails_and_stays_failed(with_build, monkeypatch):
    monkeypatch.setattr(builds, "LEASE_SECONDS", 1)

    async def scenario(records, info):
        while (found := await records.get("b")).state == "building":
            await asyncio.sleep(0.1)
        assert (found.state, found.cause.code) == ("failed", "node_unavailable")
        assert not await records.report(info.finished(), 0, [])
        with pytest.raises(IllegalState):
            await records.start(INFO)
        assert await records.all() == [found]

    with_build(scenario)


def test_a_report_that_is_repeated_or_late_changes_nothing(with_build):
    lines = [BuildLine(at=INFO.created_at, place=1, text=text) for text in "abc"]

    async def scenario(records, info):
        for offset, some in ((0, lines[:2]), (0, lines), (2, lines[2:])):
            assert await records.report(info, offset, some)
        assert await records.log("b", 0, 9) == lines
        assert await records.log("b", 1, 1) == lines[1:2]
        assert await records.report(info.finished(), 3, [])
        assert not await records.report(info, 3, [])
        assert (await records.get("b")).state == "ready"

    with_build(scenario)


def test_a_flood_of_output_is_cut_short_and_the_failure_still_told(with_build):
    async def scenario(records, info):
        with pytest.raises(BuildFailed):
            async with recipe_log(records, info) as log:
                log.at(3)
                for piece in (
                    b"caf\xc3",
                    b"\xa9\r\n\xff\x1b[2J\n",
                    *[b"\0" * 100_000, b"\n" * 9999] * 50,
                ):
                    log.output(piece)
                raise BuildFailed("it broke")
        log = await records.log("b", 0, 1 << 20)
        assert [line.text for line in log[:2]] == ["caf\xe9", "\ufffd\\x1b[2J"]
        assert sum(len(line.model_dump_json()) for line in log) < MAX_OUTPUT_BYTES + 1000
        assert "the log is full" in log[-2].text
        assert (log[-1].text, log[-1].is_error) == ("it broke", True)
        assert (await records.get("b")).failed_at == 3

    with_build(scenario)


def test_a_build_that_is_deleted_stops(with_build):
    async def scenario(records, info):
        with pytest.raises(BuildFailed, match="deleted"):
            async with recipe_log(records, info) as log:
                await records.drop("b")
                log.say("still here")
                await asyncio.Event().wait()
        with pytest.raises(NotFound):
            await records.get("b")
        assert await records.log("b", 0, 9) == []

    with_build(scenario)
