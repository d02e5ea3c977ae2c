"""TAP and TUN devices in this thread's network namespace (see linux/if_tun.h)."""

import fcntl
import io
import struct

TAP = "tap0"
"""The device that waits for the VMM in a sandbox's namespace."""

_TUNSETIFF, _TUNSETPERSIST = 0x400454CA, 0x400454CB
_IFF_TUN, _IFF_TAP, _IFF_NO_PI = 0x1, 0x2, 0x1000


def create() -> None:
    with _open(TAP, _IFF_TAP) as device:
        fcntl.ioctl(device, _TUNSETPERSIST, 1)


def open_tun(name: str) -> io.FileIO:
    return _open(name, _IFF_TUN)


def _open(name: str, flags: int) -> io.FileIO:
    device = io.FileIO("/dev/net/tun", "r+")
    try:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags | _IFF_NO_PI))
    except OSError:
        device.close()
        raise
    return device
