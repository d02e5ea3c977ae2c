"""The nameservers that the node asks on its guests' behalf."""

import asyncio
from contextlib import suppress
from itertools import product
from pathlib import Path

import dns.asyncquery
import dns.exception
import dns.message
import dns.name
import dns.rcode
from dns.rdatatype import RdataType

from aenv_broker.concurrency import cancel_all, start_task
from aenv_broker.settings import NetworkSettings

_SECONDS_EACH_ROUND = (2, 5)  # first to pass a dead server soon, then to wait for a slow one
_AT_ONCE = 1024  # each has a socket


class Upstream:
    def __init__(self, settings: NetworkSettings) -> None:
        self._configured = list(map(settings.split_nameserver, settings.nameservers))
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._last_to_answer: tuple[str, int] | None = None

    async def ask(self, name: dns.name.Name, kind: RdataType) -> dns.message.Message | None:
        """The question is made afresh, so nothing else of a guest's packet leaves the node."""
        question = dns.message.make_query(name, kind, use_edns=0, payload=1232)
        servers = self._configured or _hosts_nameservers()
        servers = sorted(servers, key=lambda server: server != self._last_to_answer)
        async with self._turns:
            for seconds, server in product(_SECONDS_EACH_ROUND, servers):
                with suppress(dns.exception.DNSException, OSError, EOFError):
                    answer, _ = await dns.asyncquery.udp_with_fallback(
                        question, server[0], seconds, server[1]
                    )
                    if answer.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
                        self._last_to_answer = server
                        return answer
        return None

    async def why_silent(self) -> str | None:
        """It waits for no turn, so that guests' lookups cannot make the servers seem dead."""
        servers = self._configured or _hosts_nameservers()
        asking = [start_task(_is_serving(*server)) for server in servers]
        try:
            for is_serving in asyncio.as_completed(asking):
                if await is_serving:
                    return None
        finally:
            await cancel_all(asking)
        addresses = ", ".join(address for address, _ in servers)
        return f"no nameserver answers ({addresses}): mend the host's, or set network.nameservers"


async def _is_serving(address: str, port: int) -> bool:
    """One that serves only some names may well refuse the root's."""
    question = dns.message.make_query(dns.name.root, RdataType.SOA)
    for seconds in _SECONDS_EACH_ROUND:
        with suppress(dns.exception.DNSException, OSError):
            answer = await dns.asyncquery.udp(question, address, seconds, port)
            if answer.rcode() != dns.rcode.SERVFAIL:
                return True
    return False


def _hosts_nameservers() -> list[tuple[str, int]]:
    """Read each time, since DHCP and VPNs rewrite the file."""
    servers = []
    with suppress(OSError):
        for line in Path("/etc/resolv.conf").read_text(errors="replace").splitlines():
            match line.split():
                case ["nameserver", address, *_]:
                    with suppress(ValueError):
                        servers.append(NetworkSettings.split_nameserver(address))
    return servers or [("127.0.0.1", 53)]
