"""What a guest is told when it looks a name up."""

import asyncio
import hashlib
import re
from contextlib import suppress
from ipaddress import IPv4Address

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.opcode
import dns.rdataclass
import dns.rdatatype
import dns.reversename
import dns.rrset
from dns.rcode import Rcode
from dns.rdatatype import RdataType

from aenv_workers.network.addresses import STAND_INS
from aenv_workers.network.gate import Gate
from aenv_workers.network.upstream import Upstream, is_known

_LABEL = re.compile(rb"[a-z0-9_-]+")
_FORWARDED = frozenset(map(RdataType.make, ("A", "CNAME", "MX", "NS", "PTR", "SOA", "SRV", "TXT")))
_MAX_ADDRESSES = 64
_MAX_TTL = 5  # a restored guest is in a new slot, which has admitted nothing
_SECONDS = 8
# Not REFUSED, which musl ignores until its own time runs out.
_FORBIDDEN = Rcode.NXDOMAIN


class Answers:
    def __init__(self, gate: Gate | None, upstream: Upstream) -> None:
        """Without a gate there is no way out, and no name exists."""
        self._gate = gate
        self._upstream = upstream
        self._admitting = asyncio.Lock()  # so that one guest occupies one thread

    async def reply_to(self, packet: bytes, max_size: int) -> bytes | None:
        try:
            query = dns.message.from_wire(packet, question_only=True)
            reply = dns.message.make_response(query, recursion_available=True)
        except (dns.exception.DNSException, ValueError):
            return None
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            reply.question = []
            reply.set_rcode(Rcode.NOTIMP)
        else:
            try:
                async with asyncio.timeout(_SECONDS):
                    code, reply.answer = await self._look_up(query.question[0])
            except (dns.exception.DNSException, OSError):
                code = Rcode.SERVFAIL
            reply.set_rcode(code)
        with suppress(dns.exception.TooBig):
            return reply.to_wire(max_size=max_size)
        reply.answer = []
        reply.flags |= dns.flags.TC
        return reply.to_wire()

    async def _look_up(self, question: dns.rrset.RRset) -> tuple[Rcode, list[dns.rrset.RRset]]:
        gate, asked, kind = self._gate, question.name.canonicalize(), question.rdtype
        name = _text_of(asked)
        is_plain = all(map(_LABEL.fullmatch, asked.labels[:-1]))
        if not (gate and name and is_plain and gate.policy.may_resolve(name)):
            return _FORBIDDEN, []
        if (address := _reversed_address(asked)) and address in gate.protected:
            return _FORBIDDEN, []
        if kind not in _FORWARDED or question.rdclass != dns.rdataclass.IN:
            return Rcode.NOERROR, []

        found = await self._upstream.ask(asked, kind)
        if kind == dns.rdatatype.A and not is_known(found) and self._is_the_proxys(name, gate):
            await self._admit(gate, name, [stand_in := _stand_in_for(name)])
            record = dns.rrset.from_text(question.name, _MAX_TTL, "IN", "A", str(stand_in))
            return Rcode.NOERROR, [record]
        if not isinstance(found, dns.message.QueryMessage):
            return Rcode.SERVFAIL, []
        chain = found.resolve_chaining()
        if not gate.policy.may_resolve(name, [_text_of(link[0].target) for link in chain.cnames]):
            return _FORBIDDEN, []
        records = list(chain.answer or ())
        if kind == dns.rdatatype.A:
            records = [r for r in records if IPv4Address(r.address) not in gate.protected]
            del records[_MAX_ADDRESSES:]
            await self._admit(gate, name, [IPv4Address(r.address) for r in records])
        if not records:
            return found.rcode(), []
        # Under the name that was asked, so that the guest never has to look up an alias.
        ttl = min(chain.minimum_ttl, _MAX_TTL)
        return Rcode.NOERROR, [dns.rrset.from_rdata_list(question.name, ttl, records)]

    async def _admit(self, gate: Gate, name: str, addresses: list[IPv4Address]) -> None:
        async with self._admitting:
            await asyncio.to_thread(gate.admit, name, addresses)

    def _is_the_proxys(self, name: str, gate: Gate) -> bool:
        proxy = self._upstream.proxy
        return bool(proxy and proxy.may_be_told(name) and not gate.protected.is_a_service(name))


def _stand_in_for(name: str) -> IPv4Address:
    """The same on every node, so that one that a program has kept never means another name."""
    digest = hashlib.sha256(name.encode()).digest()
    return STAND_INS[int.from_bytes(digest[:4]) % STAND_INS.num_addresses]


def _text_of(name: dns.name.Name) -> str:
    return name.to_text().lower().removesuffix(".")


def _reversed_address(name: dns.name.Name) -> IPv4Address | None:
    with suppress(dns.exception.DNSException, ValueError):
        return IPv4Address(dns.reversename.to_address(name))
    return None
