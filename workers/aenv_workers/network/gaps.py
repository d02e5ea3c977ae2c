"""What stands between this host's guests and the internet, each with its remedy.

Packets go only to what the operator has configured: the nameservers, the proxy and the gateways.
"""

import asyncio
import os
import secrets
import socket
from contextlib import ExitStack, aclosing, closing, suppress
from pathlib import Path

from aenv_broker.settings import NetworkSettings, Settings
from aenv_workers.network import firewalls, host, links
from aenv_workers.network.addresses import Footprint
from aenv_workers.network.path_mtu import hidden_mtu
from aenv_workers.network.probe import AFAR, Probe, needs_forwarding
from aenv_workers.network.protected import AddressScan
from aenv_workers.network.proxy import Proxy, ProxyDown
from aenv_workers.network.upstream import Upstream

_PROXY_VARIABLES = "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"
_MAX_PINGED = 4


def network_gaps(settings: Settings) -> list[str]:
    """For a host on which a node may or may not be running. It blocks, and leaves no change."""
    if obstacle := host.why_no_uplinks(settings) or host.why_no_nic():
        return [obstacle]
    # It sets the host up as a node would, under a name of its own.
    footprint, network = (
        Footprint(Path(os.devnull), secrets.randbits(30) | 1 << 30),
        settings.network,
    )
    with ExitStack() as undo:
        try:
            firewalls.install_table(footprint, network)
            undo.callback(firewalls.remove_table, footprint)
            if network.proxy:
                firewalls.clamp_to_proxy(footprint, AddressScan(settings).take().proxy)
            blocked = _why_not_forwarded(footprint, network) if needs_forwarding(network) else None
        except OSError as error:
            return [f"nftables does not work ({error}): use a kernel with nf_tables and NAT"]
        return [*filter(None, [blocked]), *asyncio.run(_gaps_beyond_the_host(network))]


async def lesser_gaps(settings: NetworkSettings, upstream: Upstream) -> list[str]:
    """Those with which a node still takes work, since they may be meant, or spare most of it."""
    if proxy := upstream.proxy:
        found, peers = await _proxy_gaps(settings, proxy, upstream), [proxy.address.host]
    else:
        found, peers = _route_gaps(), [*links.gateways(), *(at for at, _ in upstream.servers())]
    return [*found, *await _mtu_gaps(settings, peers)]


async def _gaps_beyond_the_host(settings: NetworkSettings) -> list[str]:
    async with aclosing(Upstream(settings)) as upstream:
        fault = await upstream.why_unusable(await upstream.why_silent())
        return [*filter(None, [fault]), *await lesser_gaps(settings, upstream)]


def _why_not_forwarded(footprint: Footprint, settings: NetworkSettings) -> str | None:
    if not host.is_forwarding():  # turning it on and off would reset other settings
        return firewalls.why_blocked()
    try:
        firewalls.pass_docker(footprint)
        with closing(Probe(footprint, settings.address_range)) as probe:
            return probe.why_blocked()
    finally:
        firewalls.leave_docker(footprint)


def _route_gaps() -> list[str]:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as unsent:
            unsent.connect((str(AFAR), 443))  # it only asks for a route, in any table
    except OSError:
        return [
            "the host has no default route for IPv4, so guests reach only its own networks: "
            "add one, or set network.proxy"
        ]
    if variable := next(filter(os.environ.get, _PROXY_VARIABLES), None):
        return [
            f"{variable} is set, but guests connect directly: "
            "if that proxy is the only way out, set network.proxy to it"
        ]
    return []


async def _mtu_gaps(settings: NetworkSettings, peers: list[str]) -> list[str]:
    peers = list(dict.fromkeys(peers))[:_MAX_PINGED]
    found = await asyncio.gather(*(asyncio.to_thread(hidden_mtu, at, settings.mtu) for at in peers))
    if not (narrow := [(mtu, at) for mtu, at in zip(found, peers, strict=True) if mtu]):
        return []
    mtu, address = min(narrow)
    return [
        f"packets of more than about {mtu} bytes vanish on the way to {address}, so guests' large "
        f"transfers may stall: set network.mtu to {mtu}, or lower the MTU of the host's link"
    ]


async def _proxy_gaps(settings: NetworkSettings, proxy: Proxy, upstream: Upstream) -> list[str]:
    gaps: list[str] = []
    if settings.proxy_names:  # the operator has said what it is for
        return gaps
    with suppress(ProxyDown):  # which is a fault
        if await proxy.refuses(443):
            gaps.append(
                f"the proxy {proxy.address} refuses a tunnel to a host that it does not know: "
                "have it accept this host, and if it allows only certain names, "
                "list them in network.proxy_names"
            )
        elif await proxy.refuses(80):
            gaps.append(
                f"the proxy {proxy.address} opens no tunnel to port 80, so by name plain HTTP "
                "reaches only Linux distributions' servers: allow that (in Squid, "
                "`acl SSL_ports port 80`), or list other hosts in network.proxy_names"
            )
    if not proxy.nameserver and await upstream.knows_only_private_names():
        gaps.append(
            "the nameservers do not know the root zone, so guests may find no public name: "
            "set network.proxy_nameserver, or list names in network.proxy_names"
        )
    return gaps
