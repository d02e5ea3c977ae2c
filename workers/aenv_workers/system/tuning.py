"""The host's settings that make microVMs slower than they need be."""

from collections.abc import Iterator
from pathlib import Path


def slow_settings(root: Path = Path("/"), *, with_kvm: bool = True) -> Iterator[str]:
    """Each with its remedy."""

    def read(path: str) -> str:
        return file.read_text().strip() if (file := root / path).exists() else ""

    mounts = [line.split() for line in read("proc/self/mounts").splitlines()]
    cgroups = [(kind, point, options.split(",")) for _, point, kind, options, *_ in mounts]
    if any(kind == "cgroup" and "memory" in options for kind, _, options in cgroups):
        yield "cgroup v1 makes restores slow: boot with systemd.unified_cgroup_hierarchy=1"
    else:
        for kind, point, options in cgroups:
            if kind == "cgroup2" and "favordynmods" not in options:
                yield (
                    "from Linux 6.1, each start waits to join its cgroup: "
                    f"run `mount -o remount,favordynmods {point}`"
                )
                break
    if not with_kvm:
        return
    is_safe = read("sys/devices/system/cpu/vulnerabilities/itlb_multihit") == "Not affected"
    if is_safe and read("sys/module/kvm/parameters/nx_huge_pages") not in ("", "never"):
        yield (
            "KVM starts a thread for each VM against a flaw that this CPU does not have: "
            "load the kvm module with nx_huge_pages=never"
        )
    for module, parameter in (("kvm_intel", "ept"), ("kvm_amd", "npt")):
        if read(f"sys/module/{module}/parameters/{parameter}") in ("N", "0"):
            yield f"KVM keeps guests' page tables in software: load {module} with {parameter}=1"
