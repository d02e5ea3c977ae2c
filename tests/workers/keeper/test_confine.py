"""The program that takes a VMM's confinement step by step."""

import os
import subprocess
import sys

import pytest

from aenv_broker.errors import AenvError
from aenv_broker.syscalls import open_pidfd
from aenv_workers.keeper.confinement.abilities import why_no_user_namespaces
from aenv_workers.keeper.confinement.steps import command_line, works


def confine(*steps, **options):
    return subprocess.run(
        command_line(steps), capture_output=True, text=True, timeout=60, **options
    )


def test_it_stops_at_the_first_step_that_fails_and_names_it(tmp_path):
    done = confine(("chdir", tmp_path / "missing"), ("exec", "/bin/touch", tmp_path / "ran"))
    assert (done.returncode, list(tmp_path.iterdir())) == (125, [])
    assert f"chdir {tmp_path}/missing: No such file" in done.stderr


def test_an_argument_is_never_taken_for_a_step(tmp_path):
    steps = ("chdir", tmp_path), ("mkdir", "exec", 0o700), ("touch", "exec/a b")
    assert confine(*steps, ("exec", "/bin/ls", "exec")).stdout == "a b\n"


@pytest.mark.parametrize("step", [("reboot",), ("mount", "a", "b"), ("exec",)])
def test_a_step_that_it_cannot_read_is_not_taken_for_the_hosts_refusal(step):
    with pytest.raises(AenvError, match="status 2"):
        works([step])


def test_it_runs_nothing_for_a_parent_that_has_gone():
    with subprocess.Popen(["true"]) as parent:
        pidfd = open_pidfd(parent.pid)
    done = confine(("die-with-parent", pidfd), ("exec", "/bin/echo", "ran"), pass_fds=[pidfd])
    os.close(pidfd)
    assert (done.returncode, done.stdout) == (125, "")


def test_fsync_can_be_made_to_succeed_without_running():
    """On a descriptor that is not open, so a real one fails."""
    program, no_new_privileges = ("exec", sys.executable, "-c", "import os; os.fsync(99)"), 38
    assert confine(program).returncode == 1
    assert confine(("prctl", no_new_privileges, 1), ("skip-fsync",), program).returncode == 0


def test_a_mapping_can_be_kept_from_growing_over_the_rest_of_its_file(tmp_path):
    (tmp_path / "layer").write_bytes(bytes(1 << 20))
    script = """
import ctypes, mmap, sys
heap = bytearray(1 << 24)
heap *= 4  # which the C library would rather do with mremap
with open(sys.argv[1], "rb") as file:
    page = mmap.mmap(file.fileno(), mmap.PAGESIZE, access=mmap.ACCESS_COPY)
address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
print(ctypes.CDLL(None).mremap(address, mmap.PAGESIZE, 1 << 20, 1) != -1)
"""
    program, no_new_privileges = ("exec", sys.executable, "-c", script, tmp_path / "layer"), 38
    assert confine(program).stdout == "True\n"
    assert confine(("prctl", no_new_privileges, 1), ("forbid-mremap",), program).stdout == "False\n"


def test_the_sysctl_that_restricts_user_namespaces_is_named(tmp_path):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/unprivileged_userns_clone").write_text("1\n")
    assert why_no_user_namespaces(tmp_path) is None
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    remedy = "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
    assert remedy in why_no_user_namespaces(tmp_path)
