import gzip
import lzma
import struct

import pytest
import zstandard

from aenv_broker.errors import SetupError
from aenv_workers.boot_files.kernel import Kernel, bootable_image

ELF = b"\x7fELF" + bytes(1000)
ARM_IMAGE = bytes(0x38) + b"ARMd" + bytes(1000)


def bzimage(payload):
    payload += struct.pack("<I", len(ELF))
    setup = bytearray(3 * 512)
    setup[0x1F1] = 2
    setup[0x202:0x206] = b"HdrS"
    struct.pack_into("<II", setup, 0x248, 7, len(payload))
    return bytes(setup) + b"extract" + payload + b"trailer"


def zboot(payload):
    return b"MZ\0\0zimg" + struct.pack("<II", 16, len(payload)) + payload + b"trailer"


@pytest.fixture
def kernel(tmp_path):
    dependencies = {"transport": "common,vsock", "common": "vsock,virtio-ring", "vsock": ""}
    (tmp_path / "modules").mkdir()
    for name, depends in dependencies.items():
        (tmp_path / f"modules/{name}.ko").write_text(f"license=GPL\0depends={depends}\0")
    (tmp_path / "built-in").write_text("ext4\nvirtio_ring")
    return Kernel("6.12", tmp_path / "vmlinux")


def test_modules_follow_their_dependencies_and_skip_what_is_built_in(kernel):
    modules = kernel.modules(["ext4", "transport", "vsock", "virtio-ring"])
    assert [module.name for module in modules] == ["vsock.ko", "common.ko", "transport.ko"]


def test_an_unknown_module_is_named(kernel):
    with pytest.raises(SetupError, match="lacks `floppy`"):
        kernel.modules(["floppy"])


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, zstandard.compress])
def test_the_image_is_taken_from_its_self_extractor(compress):
    assert bootable_image(bzimage(compress(ELF))) == ELF
    assert bootable_image(zboot(compress(ARM_IMAGE))) == ARM_IMAGE
    assert bootable_image(compress(ARM_IMAGE)) == ARM_IMAGE


def test_a_raw_image_is_kept():
    assert bootable_image(ARM_IMAGE) == ARM_IMAGE


def test_an_unknown_packing_is_refused():
    with pytest.raises(SetupError, match="unknown way"):
        bootable_image(bzimage(b"mystery"))
