"""The lab's two processes: QEMU, which emulates AMD-V, and virtiofsd, which lends it our files."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from aenv_bench.memory_cap import memory_cap
from aenv_broker.errors import SetupError
from aenv_workers.boot_files.initramfs import pack_initramfs
from aenv_workers.boot_files.kernel import Kernel
from aenv_workers.system.tools import find_tool, tethered_process_group
from tests.rigs.lab.tsc import tsc_khz

_HERE = Path(__file__).parent
_EXIT_TIMEOUT = 30
_TRANSLATED_MB, _OVERHEAD_MB, _CACHE_MB = 1024, 512, 1024
_MODULES = (
    *("virtio_pci", "virtiofs", "overlay", "virtio_net", "kvm_amd", "tun", "veth", "ublk_drv"),
    *("nft_ct", "nft_nat", "nft_masq", "nft_chain_nat", "nft_reject_inet", "nft_fib_inet"),
    *("nft_limit", "nft_connlimit", "nf_conntrack_netlink"),
)

# SMAP and SMEP are dear to emulate. AVX must stay: without it, programs crash in nested guests.
_CPU = "EPYC,+svm,+npt,-smap,-smep,check=off"

_KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1 tsc=reliable no_timer_check nowatchdog "
    "maxcpus=1 "  # steady.py starts the others
    # Hardening only slows a machine that lives for one test run.
    "mitigations=off nokaslr randomize_kstack_offset=off audit=0 lsm=capability "
    "cryptomgr.notests transparent_hugepage=never "
    # QEMU does not see virtiofsd's writes, so it would run the code that a page held before.
    "init_on_alloc=1 "
    # QEMU reuses translated code only at the same address, and emulates `rep movs` bytewise.
    # Its cmpxchg16b can corrupt the flags register; KVM hides it from the lab's guests too.
    "norandmaps clearcpuid=rep_good,cx16"
)

# In virtiofsd's own mount namespace, so that not even the lab's root can change the host's files.
_READ_ONLY = """
mount -o remount,bind,ro / || exit
findmnt --list --noheadings --output TARGET | while read -r target; do
    mount -o remount,bind,ro "$target"
done
exec "$@"
"""


class LabError(Exception):
    """The lab itself failed, as opposed to a script in it."""


@dataclass(frozen=True)
class Machine:
    workdir: Path
    kernel: Kernel
    ports: Sequence[int]
    memory_mb: int
    cpus: int

    @contextmanager
    def running(self) -> Iterator[socket.socket]:
        """Power on, and yield the serial line to the agent."""
        self._write_initramfs()
        with ExitStack() as stack:
            needed_mb = self.memory_mb + _TRANSLATED_MB + _OVERHEAD_MB
            cap = stack.enter_context(memory_cap("the lab", needed_mb, _CACHE_MB))
            group = stack.enter_context(tethered_process_group())

            def spawn(name: str, command: list[str], *sockets: socket.socket) -> None:
                with (self.workdir / f"{name}.log").open("wb") as log:
                    process = subprocess.Popen(
                        [*cap, *command],
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        pass_fds=[each.fileno() for each in sockets],
                        process_group=group,
                    )
                stack.callback(process.wait, _EXIT_TIMEOUT)
                stack.callback(process.kill)

            line, agent = socket.socketpair()
            stack.enter_context(line)
            # Connected before either process starts, so neither has to wait for the other.
            with (
                agent,
                socket.socket(socket.AF_UNIX) as server,
                socket.socket(socket.AF_UNIX) as files,
            ):
                server.bind("")
                server.listen()
                files.connect(server.getsockname())
                spawn("virtiofsd", _virtiofsd_command(server), server)
                spawn("console", self._qemu_command(files, agent), files, agent)
            yield line

    def failure(self, problem: str) -> LabError:
        """An error that shows what the machine last said."""
        lines = [problem]
        for log in (self.workdir / "virtiofsd.log", self.workdir / "console.log"):
            lines += [f"--- {log}", *log.read_text(errors="replace").splitlines()[-40:]]
        return LabError("\n".join(lines))

    def _write_initramfs(self) -> None:
        files = {
            "/init": (_HERE / "init.sh").read_bytes(),
            "/inside/agent.py": (_HERE / "agent.py").read_bytes(),
            "/inside/steady.py": (_HERE / "steady.py").read_bytes(),
            "/python": os.fsencode(sys.executable),
            "/bin/busybox": _static_busybox(),
        }
        for position, module in enumerate(self.kernel.modules(_MODULES)):
            files[f"/modules/{position:02}-{module.name}"] = module.read_bytes()
        (self.workdir / "initramfs.cpio").write_bytes(pack_initramfs(files))

    def _qemu_command(self, files: socket.socket, agent: socket.socket) -> list[str]:
        forwards = "".join(f",hostfwd=tcp:127.0.0.1:{port}-:{port}" for port in self.ports)
        return [
            find_tool("qemu-system-x86_64", package="qemu-system-x86"),
            *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
            *("-machine", "q35,memory-backend=ram,sata=off,smbus=off,smm=off,vmport=off"),
            *("-accel", f"tcg,thread=multi,tb-size={_TRANSLATED_MB}", "-cpu", _CPU),
            *("-smp", str(self.cpus + 1)),  # steady.py leaves the first one idle
            *("-m", str(self.memory_mb)),
            *("-object", f"memory-backend-memfd,id=ram,size={self.memory_mb}M,share=on"),
            *("-kernel", str(self.kernel.image), "-initrd", str(self.workdir / "initramfs.cpio")),
            *("-append", f"{_KERNEL_OPTIONS} tsc_early_khz={tsc_khz()}", "-serial", "stdio"),
            *("-chardev", f"socket,id=files,fd={files.fileno()}"),
            *("-device", "vhost-user-fs-pci,chardev=files,tag=host"),
            *("-chardev", f"socket,id=agent,fd={agent.fileno()}"),
            *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent"),
            *("-netdev", f"user,id=net,restrict=on,ipv6=off{forwards}"),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
        ]


def _virtiofsd_command(server: socket.socket) -> list[str]:
    # Caching for ever spares every import its round trips.
    if Path(rust := "/usr/libexec/virtiofsd").exists():  # Debian 13
        command = [rust, "--shared-dir=/", "--cache=always", "--sandbox=none"]
        command.append("--no-announce-submounts")  # which overlayfs refuses to enter
    elif Path(c := "/usr/lib/qemu/virtiofsd").exists():  # Debian 12
        command = [c, "-o", "source=/,cache=always,sandbox=chroot"]
    else:
        raise SetupError("virtiofsd is missing: install `virtiofsd`, or `qemu-system-common` 7")
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = [find_tool("unshare", package="util-linux"), "--mount", *as_root]
    return [*unshare, "sh", "-c", _READ_ONLY, "sh", *command, f"--fd={server.fileno()}"]


def _static_busybox() -> bytes:
    binary = Path(find_tool("busybox", package="busybox-static")).read_bytes()
    if b"/ld-linux" in binary[:4096]:  # where a dynamic program names its loader
        raise SetupError("busybox is linked dynamically: run `apt-get install busybox-static`")
    return binary
