"""A seccomp filter that answers QEMU's hole-punching with success, and does nothing.

QEMU punches a hole in its memory file before it frees each page of a balloon. The block server
would ignore that, but only after a round trip for every page, and the kernel would then drop the
page from the cache that the guest's siblings share. Every other use of fallocate is unsupported,
which makes QEMU write a disk's zeros itself.
"""

import errno
import platform
import struct

# The AUDIT_ARCH constant, and the number of fallocate. Both are little-endian.
_ARCHITECTURES = {"x86_64": (0xC000003E, 285), "aarch64": (0xC00000B7, 47)}
_PUNCH_HOLE_KEEPING_SIZE = 3

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _SECOND_ARGUMENT = 0, 4, 24  # in struct seccomp_data
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000


def program() -> bytes:
    architecture, fallocate = _ARCHITECTURES[platform.machine()]
    instructions = (  # each with how many to skip if true, and if false
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_JUMP_IF_EQUAL, 0, 6, architecture),
        (_LOAD, 0, 0, _NUMBER),
        (_JUMP_IF_EQUAL, 0, 4, fallocate),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_JUMP_IF_EQUAL, 0, 1, _PUNCH_HOLE_KEEPING_SIZE),
        (_RETURN, 0, 0, _ERRNO | 0),
        (_RETURN, 0, 0, _ERRNO | errno.EOPNOTSUPP),
        (_RETURN, 0, 0, _ALLOW),
    )
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
