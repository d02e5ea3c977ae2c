"""Requests to the kernel, in the calling thread's namespace, made of pyroute2's messages.

Its own sockets each start an event loop, and a slot needs a dozen requests.
"""

import os
import socket
import struct
from collections.abc import Mapping
from typing import Any

from pyroute2 import netlink  # type: ignore[import-untyped]

CREATE = netlink.NLM_F_CREATE | netlink.NLM_F_EXCL
REPLACE = netlink.NLM_F_CREATE | netlink.NLM_F_REPLACE
DUMP = netlink.NLM_F_DUMP

_HEADER, _STATUS = struct.Struct("IH10x"), struct.Struct("i")
_REPLY_BYTES = 64 << 10
_SECONDS = 60


def attributes(**values: object) -> dict[str, Any]:
    return {"attrs": [list(each) for each in values.items()]}


def request(
    layout: type[Any],
    kind: int,
    flags: int,
    fields: Mapping[str, object],
    protocol: int = socket.NETLINK_ROUTE,
) -> list[Any]:
    """Returns what a dump lists. Raises `OSError`."""
    message, found = layout(), list[Any]()
    message.update(fields)
    message["header"].update(type=kind, flags=flags | netlink.NLM_F_REQUEST | netlink.NLM_F_ACK)
    message.encode()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.settimeout(_SECONDS)
        kernel.send(message.data)
        while True:
            replies = kernel.recv(_REPLY_BYTES)
            while replies:
                size, its_kind = _HEADER.unpack_from(replies)
                if its_kind in (netlink.NLMSG_ERROR, netlink.NLMSG_DONE):
                    if error := -_STATUS.unpack_from(replies, _HEADER.size)[0]:
                        raise OSError(error, f"netlink: {os.strerror(error)}")
                    return found
                found.append(reply := layout(replies[:size]))
                reply.decode()
                replies = replies[size:]
