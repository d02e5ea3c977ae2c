"""Running Firecracker under its jailer, which gives it its root folder and its uid."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from aenv_workers.keeper.confinement.plan import UID, Budget, Jailer, Plan
from aenv_workers.vmm.process import VmmProcess
from aenv_workers.vmm.protocol import VmSpec

API_SOCKET = "api.sock"

_SPARE_THREADS = 16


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
        binds = {self.root / name: source for name, source in {"disk": spec.disk, **files}.items()}
        for target in binds:
            target.touch()
        argv = [
            *(self._binaries.jailer, "--exec-file", self._binaries.firecracker),
            *("--id", self._process.name, "--uid", UID, "--gid", UID),
            *("--chroot-base-dir", self._process.folder),
            *("--", "--api-sock", API_SOCKET, "--level", "Warn"),  # seccomp is on by default
        ]
        budget = Budget.of(spec.resources, spec.limits, _SPARE_THREADS)
        plan = Plan(budget=budget, network=spec.network, disk=spec.disk, walls=Jailer(binds=binds))
        await self._process.launch(argv, plan)
