"""The confinement of one Firecracker process: its uid, its root folder and its cgroup."""

import fcntl
import os
import secrets
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from aenv_broker.errors import VmmError
from aenv_broker.models import Resources
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import VmSpec

API_SOCKET = "api.sock"

# Above the ranges of accounts, subordinate ids and systemd's containers.
_UIDS = range(0x7000_0000, 0x7100_0000)
_UID_LOCKS = Path("/run/aenv-uids.lock")
_UID_TRIES = 100

_CGROUPS = Path("/sys/fs/cgroup")
_PARENT_CGROUP = "aenv"
_SPARE_THREADS = 16
_OVERHEAD_MB = 128


@dataclass(frozen=True)
class Binaries:
    firecracker: Path
    jailer: Path


class Jail:
    def __init__(self, binaries: Binaries, process: VmmProcess) -> None:
        self._binaries = binaries
        self._process = process
        self.root = process.folder / binaries.firecracker.name / process.name / "root"
        self.root.mkdir(parents=True, exist_ok=True)

    async def start(self, spec: VmSpec, files: Mapping[str, Path]) -> None:
        """Run Firecracker where it sees only its disk, and `files` under these names."""
        resources, disk = spec.resources, spec.disk
        uid = self._claim_any_uid()
        os.chown(disk, uid, -1)
        binds = {self.root / name: source for name, source in {"disk": disk, **files}.items()}
        for target in binds:
            target.touch()
        version, limits, cgroups = self._cgroups(resources)
        argv = [
            *(self._binaries.jailer, "--exec-file", self._binaries.firecracker),
            *("--id", self._process.name, "--uid", uid, "--gid", uid),
            *("--chroot-base-dir", self._process.folder),
            *("--cgroup-version", version, "--parent-cgroup", _PARENT_CGROUP),
            *(word for file, limit in limits.items() for word in ("--cgroup", f"{file}={limit}")),
            *("--", "--api-sock", API_SOCKET, "--level", "Warn"),  # seccomp is on by default
        ]
        await self._process.launch(argv, binds, cgroups, network=spec.network)

    def reclaim_uid(self) -> None:
        self._claim_uid(self.root.stat().st_uid)

    def _claim_any_uid(self) -> int:
        for _ in range(_UID_TRIES):
            if self._claim_uid(uid := secrets.choice(_UIDS)):
                return uid
        raise VmmError("found no free uid for the VM")

    def _claim_uid(self, uid: int) -> bool:
        """Every node on the host locks the uid's byte of one file."""
        locks = self._process.undo.enter_context(_UID_LOCKS.open("ab"))
        try:
            byte = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, uid, 1, 0)
            fcntl.fcntl(locks, fcntl.F_OFD_SETLK, byte)
        except BlockingIOError:
            return False
        return True

    def _cgroups(self, resources: Resources) -> tuple[int, dict[str, int], list[Path]]:
        # Twice the guest's memory, because the pages of a snapshot being written are charged too.
        memory = (2 * resources.memory_mb + _OVERHEAD_MB) << 20
        pids = {"pids.max": resources.vcpu + _SPARE_THREADS}
        leaf = Path(_PARENT_CGROUP, self._process.name)
        if (_CGROUPS / "cgroup.controllers").exists():
            return 2, {"memory.max": memory, **pids}, [_CGROUPS / leaf]
        folders = [_CGROUPS / controller / leaf for controller in ("memory", "pids")]
        return 1, {"memory.limit_in_bytes": memory, **pids}, folders
