"""`aenv bench`, at a size that says nothing of speed."""

import json

import pytest

from tests.rigs.embedded import Embedded

SMALL = "--vmm qemu --rounds 1 --memory 256 --disk 16 --forks 2 --depth 2 --crowd 10 --settle 0"


@pytest.fixture
def aenv(tmp_path):
    (tmp_path / "scratch").mkdir()
    stack = Embedded(tmp_path / "home")
    stack.env["TMPDIR"] = str(tmp_path / "scratch")
    yield stack
    assert not any((tmp_path / "scratch").iterdir())


@pytest.mark.long
def test_it_prints_saves_and_draws_a_report(aenv, tmp_path):
    printed = aenv.output("bench", *f"memory {SMALL} --json r.json --plot r.svg".split())
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["format"], report["platform"]["vmm"]) == (1, "qemu")
    idle, _, stored = report["rows"]
    assert len(idle["ours"]["values"]) == 2
    assert 16 < stored["ours"]["p50"] < 32
    assert f"| {idle['name']} | {idle['ours']['p50']:.1f} MiB |" in printed
    assert "qemu" in (tmp_path / "r.svg").read_text()


@pytest.mark.long
def test_every_group_compares_the_two_sides(aenv, tmp_path):
    printed = aenv.output("bench", *f"{SMALL} --json r.json --plot r.svg".split())
    compared = [
        row for row in json.loads((tmp_path / "r.json").read_text())["rows"] if row["ratio"]
    ]
    assert len(compared) == 49
    drawn = (tmp_path / "r.svg").read_text().replace("- -", "--")  # its text is in XML comments
    for row in compared:
        assert row["ratio"] == row["ours"]["p50"] / row["baseline"]["p50"]
        assert f"| {row['name']} |" in printed
        assert row["name"].replace("`", "") in drawn
    assert "stall" in printed


@pytest.mark.parametrize(
    ("arguments", "named"),
    [("speed", "groups"), ("--json no/r.json", "no/r.json"), ("--plot r.txt", "r.txt")],
)
def test_a_mistake_is_named_before_anything_starts(aenv, arguments, named):
    done = aenv.aenv("bench", *arguments.split())
    assert (done.returncode, done.stdout) == (1, b"")
    assert named in done.stderr.decode()
