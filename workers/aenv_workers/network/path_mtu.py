"""Finding a path that loses long packets in silence, with pings that may not be fragmented."""

import os
import socket
import struct
import time
from contextlib import suppress

from aenv_workers.network.probe import checksum

_IP_MTU_DISCOVER, _IP_PMTUDISC_DO, _IP_MTU = 10, 2, 14
_ECHO, _ECHO_REPLY = 8, 0
_HEADERS_BYTES, _SMALLEST, _STEP = 28, 576, 4
_TRIES, _SECONDS = 3, 0.3


def hidden_mtu(host: str, expected: int) -> int | None:
    """What the path carries, if that is less than is expected and than the kernel knows of.

    None too if the host has no IPv4 address, or answers no pings. It blocks.
    """
    with (
        suppress(OSError),
        socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as pings,
    ):
        pings.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _IP_PMTUDISC_DO)
        pings.connect((host, 0))
        passes, lost = _SMALLEST, min(expected, pings.getsockopt(socket.IPPROTO_IP, _IP_MTU))
        if _is_answered(pings, lost) or not _is_answered(pings, passes):
            return None
        while lost - passes > _STEP:
            size = (passes + lost) // 2
            passes, lost = (size, lost) if _is_answered(pings, size) else (passes, size)
        return passes
    return None


def _is_answered(pings: socket.socket, size: int) -> bool:
    """Raises `OSError` if a router says that it is too long, which is no silence."""
    mark = os.urandom(4)
    rest = mark + bytes(size - _HEADERS_BYTES)
    kind = struct.pack("BB", _ECHO, 0)
    for _ in range(_TRIES):
        pings.send(kind + checksum(kind + rest + bytes(size % 2)) + rest)
        deadline = time.monotonic() + _SECONDS
        with suppress(TimeoutError):
            while (seconds := deadline - time.monotonic()) > 0:
                pings.settimeout(seconds)
                packet = pings.recv(128)
                reply = packet[4 * (packet[0] & 0xF) :]
                if reply[4:8] == mark and reply[0] == _ECHO_REPLY:
                    return True
    return False
