"""A short form of the chaos run, with each kind of fault once."""

import re
import subprocess
import sys

from tests.rigs.paths import CHECKOUT


def test_every_episode_gets_one_right_result_and_nothing_is_left(tmp_path):
    options = "--episodes", "8", "--concurrency", "4", "--keep", tmp_path / "run"
    command = [sys.executable, "-m", "benchmarks.chaos", *options]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("8 results")
    faults, retries = (re.findall(r"\| (\d+) \|", part) for part in done.stdout.split("Retried"))
    assert faults == ["1"] * 8
    assert retries


def test_a_detached_batch_ends_rightly_whatever_is_killed(tmp_path):
    options = "--episodes", "20", "--concurrency", "4", "--keep", tmp_path / "run"
    command = [sys.executable, "-m", "benchmarks.batch_chaos", *options]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("20 results")
    assert re.findall(r"\| (\d+) \|", done.stdout.split("Retried")[0]) == ["1"] * 4
