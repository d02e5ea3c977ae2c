"""`aenv bench`, at a size that says nothing of speed."""

import json

import pytest

from tests.support.embedded import Embedded

SMALL = "--vmm qemu --rounds 1 --memory 256 --disk 16 --forks 2 --depth 2 --crowd 10 --settle 0"


@pytest.fixture
def aenv(tmp_path):
    (tmp_path / "scratch").mkdir()
    stack = Embedded(tmp_path / "home")
    stack.env["TMPDIR"] = str(tmp_path / "scratch")
    yield stack
    assert not any((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize(
    "groups",
    ["disk", pytest.param("calls starts snapshots memory crowd", marks=pytest.mark.long)],
)
def test_it_prints_saves_and_draws_the_same_rows(aenv, groups, tmp_path):
    printed = aenv.output("bench", *f"{groups} {SMALL} --json r.json --plot r.svg".split())
    report = json.loads((tmp_path / "r.json").read_text())
    compared = [row for row in report["rows"] if row["baseline"]]
    assert (report["format"], report["platform"]["vmm"]) == (1, "qemu")
    assert len(compared) >= 6
    for row in compared:
        assert row["ratio"] == row["ours"]["p50"] / row["baseline"]["p50"]
        assert f"| {row['name']} |" in printed
        assert row["name"].replace("`", "") in (tmp_path / "r.svg").read_text()
    assert ("stall" in printed) == ("snapshots" in groups)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [("speed", "groups"), ("--json no/r.json", "no/r.json"), ("--plot r.txt", "r.txt")],
)
def test_a_mistake_is_named_before_anything_starts(aenv, arguments, named):
    done = aenv.aenv("bench", *arguments.split())
    assert (done.returncode, done.stdout) == (1, b"")
    assert named in done.stderr.decode()
