"""The host's files that QEMU cannot run without."""

from pathlib import Path

from aenv_broker.models import Platform

_UNDER_A_PREFIX = ("lib", "lib64", "share/qemu", "share/qemu-firmware", "share/seabios")
_ELSEWHERE = ("/lib", "/lib64", "/etc/ld.so.cache", "/nix/store")


def program_files(binary: Path) -> list[Path]:
    """The program, its libraries and its firmware."""
    prefixes = (Path("/usr"), binary.parent.parent)
    paths = {prefix / name for prefix in prefixes for name in _UNDER_A_PREFIX}
    return sorted(filter(Path.exists, {binary, *paths, *map(Path, _ELSEWHERE)}))


def devices(platform: Platform) -> list[Path]:
    names = ("null", "urandom", *(["kvm"] if platform.accelerator == "kvm" else []))
    return [Path("/dev", name) for name in names]
