"""Finding a container's limit, on layouts that the test's host may not have."""

import pytest

from aenv_workers.machine.container import find_memory_limit

GIB = 1 << 30
V1 = (
    "1:memory:/pod/node",
    "cgroup cgroup rw,memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
)
V2 = "0::/pod/node", "cgroup2 cgroup2 rw", "memory.max", "memory.current"


@pytest.mark.parametrize(("layout", "none", "prefix"), [(V1, 1 << 62, "total_"), (V2, "max", "")])
def test_the_tightest_limit_counts_and_its_page_cache_is_available(tmp_path, layout, none, prefix):
    membership, filesystem, limit, usage = layout
    (node := tmp_path / "top/pod/node").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"30 20 0:26 / {tmp_path}/top rw - {filesystem}")
    for folder, size in (node, none), (node.parent, 4 * GIB), (node.parent.parent, 8 * GIB):
        (folder / limit).write_text(f"{size}\n")
    (node.parent / usage).write_text(f"{3 * GIB}\n")
    (node.parent / "memory.stat").write_text(
        f"{prefix}inactive_file {GIB}\n{prefix}active_file 5\n"
    )
    found = find_memory_limit(16 * GIB, tmp_path)
    assert (found.total, found.available()) == (4 * GIB, 2 * GIB + 5)
    assert find_memory_limit(2 * GIB, tmp_path) is None
