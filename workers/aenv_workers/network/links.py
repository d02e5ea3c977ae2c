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
from pyroute2.netlink import NETLINK_NETFILTER, rtnl  # type: ignore[import-untyped]
from pyroute2.netlink.nfnetlink import nfctsocket as conntrack  # type: ignore[import-untyped]
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg  # type: ignore[import-untyped]
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg  # type: ignore[import-untyped]
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg  # type: ignore[import-untyped]
from pyroute2.netlink.rtnl.rtmsg import rtmsg  # type: ignore[import-untyped]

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
from aenv_workers.network.netlink import CREATE, DUMP, REPLACE, attributes, request
from aenv_workers.system import tap
from aenv_workers.system.tap import TAP

_LOOPBACK, _SCOPE_HOST, _MAIN_TABLE = 1, 254, 254
_IPV4 = {"family": socket.AF_INET}
_BY_SOURCE = 1  # CTA_FILTER_FLAG_CTA_IP_SRC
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
    _bring_up(_LOOPBACK)
    _bring_up(link, IFLA_ADDRESS=GATEWAY_MAC)
    _address(link, GATEWAY, INNER_PREFIX, GUEST, GUEST_MAC)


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
    _route_all("local", _SCOPE_HOST, RTA_OIF=_LOOPBACK)


def claim(pair: Pair, group: int, namespace: Namespace) -> bool:
    """On the host. False if the pair is somebody else's."""
    if exists(pair.link):
        return False
    peer = attributes(
        IFLA_IFNAME=UPLINK, IFLA_ADDRESS=SLOT_END_MAC, IFLA_NET_NS_FD=namespace.descriptor
    )
    veth = attributes(IFLA_INFO_KIND="veth", IFLA_INFO_DATA=attributes(VETH_INFO_PEER=peer))
    ours = {"IFLA_IFNAME": pair.link, "IFLA_GROUP": group, "IFLA_ADDRESS": HOST_END_MAC}
    with suppress(FileExistsError):
        request(ifinfmsg, rtnl.RTM_NEWLINK, CREATE, attributes(**ours, IFLA_LINKINFO=veth))
        return True
    return False


def bring_up_host_end(pair: Pair) -> None:
    set_sysctl(f"ipv6/conf/{pair.link}/disable_ipv6", 1)
    _bring_up(link := socket.if_nametoindex(pair.link))
    _address(link, str(pair.host), 31, str(pair.slot), SLOT_END_MAC)


def bring_up_uplink(pair: Pair, bytes_per_second: float | None) -> None:
    _bring_up(uplink := socket.if_nametoindex(UPLINK))
    _address(uplink, str(pair.slot), 31, str(pair.host), HOST_END_MAC)
    if bytes_per_second:
        with _netlink() as ip:
            for link in (uplink, socket.if_nametoindex(TAP)):
                _shape(ip, link, bytes_per_second)
    _route_all("unicast", RTA_GATEWAY=str(pair.host))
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
        request(ifinfmsg, rtnl.RTM_DELLINK, 0, attributes(IFLA_IFNAME=link))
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


def gateways() -> list[str]:
    """Those of the main table's default routes."""
    rows = map(str.split, Path("/proc/thread-self/net/route").read_text().splitlines()[1:])
    found = (int(row[2], 16) for row in rows if not int(row[7], 16))
    return [str(IPv4Address(socket.ntohl(each))) for each in found if each]


def forget_connections(source: IPv4Address) -> None:
    """The host would remember a slot's connections for days after the slot."""
    theirs = attributes(CTA_TUPLE_IP=attributes(CTA_IP_V4_SRC=str(source)))
    by_source = attributes(CTA_FILTER_ORIG_FLAGS=_BY_SOURCE)
    listing = {"CTA_TUPLE_ORIG": theirs, "CTA_FILTER": by_source}
    for entry in _ask_conntrack(conntrack.IPCTNL_MSG_CT_GET, DUMP, **listing):
        origin = conntrack.NFCTAttrTuple.from_netlink(socket.AF_INET, entry.get("CTA_TUPLE_ORIG"))
        if origin.saddr == str(source):  # before Linux 5.8 the dump is not filtered
            with suppress(FileNotFoundError):
                which = {"attrs": origin.attrs()}
                _ask_conntrack(conntrack.IPCTNL_MSG_CT_DELETE, 0, CTA_TUPLE_ORIG=which)


def _ask_conntrack(kind: int, flags: int, **values: object) -> list[Any]:
    fields = {"nfgen_family": socket.AF_INET} | attributes(**values)
    kind |= conntrack.NFNL_SUBSYS_CTNETLINK << 8
    return request(conntrack.nfct_msg, kind, flags, fields, NETLINK_NETFILTER)


@contextmanager
def _netlink() -> Iterator[Any]:
    """For what is not done for every slot."""
    try:
        with closing(IPRoute(groups=0)) as ip:
            yield ip
    except NetlinkError as error:
        raise OSError(error.code, f"netlink: {error}") from None


def _bring_up(link: int, **values: object) -> None:
    fields = {"index": link, "flags": IFF_UP, "change": IFF_UP}
    request(ifinfmsg, rtnl.RTM_NEWLINK, 0, fields | attributes(**values))


def _address(link: int, own: str, prefix: int, peer: str, peer_mac: str) -> None:
    address = {"index": link, "prefixlen": prefix} | attributes(IFA_LOCAL=own, IFA_ADDRESS=own)
    request(ifaddrmsg, rtnl.RTM_NEWADDR, CREATE, _IPV4 | address)
    # All namespaces share a limit of 1024 learnt neighbours. Permanent ones do not count.
    neighbour = {"ifindex": link, "state": NUD_PERMANENT}
    neighbour |= attributes(NDA_DST=peer, NDA_LLADDR=peer_mac)
    request(ndmsg, rtnl.RTM_NEWNEIGH, REPLACE, _IPV4 | neighbour)


def _route_all(kind: str, scope: int = 0, **values: object) -> None:
    route = {"table": _MAIN_TABLE, "proto": rtnl.rt_proto["static"], "scope": scope}
    route |= {"type": rtnl.rt_type[kind]} | attributes(**values)
    request(rtmsg, rtnl.RTM_NEWROUTE, REPLACE, _IPV4 | route)


def _shape(ip: Any, link: int, bytes_per_second: float) -> None:
    rate = min(max(int(bytes_per_second), 1000), 2**32 - 1)  # what the kernel's fields can hold
    burst = max(_SMALLEST_BURST, rate // 50)
    limit = 4 * burst + int(rate * _QUEUE_SECONDS)
    ip.tc("add", "tbf", link, 0x10000, rate=f"{8 * rate}bit", burst=burst, limit=limit)
