"""The addresses and names of guests' networks, and those that mark what is this node's."""

import hashlib
import os
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from aenv_workers.system.configuration import NodeLayout

# Snapshots hold these, so they can never change. RFC 7335 keeps the range for use inside a host.
GUEST, GATEWAY, INNER_PREFIX = "192.0.0.2", "192.0.0.1", 29
GUEST_MAC, GATEWAY_MAC = "06:00:00:00:00:02", "06:00:00:00:00:01"
RELAY_PORT = 3128
STAND_INS = IPv4Network("240.0.0.0/5")
"""Reserved addresses, which guests are given for names that only a proxy can resolve."""
UPLINK = "uplink"
HOST_END_MAC, SLOT_END_MAC = "06:00:00:00:01:01", "06:00:00:00:01:02"
LINK_PREFIX = "aenv"


@dataclass(frozen=True)
class Pair:
    """The /31 of a veth pair. The host's end is named after it, so making the link claims it."""

    host: IPv4Address

    @classmethod
    def within(cls, addresses: IPv4Network, number: int) -> "Pair":
        return cls(addresses[2 * number % addresses.num_addresses])

    @classmethod
    def holding(cls, address: str) -> "Pair":
        return cls(IPv4Address(int(IPv4Address(address)) & ~1))

    @property
    def slot(self) -> IPv4Address:
        return self.host + 1

    @property
    def link(self) -> str:
        return f"{LINK_PREFIX}{int(self.host):08x}"


@dataclass(frozen=True)
class Footprint:
    """How the things that a node puts on its host are known to be that node's."""

    folder: Path
    """It exists from before the first change to the host until after the last is undone."""
    group: int
    """Of its links."""

    @classmethod
    def of(cls, layout: NodeLayout) -> "Footprint":
        digest = hashlib.sha256(os.fsencode(layout.folder.resolve())).digest()
        return cls(layout.folder / "network", int.from_bytes(digest[:4]) >> 2 | 1 << 30)

    @property
    def name(self) -> str:
        """Of its table, and on its rules in other firewalls."""
        return f"aenv-{self.group:08x}"
