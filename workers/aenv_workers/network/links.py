"""Links, addresses, routes, queues and tracked connections.

Each call blocks, and acts in its thread's namespace.
"""

import errno
import io
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError  # type: ignore[import-untyped]
from pyroute2.netlink.nfnetlink.nfctsocket import (  # type: ignore[import-untyped]
    NFCTAttrTuple,
    NFCTSocket,
)

from aenv_workers.network.addresses import (
    GATEWAY,
    GATEWAY_MAC,
    GUEST,
    GUEST_MAC,
    HOST_END_MAC,
    INNER_PREFIX,
    LINK_PREFIX,
    SLOT_END_MAC,
    UPLINK,
    Pair,
)
from aenv_workers.network.namespace import Namespace, set_sysctl
from aenv_workers.system import tap
from aenv_workers.system.tap import TAP

_LOOPBACK, _SCOPE_HOST, _NUD_PERMANENT = 1, 254, 0x80
_SMALLEST_BURST, _QUEUE_SECONDS = 16 << 10, 0.1

# A new namespace copies some of these from the host, whatever they are there.
_SYSCTLS = {
    "ipv6/conf/all/disable_ipv6": 1,
    "ipv4/ip_forward": 0,
    "ipv4/conf/all/accept_source_route": 0,
    "ipv4/conf/default/rp_filter": 0,
    "ipv4/conf/all/rp_filter": 1,  # or made-up ARP senders could fill the kernel's one table
    "ipv4/icmp_ratemask": 0,  # every refusal is told
}


def make_tap() -> None:
    for name, value in _SYSCTLS.items():
        set_sysctl(name, value)
    tap.create()
    link = socket.if_nametoindex(TAP)
    with _netlink() as ip:
        ip.link("set", index=_LOOPBACK, state="up")
        ip.link("set", index=link, address=GATEWAY_MAC, state="up")
        _address(ip, link, GATEWAY, INNER_PREFIX, GUEST, GUEST_MAC)


def open_tun(name: str, sources: IPv4Network, metric: int) -> io.FileIO:
    """A link on which the IP packets that are written arrive. It goes when it is closed."""
    with ExitStack() as undo, _netlink() as ip:
        device = undo.enter_context(tap.open_tun(name))
        set_sysctl(f"ipv6/conf/{name}/disable_ipv6", 1)
        # A loose check of the source, as a slot may have it too. That takes an address and a route.
        set_sysctl(f"ipv4/conf/{name}/rp_filter", 2)
        link = socket.if_nametoindex(name)
        ip.link("set", index=link, state="up")
        ip.addr("add", index=link, address=GATEWAY, prefixlen=32, scope=_SCOPE_HOST)
        ip.route("add", dst=str(sources), oif=link, priority=metric)
        undo.pop_all()
        return device


def make_dead_end() -> None:
    """Every address becomes our own, so that the kernel refuses connections without any rule."""
    set_sysctl("ipv4/icmp_echo_ignore_all", 1)
    with _netlink() as ip:
        ip.route("replace", dst="0.0.0.0/0", type="local", oif=_LOOPBACK, scope=_SCOPE_HOST)


def claim(pair: Pair, group: int, namespace: Namespace) -> bool:
    """On the host. False if the pair is somebody else's."""
    if exists(pair.link):
        return False
    peer = {"ifname": UPLINK, "address": SLOT_END_MAC, "net_ns_fd": namespace.descriptor}
    with suppress(FileExistsError), _netlink() as ip:
        ip.link("add", ifname=pair.link, kind="veth", group=group, address=HOST_END_MAC, peer=peer)
        return True
    return False


def bring_up_host_end(pair: Pair) -> None:
    set_sysctl(f"ipv6/conf/{pair.link}/disable_ipv6", 1)
    link = socket.if_nametoindex(pair.link)
    with _netlink() as ip:
        ip.link("set", index=link, state="up")
        _address(ip, link, str(pair.host), 31, str(pair.slot), SLOT_END_MAC)


def bring_up_uplink(pair: Pair, bytes_per_second: float | None) -> None:
    uplink = socket.if_nametoindex(UPLINK)
    with _netlink() as ip:
        ip.link("set", index=uplink, state="up")
        _address(ip, uplink, str(pair.slot), 31, str(pair.host), HOST_END_MAC)
        if bytes_per_second:
            for link in (uplink, socket.if_nametoindex(TAP)):
                _shape(ip, link, bytes_per_second)
        ip.route("replace", dst="0.0.0.0/0", gateway=str(pair.host))
    set_sysctl("ipv4/icmp_echo_ignore_all", 0)
    set_sysctl("ipv4/ip_forward", 1)


def uplink_pair() -> Pair | None:
    if not exists(UPLINK):
        return None
    with _netlink() as ip:
        for found in list(ip.get_addr(index=socket.if_nametoindex(UPLINK), family=socket.AF_INET)):
            return Pair.holding(found.get("address"))
    return None


def exists(link: str) -> bool:
    try:
        return bool(socket.if_nametoindex(link))
    except OSError:
        return False


def delete(link: str) -> None:
    """With a link go its peer, addresses, routes and neighbours."""
    try:
        with _netlink() as ip:
            ip.link("del", ifname=link)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise


def in_group(group: int) -> list[str]:
    with _netlink() as ip:
        return [
            link.get("ifname")
            for link in ip.get_links()
            if link.get("group") == group and link.get("ifname").startswith(LINK_PREFIX)
        ]


def foreign_routes() -> list[tuple[IPv4Network, str]]:
    """The main table's, each with its link, apart from those to any node's slots."""
    routes = []
    for row in Path("/proc/thread-self/net/route").read_text().splitlines()[1:]:
        link, destination, *_, mask = row.split()[:8]
        if not link.startswith(LINK_PREFIX):
            network = socket.ntohl(int(destination, 16)), int(mask, 16).bit_count()
            routes.append((IPv4Network(network), link))
    return routes


def forget_connections(source: IPv4Address) -> None:
    """The host would remember a slot's connections for days after the slot."""
    with _as_os_errors(), closing(NFCTSocket()) as table:
        entries = table.dump(tuple_orig=NFCTAttrTuple(saddr=str(source)))
        origins = [
            NFCTAttrTuple.from_netlink(entry["nfgen_family"], entry.get_attr("CTA_TUPLE_ORIG"))
            for entry in entries
        ]
        for origin in origins:
            if origin.saddr == str(source):  # before Linux 5.8 the dump is not filtered
                with suppress(FileNotFoundError), _as_os_errors():
                    table.entry("del", tuple_orig=origin)


@contextmanager
def _netlink() -> Iterator[Any]:
    with _as_os_errors(), closing(IPRoute(groups=0)) as ip:
        yield ip


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except NetlinkError as error:
        raise OSError(error.code, f"netlink: {error}") from None


def _address(ip: Any, link: int, own: str, prefix: int, peer: str, peer_mac: str) -> None:
    ip.addr("add", index=link, address=own, prefixlen=prefix)
    # All namespaces share a limit of 1024 learnt neighbours. Permanent ones do not count.
    ip.neigh("replace", ifindex=link, dst=peer, lladdr=peer_mac, state=_NUD_PERMANENT)


def _shape(ip: Any, link: int, bytes_per_second: float) -> None:
    rate = min(max(int(bytes_per_second), 1000), 2**32 - 1)  # what the kernel's fields can hold
    burst = max(_SMALLEST_BURST, rate // 50)
    limit = 4 * burst + int(rate * _QUEUE_SECONDS)
    ip.tc("add", "tbf", link, 0x10000, rate=f"{8 * rate}bit", burst=burst, limit=limit)
