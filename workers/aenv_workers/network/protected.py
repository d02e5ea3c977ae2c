"""The addresses that no sandbox's policy can open."""

import logging
import os
import re
import socket
from collections import deque
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from urllib.parse import urlsplit

from aenv_broker.egress import OpenRange, ProxyAddress, matches
from aenv_broker.endpoint import endpoint_of
from aenv_broker.settings import Settings

log = logging.getLogger(__name__)

SPECIAL = tuple(
    IPv4Network(text)
    for text in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
        *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/4", "240.0.0.0/4"),
        *("192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "198.18.0.0/15"),
        *("198.51.100.0/24", "203.0.113.0/24"),
        "168.63.129.16/32",  # Azure's host agent, which looks public
        "34.118.224.0/20",  # likewise GKE's Services
    )
)
_ADDRESSES_A_NAME = 256


@dataclass(frozen=True)
class ProxyGuard:
    """What a node with a proxy closes besides."""

    addresses: frozenset[IPv4Network]
    port: int
    """The proxy's own. It is closed whatever is opened, since no policy would hold through it."""
    services: frozenset[str]
    """Patterns for the names of the fleet's services, which the proxy is never told."""


@dataclass(frozen=True)
class Protected:
    guests: IPv4Network
    """Closed whatever is opened."""
    ours: frozenset[IPv4Network]
    """The public addresses of the host and of the fleet's services."""
    opened: tuple[OpenRange, ...]
    proxy: ProxyGuard | None = None

    @property
    def closed(self) -> tuple[IPv4Network, ...]:
        return (*SPECIAL, *self.ours)

    def is_a_service(self, name: str) -> bool:
        return bool(self.proxy and matches(name, self.proxy.services))

    def __contains__(self, address: IPv4Address) -> bool:
        if address in self.guests:
            return True
        is_opened = any(address in each.addresses for each in self.opened)
        return not is_opened and any(address in n for n in self.closed)


class AddressScan:
    """Addresses move, so it is taken again and again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._network = settings.network
        self._services: dict[str, deque[str]] = {}
        self._unresolved: set[str] = set()

    def take(self) -> Protected:
        """It blocks."""
        ours = _own_addresses().union(self._network.closed_ranges)
        for name in _service_hosts(self._settings):
            self._services.setdefault(name, deque(maxlen=_ADDRESSES_A_NAME))
        for name, known in self._services.items():
            known.extend(self._resolve(name).difference(known))
            ours.update(map(IPv4Network, known))
        public = frozenset(n for n in ours if not any(map(n.subnet_of, SPECIAL)))
        opened = tuple(map(OpenRange.parse, self._network.open_ranges))
        return Protected(self._network.address_range, public, opened, self._proxy_guard())

    def _proxy_guard(self) -> ProxyGuard | None:
        if not self._network.proxy:
            return None
        host, port, _ = ProxyAddress.parse(self._network.proxy)
        addresses = set(map(IPv4Network, self._services[host]))
        if not addresses.isdisjoint(own := _own_addresses()) or any(
            each.is_loopback for each in addresses
        ):
            addresses |= own  # one on this host may listen on them all
        names = (name.lower().removesuffix(".") for name in self._services)
        services = frozenset(each for name in names for each in (name, f"*.{name}"))
        return ProxyGuard(frozenset(addresses), port, services)

    def _resolve(self, name: str) -> set[str]:
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if name not in self._unresolved:
                self._unresolved.add(name)
                log.warning("cannot yet close %s to guests by its address: %s", name, error)
            return set()
        return {str(address[0]) for family, *_, address in found if family == socket.AF_INET}


def _service_hosts(settings: Settings) -> set[str]:
    urls: list[str | None] = []
    if (s3 := settings.storage.overlaybd.s3).bucket:
        variables = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"
        urls += [s3.endpoint] if s3.endpoint else map(os.environ.get, variables)
    hosts = [settings.node.advertise, *(urlsplit(url).hostname for url in urls if url)]
    if settings.network.proxy:
        hosts.append(ProxyAddress.parse(settings.network.proxy).host)
    if settings.redis_url:
        redis = endpoint_of(settings.redis_url)
        servers = *redis.address.servers, *(redis.sentinels.servers() if redis.sentinels else ())
        hosts += (host for host, _ in servers)
    return set(filter(None, hosts))


def _own_addresses() -> set[IPv4Network]:
    """From the routes, which also tell of whole ranges that the host answers for."""
    own, leaf = set(), ""
    routes = Path("/proc/thread-self/net/fib_trie").read_text()
    for address, prefix in re.findall(r"\|-- (\S+)|(/\d+) \w+ LOCAL", routes):
        leaf = address or leaf
        if prefix and prefix != "/0":  # that one is a transparent proxy's, for marked packets
            own.add(leaf + prefix)
    return set(map(IPv4Network, own))
