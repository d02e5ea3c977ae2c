import os
import subprocess
import sys

import pytest

from aenv_broker.errors import SetupError
from aenv_workers.system.build_cache import build_once

RACER = """
import sys, time
from pathlib import Path
from aenv_workers.system.build_cache import build_once

def build(folder):
    print("building")
    time.sleep(0.5)
    (folder / "result").write_text("whole")

print("ready", flush=True)
sys.stdin.read()
assert (build_once(Path(sys.argv[1]), build) / "result").read_text() == "whole"
"""

DIES_WHILE_BUILDING = """
import os, sys
from pathlib import Path
from aenv_workers.system.build_cache import build_once

build_once(Path(sys.argv[1]), lambda folder: ((folder / "half").touch(), os._exit(1)))
"""


def folders_in(cache):
    return [path.name for path in cache.iterdir() if path.is_dir()]


def test_racing_processes_build_once(tmp_path):
    command = [sys.executable, "-c", RACER, tmp_path / "entry"]
    racers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    for racer in racers:
        assert racer.stdout.readline() == "ready\n"
    for racer in racers:
        racer.stdin.close()

    assert [racer.wait(timeout=60) for racer in racers] == [0] * 4
    assert "".join(racer.stdout.read() for racer in racers) == "building\n"


def test_a_failed_build_leaves_nothing_and_can_be_retried(tmp_path):
    def fail(folder):
        (folder / "half").touch()
        raise RuntimeError("no luck")

    with pytest.raises(RuntimeError, match="no luck"):
        build_once(tmp_path / "entry", fail)
    assert folders_in(tmp_path) == []
    assert build_once(tmp_path / "entry", lambda folder: None).is_dir()


def test_the_next_build_clears_up_after_a_killed_one(tmp_path):
    subprocess.run([sys.executable, "-c", DIES_WHILE_BUILDING, tmp_path / "entry"], timeout=60)
    assert len(folders_in(tmp_path)) == 1

    entry = build_once(tmp_path / "entry", lambda folder: None)
    assert folders_in(tmp_path) == ["entry"]
    assert list(entry.iterdir()) == []


def test_an_existing_entry_is_returned_without_writing(tmp_path):
    entry = tmp_path / "entry"
    entry.mkdir()
    assert build_once(entry, lambda folder: pytest.fail("built again")) == entry
    assert list(tmp_path.iterdir()) == [entry]


def test_an_entry_is_world_readable_whatever_the_umask(tmp_path):
    umask = os.umask(0o077)
    try:
        entry = build_once(tmp_path / "entry", lambda folder: (folder / "file").touch())
    finally:
        os.umask(umask)
    assert entry.stat().st_mode & 0o777 == 0o755
    assert (entry / "file").stat().st_mode & 0o777 == 0o644


def test_an_unusable_cache_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="AENV_CACHE"):
        build_once(tmp_path / "file/entry", lambda folder: None)
