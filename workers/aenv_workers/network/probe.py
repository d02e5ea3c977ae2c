"""Finding out whether the host forwards guests' packets, by giving it one to forward.

Firewalls' rules can say anything, so only the kernel can tell. The packet comes in on a link that
is named as a slot's is, passes every forward hook, and is then counted and dropped by the node's
own table. It never leaves the host.
"""

import json
import os
import socket
import struct
import time
from functools import partial
from ipaddress import IPv4Address, IPv4Network

from aenv_broker.settings import NetworkSettings
from aenv_workers.network import firewalls, links
from aenv_workers.network.addresses import Footprint
from aenv_workers.network.programs import run_program

AFAR = IPv4Address("192.0.2.1")  # kept for documentation, so only a default route leads there
_PORTS = 443, 80
_TRIES, _INTERVAL = 3, 0.2
_SYN, _HOPS = 0x5002, 2  # should our table have just been flushed, the next router drops it


class Probe:
    def __init__(self, footprint: Footprint, guests: IPv4Network) -> None:
        self._name = footprint.name
        self._source = guests[-1]
        self._open = partial(links.open_tun, footprint.name, guests, metric=footprint.group)
        self._link = self._open()

    def why_blocked(self) -> str | None:
        """With the remedy. It blocks."""
        try:
            if self._is_forwarded():
                return None
            if not _destinations():
                return "the host has no IPv4 route to forward by: add one, or set network.proxy"
            return firewalls.why_blocked() or firewalls.suspects()
        except OSError as error:
            return f"the node's own rules or links were disturbed: {error}"

    def close(self) -> None:
        self._link.close()

    def _is_forwarded(self) -> bool:
        if not links.exists(self._name):
            self._link.close()
            self._link = self._open()
        before = self._count()
        for _ in range(_TRIES):
            for destination in _destinations():
                for port in _PORTS:
                    self._link.write(_syn(self._source, destination, port))
            if self._count() != before:
                return True
            time.sleep(_INTERVAL)
        return False

    def _count(self) -> int:
        listed = run_program("nft", "--json", "list", "counter", "inet", self._name, "probes")
        return int(json.loads(listed)["nftables"][-1]["counter"]["packets"])


def needs_forwarding(settings: NetworkSettings) -> bool:
    return not settings.proxy or bool(settings.open_ranges)


def _destinations() -> list[IPv4Address]:
    """Without a default route, the host's world is the networks that it has routes to."""
    routes = [route for route, _ in links.foreign_routes()]
    if any(AFAR in route for route in routes):
        return [AFAR]
    return [route[route.num_addresses // part] for route in routes for part in (2, 3)]


def _syn(source: IPv4Address, destination: IPv4Address, port: int) -> bytes:
    ends = source.packed + destination.packed
    tcp = struct.pack("!HH4s4xHH4x", 0xFFFF, port, os.urandom(4), _SYN, 0xFFFF)
    tcp = tcp[:16] + checksum(ends + struct.pack("!HH", socket.IPPROTO_TCP, 20) + tcp) + tcp[18:]
    ip = struct.pack("!BxH4xBB", 0x45, 40, _HOPS, socket.IPPROTO_TCP)
    return ip + checksum(ip + ends) + ends + tcp


def checksum(data: bytes) -> bytes:
    """RFC 1071's sum of 16-bit words, which is the same as a remainder."""
    return (-int.from_bytes(data) % 0xFFFF).to_bytes(2)
