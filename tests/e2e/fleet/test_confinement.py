"""What a VMM can see and use of its host, as the host's kernel reports it."""

import json
import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from aenv_broker.settings import LimitSettings
from aenv_client import Fleet, State, errors
from aenv_workers.vmm.firecracker.driver import rate_limiter
from tests.rigs.embedded import Embedded
from tests.rigs.guest import sh
from tests.rigs.targets import NODE_SETTINGS
from tests.rigs.waiting import eventually

pytestmark = pytest.mark.usefixtures("root")

MIB = 1 << 20
NAMESPACES = ("mnt", "pid", "net", "ipc", "uts")
READ_3_MIB = "dd if=/dev/vda of=/dev/null iflag=direct bs=256k count=12"
READ_90_BLOCKS = "dd if=/dev/vda of=/dev/null iflag=direct bs=4k count=90"


def cgroups_of(target, name):
    return target.sh(f"find /sys/fs/cgroup -name aenv-{name} || true").split()


def cgroup_values(target, name):
    """Every limit of a VM's cgroups, by the name of its file."""
    folders = " ".join(cgroups_of(target, name))
    files = "{*.max,*.weight,*limit_in_bytes,cpu.cfs_quota_us}"
    found = target.sh(f"for each in {folders}; do (cd $each; grep -sH . {files} || true); done")
    return dict(line.split(":", 1) for line in found.splitlines())


def lower_memory_limit(target, box, room):
    """No guest can reach the real one."""
    limit, files = box.memory_usage().get().private_bytes + room, "memory.max memory.limit_in_bytes"
    for folder in cgroups_of(target, target.vm_folder(box).name):
        target.sh(f"cd {folder}; for f in {files}; do [ ! -e $f ] || echo {limit} > $f; done")


def seconds_for(box, script):
    started = time.monotonic()
    sh(box, script)
    return time.monotonic() - started


def test_each_vmm_has_its_own_namespaces_and_uid_and_no_privilege(target, box):
    pids = [target.vmm_pid(each) for each in (box, *box.fork().get())]
    links = target.sh(f"readlink /proc/{{{pids[0]},{pids[1]},self}}/ns/{{{','.join(NAMESPACES)}}}")
    assert len(set(links.split())) == 3 * len(NAMESPACES)

    uids, inherited = set(), int(target.sh("grep Seccomp_filters /proc/self/status").split()[1])
    for pid in pids:
        lines = target.sh(f"cat /proc/{pid}/status").splitlines()
        status = {name: value.split() for name, value in (line.split(":", 1) for line in lines)}
        (uid,) = {*status["Uid"], *status["Gid"]}
        uids.add(uid)
        assert (status["NSpid"][-2:], status["Groups"]) == ([str(pid), "1"], [])
        assert (status["Seccomp"], status["NoNewPrivs"]) == (["2"], ["1"])
        # The VMM's own, the one against mremap, and on Firecracker the one that skips fsync.
        assert int(status["Seccomp_filters"][0]) - inherited == (2 if target.vmm == "qemu" else 3)
        assert {int(status[name][0], 16) for name in ("CapEff", "CapPrm", "CapAmb")} == {0}
    assert len(uids - {"0"}) == 2


def test_a_vmm_sees_only_its_own_files(target, fleet, box):
    fleet.create().get()
    pid, folder = target.vmm_pid(box), target.vm_folder(box)
    system = " -o ".join(f"-path ./{name}" for name in ("usr", "lib", "lib64", "nix"))
    find = f"find . \\( {system} \\) -prune -o ! -type d -printf '/%P\\n'"
    seen = set(target.sh(f"cd /proc/{pid}/root; {find}").splitlines())
    if target.vmm == "qemu":
        disk = json.loads((folder / "handover.json").read_text())["spec"]["disk"]
        sockets = {f"{folder}/run/incoming.sock"}
        devices = {"/dev/null", "/dev/urandom", "/dev/kvm"}
        assert seen - sockets - devices == {disk, "/etc/ld.so.cache"}
        mounts = [line.split() for line in Path(f"/proc/{pid}/mounts").read_text().splitlines()]
        writable = {mount[1].replace("\\040", " ") for mount in mounts if mount[3].startswith("rw")}
        assert writable == {disk, f"{folder}/run"}
    else:
        disk = "/disk"
        rest = {name for name in seen if not name.startswith(("/dev/", "/sys/", "/firecracker"))}
        assert rest == {disk, "/memory", "/devices", "/api.sock", "/vsock.sock"}
    owners = target.sh(f"stat -c %u:%a /proc/{pid}/root{shlex.quote(disk)}; stat -c %u /proc/{pid}")
    assert owners.split()[0] == f"{owners.split()[1]}:600"


def test_a_vmm_maps_the_memory_that_it_shares_privately_and_keeps_no_descriptor(target, box):
    sh(box, "true")
    (child,) = box.fork().get()
    for pid in map(target.vmm_pid, (box, child)):
        ours = r"grep -E '/(staging|exports)/'"
        assert set(target.sh(f"{ours} /proc/{pid}/maps | cut -d' ' -f2").split()) == {"rw-p"}
        assert (
            len(target.sh(f"readlink /proc/{pid}/fd/* | {ours} || true").splitlines()) <= 1
        )  # its disk
        assert target.sh(f"grep TracerPid /proc/{pid}/status").split()[1] == "0"
        assert " mg" not in target.sh(f"grep VmFlags /proc/{pid}/smaps"), "KSM may merge its pages"


