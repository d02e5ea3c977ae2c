import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aenv_bench.memory_cap import memory_cap
from aenv_broker.errors import NoCapacity


def test_what_the_host_cannot_hold_is_refused():
    with pytest.raises(NoCapacity, match="the lab would need"), memory_cap("the lab", 1 << 30, 0):
        pass


def test_a_process_is_killed_at_the_cap_and_no_cgroup_is_left():
    def fill(mb):
        return subprocess.run([*cap, sys.executable, "-c", f"b'x' * ({mb} << 20)"]).returncode

    with memory_cap("a test", 64, 0) as cap:
        if not cap:
            pytest.skip("this process may not make cgroups")
        assert (fill(16), fill(256)) == (0, -signal.SIGKILL)
    assert not Path(cap[-1]).exists()
