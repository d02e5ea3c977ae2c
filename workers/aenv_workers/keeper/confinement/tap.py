"""The TAP device that waits in a sandbox's network namespace (see linux/if_tun.h)."""

import fcntl
import os
import socket
import struct

NAME = "tap0"

_TUNSETIFF, _TUNSETOWNER = 0x400454CA, 0x400454CC
_IFF_TAP, _IFF_MULTI_QUEUE, _IFF_NO_PI = 0x2, 0x100, 0x1000


def open_queue() -> int:
    """Attach to the TAP of this process's network namespace, beside any other VMM that has.

    The first queue decides whether frames carry a virtio header. Ours do not, because QEMU
    refuses to restore a guest that had one onto a NIC that is unplugged.
    """
    return _attach(_IFF_MULTI_QUEUE)


def give_to(uid: int) -> None:
    """Some kernels, such as Debian's 6.12, let only an administrator open a TAP with no owner."""
    queue = _attach(0)
    try:
        fcntl.ioctl(queue, _TUNSETOWNER, uid)
    finally:
        os.close(queue)


def _attach(flags: int) -> int:
    socket.if_nametoindex(NAME)  # if it were missing, attaching would make one that leads nowhere
    queue = os.open("/dev/net/tun", os.O_RDWR)
    flags |= _IFF_TAP | _IFF_NO_PI
    fcntl.ioctl(queue, _TUNSETIFF, struct.pack("16sH22x", NAME.encode(), flags))
    return queue
