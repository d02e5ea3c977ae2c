"""Hosts that are made up, as the files that their kernels would show."""

import pytest

from aenv_workers.system.tuning import slow_settings

MOUNTS, MULTIHIT = "proc/self/mounts", "sys/devices/system/cpu/vulnerabilities/itlb_multihit"
HUGE_PAGES, EPT = "sys/module/kvm/parameters/nx_huge_pages", "sys/module/kvm_intel/parameters/ept"
V2 = "cgroup2 /sys/fs/cgroup cgroup2 rw,nosuid,nsdelegate{} 0 0\n"
V1 = "cgroup /sys/fs/cgroup/memory cgroup rw,memory 0 0\n"
TUNED = {
    MOUNTS: V2.format(",favordynmods"),
    MULTIHIT: "Not affected",
    HUGE_PAGES: "never",
    EPT: "Y",
}


@pytest.mark.parametrize(
    ("changes", "remedies"),
    [
        ({}, []),
        ({MOUNTS: V2.format("")}, ["remount,favordynmods /sys/fs/cgroup`"]),
        ({MOUNTS: V2.format("") + V1}, ["unified_cgroup_hierarchy=1"]),
        ({HUGE_PAGES: "N", EPT: "N"}, ["nx_huge_pages=never", "kvm_intel with ept=1"]),
        ({HUGE_PAGES: "Y", MULTIHIT: "KVM: Mitigation: Split huge pages"}, []),
        ({HUGE_PAGES: None, EPT: None}, []),
    ],
)
def test_each_slow_setting_is_named_with_a_remedy_that_is_safe(tmp_path, changes, remedies):
    for name, text in (TUNED | changes).items():
        if text:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n" * (name != MOUNTS))
    for found, remedy in zip(slow_settings(tmp_path), remedies, strict=True):
        assert remedy in found
