"""What a host can do for its guests' networks, and clearing it of them.

The keeper imports this, so pyroute2 is imported only where it is needed.
"""

import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from ipaddress import IPv4Address
from pathlib import Path

from aenv_broker.errors import AenvError
from aenv_broker.settings import Settings
from aenv_workers.network import firewalls
from aenv_workers.network.addresses import LINK_PREFIX, Footprint, Pair
from aenv_workers.network.namespace import Namespace
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.tools import find_program

log = logging.getLogger(__name__)

_FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")
_DEFAULT_ROUTE_PREFIX = 7  # VPNs split the default route into a few wide ones


def why_no_nic() -> str | None:
    if os.geteuid() != 0:
        return "the node is not root: start it as root"
    from aenv_workers.network import links

    try:
        with closing(Namespace.new()) as namespace, namespace.entered():
            links.make_tap()
    except OSError as error:
        return (
            f"cannot make a network namespace with a TAP device ({error}): "
            "give the node CAP_SYS_ADMIN, CAP_NET_ADMIN, /dev/net/tun and a writable /proc/sys"
        )
    return None


def why_no_uplinks(settings: Settings) -> str | None:
    if not settings.network.enabled:
        return "network.enabled is false: set it to true"
    if os.geteuid() != 0:
        return why_no_nic()
    if not find_program("nft"):
        return "nft is missing: install the package nftables"
    from aenv_workers.network import links

    ours = settings.network.address_range
    for route, link in links.foreign_routes():
        if route.prefixlen > _DEFAULT_ROUTE_PREFIX and route.overlaps(ours):
            return (
                f"network.address_range {ours} overlaps the host's route to {route} on {link}: "
                "choose another range"
            )
    return None


def sweep(layout: NodeLayout) -> None:
    footprint = Footprint.of(layout)
    if not footprint.folder.exists():
        return
    with logged(f"clear the host of {footprint.name}"):
        remove_links(footprint)
        firewalls.leave_docker(footprint)
        firewalls.remove_table(footprint)
        shutil.rmtree(footprint.folder, ignore_errors=True)


def remove_links(footprint: Footprint, keep: Collection[str] = ()) -> None:
    """A link dies with its namespace, and then only its file tells of its connections."""
    from aenv_workers.network import links

    ours = set(links.in_group(footprint.group))
    for link in ours.union(file.name for file in footprint.folder.iterdir()).difference(keep):
        if link in ours or not links.exists(link):  # else another node has the address by now
            links.forget_connections(Pair(IPv4Address(int(link[len(LINK_PREFIX) :], 16))).slot)
        if link in ours:
            links.delete(link)
        (footprint.folder / link).unlink(missing_ok=True)


def is_forwarding() -> bool:
    return _FORWARDING.read_text().strip() != "0"


def start_forwarding() -> None:
    """It is left on afterwards, since other nodes or programs may have come to rely on it."""
    if not is_forwarding():
        log.info("turning net.ipv4.ip_forward on")
        _FORWARDING.write_text("1")


@contextmanager
def logged(purpose: str) -> Iterator[None]:
    try:
        yield
    except (AenvError, OSError) as error:
        log.warning("cannot %s: %s", purpose, error)