def test_a_vmm_has_limits_inside_its_nodes_cgroup_which_go_with_it(target, box):
    pid, name = target.vmm_pid(box), target.vm_folder(box).name
    values, memory = cgroup_values(target, name), str((2 * 256 + 128) * MIB)
    if "memory.max" in values:
        expected = {"cpu.max": "125000 100000", "memory.max": memory, "memory.swap.max": "0"}
    else:
        expected = {"cpu.cfs_quota_us": "125000", "memory.limit_in_bytes": memory}
        assert values.get("memory.memsw.limit_in_bytes", memory) == memory
        ours = target.sh("grep :memory: /proc/self/cgroup")
        assert f"{ours.rstrip('/')}/aenv-{name}" in target.sh(f"cat /proc/{pid}/cgroup").split()
    assert values.items() >= expected.items()
    assert int(values["pids.max"]) < 256
    procs = " ".join(f"{folder}/cgroup.procs" for folder in cgroups_of(target, name))
    assert procs.count("cgroup.procs") == target.sh(f"cat {procs}").split().count(str(pid))

    box.kill().get()
    assert not cgroups_of(target, name)


_STEP_DOWN = """
import subprocess
from aenv_workers.keeper.confinement.hierarchies import find_hierarchies, vacated_own_cgroup
visitor = subprocess.Popen(["sleep", "2"])
with vacated_own_cgroup():
    print(find_hierarchies()[0].parent)
"""


@pytest.mark.only("firecracker")  # for the lab's cgroup v2
def test_a_health_check_does_not_cost_a_starting_node_its_cgroup(target):
    own = "/sys/fs/cgroup/container"
    alone = f"echo 0 >{own}/cgroup.procs && exec {sys.executable} -c {shlex.quote(_STEP_DOWN)}"
    assert target.sh(f"mkdir {own}; sh -c {shlex.quote(alone)}") == own
    target.sh(f"rmdir {own}")


@pytest.mark.only("qemu")
def test_the_memory_limit_spares_a_reader_of_shared_pages(target, box):
    sh(box, "yes $(seq 999) | head -c 32M > /dev/shm/shared || true")
    (child,) = box.fork().get()
    lower_memory_limit(target, child, room=28 * MIB)
    assert "32+0 records in" in sh(child, "dd if=/dev/shm/shared of=/dev/null bs=1M 2>&1")


def test_a_vmm_that_is_killed_for_memory_says_so(target, box):
    command, name = box.exec("sleep 999"), target.vm_folder(box).name
    sh(box, "true")
    if "memory.max" in cgroup_values(target, name):
        target.sh(f"echo 1M > {cgroups_of(target, name)[0]}/memory.max")
    else:  # v1 refuses a limit that is already passed
        lower_memory_limit(target, box, room=8 * MIB)
        box.exec("dd if=/dev/zero of=/dev/null bs=150M count=1")
    with pytest.raises(errors.SandboxFailed, match=r"ran out of memory.*cgroup's limit"):
        command.get(120)
    info = box.refresh().get()
    assert (info.state, "ran out of memory" in info.cause.message) == (State.FAILED, True)


@pytest.mark.only("qemu")
@pytest.mark.long
def test_a_restore_takes_its_own_nodes_limits_and_a_crash_leaves_none(target, box, tmp_path):
    (snapshot := box.snapshot().get()).uploaded().get()
    for kind in ("packs", "layers", "snapshots"):
        shutil.copytree(target.home / "repository" / kind, tmp_path / "home/repository" / kind)
    config = {
        "node": {**NODE_SETTINGS, "vmm": "qemu"},
        "stack": {"flower_enabled": False, "gateway_enabled": False},
        "limits": {"cpu_percent": 40, "io_weight": 250, "disk_mb_per_second": 1, "disk_iops": 40},
    }
    with (
        Embedded(tmp_path / "home").running(**config) as stack,
        Fleet.connect(stack.redis_url) as fleet,
    ):
        slow = fleet.create(snapshot.id).get()
        assert seconds_for(slow, READ_3_MIB) > 2
        assert seconds_for(slow, READ_90_BLOCKS) > 1.8

        started, used = time.monotonic(), slow.usage().get().cpu_seconds
        assert slow.exec("while :; do :; done", timeout=2).get().timed_out
        used = slow.usage().get().cpu_seconds - used
        assert 0 < used < 0.5 * (time.monotonic() - started) + 0.15

        (folder,) = (each.parent for each in stack.home.glob("nodes/*/vms/*/handover.json"))
        for file, value in cgroup_values(target, folder.name).items():
            if file.endswith("io.weight"):  # where the kernel offers it
                assert value.endswith("250")

        pid = int((folder / "pid").read_text().split()[0])
        keeper = stack.pid_of("node")
        os.kill(stack.pid_of("stack"), signal.SIGSTOP)  # so that nothing restarts the keeper
        os.kill(keeper, signal.SIGKILL)
        eventually(lambda: pid not in stack.processes())
        stack.kill_outright()
        assert cgroups_of(target, folder.name)
    assert not cgroups_of(target, folder.name)


@pytest.mark.only("firecracker")
@pytest.mark.long_in_lab
def test_firecracker_throttles_a_disk_but_not_by_its_snapshots_limits(target, box):
    def api(each, request):
        jail = shlex.quote(str(target.vm_folder(each)))
        return target.sh(f"cd {jail}/*/*/root; curl -sf --unix-socket api.sock {request}")

    limiter = rate_limiter(LimitSettings(disk_mb_per_second=0.5, disk_iops=15))
    drive = shlex.quote(json.dumps({"drive_id": "disk", "rate_limiter": limiter}))
    sh(box, "dd --version")
    api(box, f"-X PATCH http://localhost/drives/disk -d {drive}")
    assert seconds_for(box, READ_3_MIB) > 4.5
    assert seconds_for(box, READ_90_BLOCKS) > 4.5

    (child,) = box.fork().get()
    (restored,) = json.loads(api(child, "http://localhost/vm/config"))["drives"]
    assert not restored["rate_limiter"]
