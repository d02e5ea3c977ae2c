import os
import re
import subprocess
import sys

import pytest

from tests.rigs.paths import CHECKOUT

EXAMPLE = CHECKOUT / "examples" / "best_of_16.py"


@pytest.mark.long
def test_a_small_rollout_rewards_the_right_fix(target):
    done = subprocess.run(
        [sys.executable, EXAMPLE, "--connect", "--forks", "2"],
        env={**os.environ, "AENV_REDIS_URL": target.redis_url, "COLUMNS": "120"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    # The project tests 12 numbers that end in 11, 12 or 13, twice each. The first fix mends half.
    assert "With the bug, 431 of 455 tests pass" in done.stdout
    rows = re.findall(r"(\d+)/455\W+([\d.]+)\W+(yes|no)", done.stdout)
    assert rows == [("443", "0.974", "yes"), ("455", "1.000", "yes")]
    assert re.search(rf"Fork time: \d+ ms for 2 children, on {target.vmm}", done.stdout)
    assert target.fleet.sandboxes().get() == []


@pytest.mark.long
def test_the_grpo_loop_rewards_each_leaf_for_its_own_turns(target):
    done = subprocess.run(
        [sys.executable, EXAMPLE.with_name("grpo_loop.py"), "--connect"],
        env={**os.environ, "AENV_REDIS_URL": target.redis_url},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "The model answered 6 sandboxes, for 4 episodes" in done.stdout
    leaves = re.findall(r"reward (\S+), advantage (\S+)\n.* (/+) len.*\n +(\w+)", done.stdout)
    assert leaves == [
        ("1.00", "+1.34", "/", "echo"),
        ("0.75", "+0.45", "//", "echo"),
        ("0.50", "-0.45", "/", "ln"),
        ("0.25", "-1.34", "//", "ln"),
    ]
    assert target.fleet.sandboxes().get() == []
