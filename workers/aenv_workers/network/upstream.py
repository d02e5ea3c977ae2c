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
from aenv_workers.network.proxy import Proxy, ProxyDown

_SECONDS_EACH_ROUND = (2, 5)  # first to pass a dead server soon, then to wait for a slow one
_ANSWERED = dns.rcode.NOERROR, dns.rcode.NXDOMAIN
_AT_ONCE = 1024  # each has a socket


class Upstream:
    def __init__(self, settings: NetworkSettings) -> None:
        self.proxy = Proxy.of(settings)
        self.can_do_without = bool(settings.proxy_names or settings.proxy_nameserver)
        """The proxy gives guests names even if no nameserver does."""
        self.is_silent = False
        """As the node last found. No lookup waits for them then, if it can do without."""
        self._configured = list(map(settings.split_nameserver, settings.nameservers))
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._last_to_answer: tuple[str, int] | None = None

    def servers(self) -> list[tuple[str, int]]:
        return self._configured or _hosts_nameservers()

    async def ask(self, name: dns.name.Name, kind: RdataType) -> dns.message.Message | None:
        """The question is made afresh, so nothing else of a guest's packet leaves the node."""
        question = dns.message.make_query(name, kind, use_edns=0, payload=1232)
        async with self._turns:
            is_skipped = self.is_silent and self.can_do_without
            answer = None if is_skipped else await self._ask_servers(question)
            if self.proxy and self.proxy.nameserver and not is_known(answer):
                answer = await self.proxy.look_up(question)
            return answer if answer and answer.rcode() in _ANSWERED else None

    async def why_silent(self) -> str | None:
        """It waits for no turn, so that guests' lookups cannot make the servers seem dead."""
        servers = self.servers()
        asking = [start_task(_ask_for_root(*server)) for server in servers]
        try:
            for answer in asyncio.as_completed(asking):
                if await answer:
                    return None
        finally:
            await cancel_all(asking)
        addresses = ", ".join(address for address, _ in servers)
        others = ", network.proxy_nameserver or network.proxy_names" if self.proxy else ""
        remedy = f"mend the host's, or set network.nameservers{others}"
        return f"no nameserver answers ({addresses}): {remedy}"

    async def why_unusable(self, silent: str | None) -> str | None:
        """What guests lack beyond the host, given what `why_silent` has found."""
        if proxy := self.proxy:
            try:
                await proxy.refuses(443)
            except ProxyDown as error:
                return str(error)
            if proxy.nameserver and not await proxy.look_up(_root_question()):
                return (
                    f"{proxy.nameserver} does not answer through the proxy: have the proxy allow "
                    "it and the host trust its certificate, or correct network.proxy_nameserver"
                )
        return None if self.can_do_without else silent

    async def knows_only_private_names(self) -> bool:
        answers = await asyncio.gather(*(_ask_for_root(*server) for server in self.servers()))
        return any(answers) and not any(each and each.answer for each in answers)

    async def aclose(self) -> None:
        if self.proxy:
            await self.proxy.close()

    async def _ask_servers(self, question: dns.message.Message) -> dns.message.Message | None:
        servers = sorted(self.servers(), key=lambda server: server != self._last_to_answer)
        for seconds, server in product(_SECONDS_EACH_ROUND, servers):
            with suppress(dns.exception.DNSException, OSError, EOFError):
                answer, _ = await dns.asyncquery.udp_with_fallback(
                    question, server[0], seconds, server[1]
                )
                if answer.rcode() in _ANSWERED:
                    self._last_to_answer = server
                    return answer
        return None


def is_known(answer: dns.message.Message | None) -> bool:
    return answer is not None and answer.rcode() == dns.rcode.NOERROR


def _root_question() -> dns.message.Message:
    return dns.message.make_query(dns.name.root, RdataType.SOA)


async def _ask_for_root(address: str, port: int) -> dns.message.Message | None:
    """None unless it is serving. One that serves only some names may well refuse the root's."""
    question = _root_question()
    for seconds in _SECONDS_EACH_ROUND:
        with suppress(dns.exception.DNSException, OSError):
            answer = await dns.asyncquery.udp(question, address, seconds, port)
            if answer.rcode() != dns.rcode.SERVFAIL:
                return answer
    return None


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
