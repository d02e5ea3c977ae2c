"""TAP and TUN devices in this thread's network namespace (see linux/if_tun.h)."""

import fcntl
import io
import socket
import struct

TAP = "tap0"
"""The device that waits for the VMM in a sandbox's namespace."""

_TUNSETIFF, _TUNSETPERSIST, _TUNSETOWNER = 0x400454CA, 0x400454CB, 0x400454CC
_IFF_TUN, _IFF_TAP, _IFF_MULTI_QUEUE, _IFF_NO_PI, _IFF_VNET_HDR = 0x1, 0x2, 0x100, 0x1000, 0x4000


def create(*, multi_queue: bool) -> None:
    flags = _IFF_TAP | _IFF_VNET_HDR | (_IFF_MULTI_QUEUE if multi_queue else 0)
    with _open(TAP, flags) as device:
        fcntl.ioctl(device, _TUNSETPERSIST, 1)


def open_queue() -> io.FileIO:
    """Attach to the TAP, beside any other VMM that has.

    The first queue decides whether frames carry a virtio header. Ours do not, because QEMU
    refuses to restore a guest that had one onto a NIC that is unplugged.
    """
    return _attach(_IFF_MULTI_QUEUE)


def give_to(uid: int) -> None:
    """Some kernels, such as Debian's 6.12, let only an administrator open a TAP with no owner."""
    with _attach(0) as queue:
        fcntl.ioctl(queue, _TUNSETOWNER, uid)


def open_tun(name: str) -> io.FileIO:
    return _open(name, _IFF_TUN)


def _attach(flags: int) -> io.FileIO:
    socket.if_nametoindex(TAP)  # if it were missing, attaching would make one that leads nowhere
    return _open(TAP, _IFF_TAP | flags)


def _open(name: str, flags: int) -> io.FileIO:
    device = io.FileIO("/dev/net/tun", "r+")
    try:
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags | _IFF_NO_PI))
    except OSError:
        device.close()
        raise
    return device
