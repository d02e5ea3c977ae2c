"""The guest kernel: Debian's newest cloud build, in the form that VMMs load directly."""

import lzma
import re
import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import zstandard

from aenv_broker.errors import SetupError
from aenv_workers.boot_files.apt import DebianArchive, debian_architecture, open_archive, unpack
from aenv_workers.system.build_cache import build_once, entry_name

FORMAT = 1
_USE_ANOTHER_RELEASE = "Set `guest.apt_sources` to a sources file for Debian 12 or 13"


@dataclass(frozen=True)
class Kernel:
    """An unpacked kernel in the cache."""

    version: str
    image: Path

    def modules(self, names: Iterable[str]) -> list[Path]:
        """The files to load for these modules, each after those it depends on."""
        folder = self.image.parent
        built_in = (folder / "built-in").read_text().split()
        ordered: list[Path] = []

        def add(name: str) -> None:
            module = folder / "modules" / f"{name}.ko"
            if name in built_in or module in ordered:
                return
            if not module.is_file():
                raise SetupError(f"Linux {self.version} lacks `{name}`. {_USE_ANOTHER_RELEASE}")
            for dependency in _dependencies(module):
                add(_module_name(dependency))
            ordered.append(module)

        for name in names:
            add(_module_name(name))
        return ordered


def ensure_kernel(cache: Path, apt_sources: Path | None = None) -> Kernel:
    """Return the cached kernel, downloading it the first time."""
    entry = build_once(
        cache / entry_name("kernel", FORMAT), lambda folder: _build(folder, apt_sources)
    )
    return Kernel(version=(entry / "version").read_text().strip(), image=entry / "vmlinux")


def bootable_image(vmlinuz: bytes) -> bytes:
    """Strip a kernel's self-extractor, leaving an ELF file on x86-64 or an Image on aarch64."""
    if vmlinuz[0x202:0x206] == b"HdrS":  # an x86 bzImage
        offset, length = struct.unpack_from("<II", vmlinuz, 0x248)
        start = (vmlinuz[0x1F1] + 1) * 512 + offset
        vmlinuz = vmlinuz[start : start + length]
    elif vmlinuz[4:8] == b"zimg":  # an EFI zboot image
        start, length = struct.unpack_from("<II", vmlinuz, 8)
        vmlinuz = vmlinuz[start : start + length]
    image = _decompress(vmlinuz)
    if not image.startswith(b"\x7fELF") and image[0x38:0x3C] != b"ARMd":
        raise SetupError(f"the kernel is packed in an unknown way. {_USE_ANOTHER_RELEASE}")
    return image


def _build(folder: Path, apt_sources: Path | None) -> None:
    scratch = folder.parent
    archive = open_archive(scratch / "apt", apt_sources)
    version = _newest_version(archive)
    package = archive.download(f"linux-image-{version}-unsigned", scratch)
    unpack(package, tree := scratch / "package")

    (folder / "version").write_text(f"{version}\n")
    vmlinuz = tree / "boot" / f"vmlinuz-{version}"
    (folder / "vmlinux").write_bytes(bootable_image(vmlinuz.read_bytes()))

    # Decompressed now, since the cache may be read-only by the time a module is wanted.
    (folder / "modules").mkdir()
    for module in tree.rglob("*.ko*"):
        target = folder / "modules" / f"{_module_name(module.name)}.ko"
        target.write_bytes(_decompress(module.read_bytes()))
    built_in = next(tree.rglob("modules.builtin")).read_text().split()
    (folder / "built-in").write_text("\n".join(map(_module_name, built_in)))


def _newest_version(archive: DebianArchive) -> str:
    pattern = re.compile(rf"linux-image-(\d.*-cloud-{debian_architecture()})-unsigned")
    names = archive.package_names("linux-image-")
    versions: list[str] = [match[1] for name in names if (match := pattern.fullmatch(name))]
    if not versions:
        raise SetupError(f"Debian {archive.codename} has no cloud kernel. {_USE_ANOTHER_RELEASE}")
    return max(versions, key=lambda version: [int(n) for n in re.findall(r"\d+", version)])


def _module_name(file_name: str) -> str:
    """The kernel's own spelling: `drivers/virtio-rng.ko.xz` is `virtio_rng`."""
    return Path(file_name).name.partition(".")[0].replace("-", "_")


def _dependencies(module: Path) -> list[str]:
    # The package has no modules.dep, but each module names its own in its .modinfo section.
    match = re.search(rb"\0depends=([\w,-]+)\0", module.read_bytes())
    return match[1].decode().split(",") if match else []


def _decompress(data: bytes) -> bytes:
    # Streaming decompressors, because they ignore the length that the kernel's build appends.
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return zstandard.ZstdDecompressor().decompressobj().decompress(data)
    if data.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMADecompressor().decompress(data)
    if data.startswith(b"\x1f\x8b"):
        return zlib.decompressobj(wbits=16 + zlib.MAX_WBITS).decompress(data)
    return data
