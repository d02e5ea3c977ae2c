"""The addresses and names that every slot has, and those that tell slots apart."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

# Snapshots hold these, so they can never change. RFC 7335 keeps the range for use inside a host.
GUEST, GATEWAY, INNER_PREFIX = "192.0.0.2", "192.0.0.1", 29
GATEWAY_MAC = "06:00:00:00:00:01"
TAP, UPLINK = "tap0", "uplink"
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
