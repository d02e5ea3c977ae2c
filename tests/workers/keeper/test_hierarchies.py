"""Choosing where cgroups go, on layouts that the test's host may not have."""

import pytest

from aenv_workers.keeper.confinement.hierarchies import Hierarchy, find_hierarchies

ALL = "cpu io memory pids"


def find(tmp_path, memberships, mounts):
    (tmp_path / "cgroup").write_text(memberships)
    (tmp_path / "mountinfo").write_text(mounts)
    return find_hierarchies(tmp_path)


@pytest.mark.parametrize(
    ("own", "cgroups", "parent"),
    [
        ("/", {".": (ALL, "1")}, "."),
        ("/unit/node", {".": (ALL, "1"), "unit": (ALL, ""), "unit/node": (ALL, "9")}, "unit"),
        ("/slice/shell", {".": (ALL, "1"), "slice": ("pids", ""), "slice/shell": ("", "9")}, "."),
    ],
)
def test_v2_uses_the_nearest_cgroup_that_can_limit_its_children(tmp_path, own, cgroups, parent):
    top = tmp_path / "v2"
    for name, (controllers, processes) in cgroups.items():
        (top / name).mkdir()
        (top / name / "cgroup.controllers").write_text(controllers)
        (top / name / "cgroup.procs").write_text(processes)
        if name != ".":
            (top / name / "cgroup.type").touch()
    mounts = f"30 20 0:26 / {top} rw shared:4 - cgroup2 cgroup2 rw"
    assert find(tmp_path, f"0::{own}", mounts) == [
        Hierarchy(2, top / parent, frozenset(ALL.split()))
    ]

    (top / "cgroup.type").touch()  # as in a container, whose root is not the host's
    assert top not in [each.parent for each in find(tmp_path, f"0::{own}", mounts)]


def test_v1_stays_inside_our_own_cgroup_wherever_that_is_mounted(tmp_path):
    for folder in ("cpu and more", "memory/job"):
        (tmp_path / folder).mkdir(parents=True)
    mounts = (
        f"31 20 0:27 /box {tmp_path}/cpu\\040and\\040more rw - cgroup cgroup rw,cpu,cpuacct\n"
        f"32 20 0:28 / {tmp_path}/memory rw - cgroup cgroup rw,memory\n"
    )
    assert find(tmp_path, "3:cpu,cpuacct:/box\n2:memory:/job\n1:pids:/\n0::/", mounts) == [
        Hierarchy(1, tmp_path / "cpu and more", frozenset({"cpu"})),
        Hierarchy(1, tmp_path / "memory/job", frozenset({"memory"})),
    ]
