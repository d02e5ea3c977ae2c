"""Keeping QEMU from writing to the memory file that its guest shares with others.

QEMU insists on opening that file for writing, even to map it privately. With such a descriptor, a
guest that had taken over QEMU could map it shared and change its siblings' pages in the host's
cache. So the file is opened read-only as descriptor 0, and a seccomp filter makes QEMU's own open
return 0. No other open of QEMU's is plain O_RDWR: they all add O_CLOEXEC.

QEMU also punches a hole in the file before it frees each page of a balloon. The filter calls that
a success. Every other use of fallocate is unsupported, so QEMU writes a disk's zeros itself.
"""

import errno
import os
import platform
import struct
from pathlib import Path

from aenv_workers.system import linux

# The AUDIT_ARCH constant, and the numbers of openat and fallocate. Both are little-endian.
_ARCHITECTURES = {"x86_64": (0xC000003E, 257, 285), "aarch64": (0xC00000B7, 56, 47)}

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _SECOND_ARGUMENT, _THIRD_ARGUMENT = 0, 4, 24, 32  # in struct seccomp_data
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000


def open_memory(memory: Path) -> None:
    os.dup2(os.open(memory, os.O_RDONLY), 0)


def install_filter() -> None:
    architecture, openat, fallocate = _ARCHITECTURES[platform.machine()]
    instructions = (  # each with how many to skip if true, and if false
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_JUMP_IF_EQUAL, 0, 9, architecture),
        (_LOAD, 0, 0, _NUMBER),
        (_JUMP_IF_EQUAL, 0, 2, openat),
        (_LOAD, 0, 0, _THIRD_ARGUMENT),
        (_JUMP_IF_EQUAL, 3, 5, os.O_RDWR),
        (_JUMP_IF_EQUAL, 0, 4, fallocate),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_JUMP_IF_EQUAL, 0, 1, linux.PUNCH_HOLE_KEEPING_SIZE),
        (_RETURN, 0, 0, _ERRNO | 0),
        (_RETURN, 0, 0, _ERRNO | errno.EOPNOTSUPP),
        (_RETURN, 0, 0, _ALLOW),
    )
    linux.filter_system_calls(b"".join(struct.pack("HBBI", *each) for each in instructions))
