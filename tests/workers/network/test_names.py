"""Lookups, and rules by name."""

import asyncio
import random
import socket
from ipaddress import IPv4Address

import dns.flags
import dns.message
import dns.rcode
import pytest

from aenv_broker.egress import Egress
from aenv_workers.network import host_watch
from aenv_workers.network.addresses import GATEWAY
from aenv_workers.network.gate import MAX_LOOKUPS, Lookups
from aenv_workers.network.pacing import RateLimiter
from aenv_workers.network.resolver import MAX_STREAMS
from tests.rigs.internet import HOST, NAMESERVER, OTHER, PRIVATE, WEB
from tests.rigs.slots import echoes
from tests.rigs.waiting import eventually


@pytest.mark.parametrize("tcp", [False, True])
def test_an_allowed_name_opens_its_address_for_that_guest_alone(node, tcp):
    guest, twin = (node.guest(Egress(allow=["web.test", "*.other.test"])) for _ in range(2))
    assert not guest.reaches(WEB)
    assert guest.resolve("WEB.test", tcp=tcp) == [WEB]
    assert (guest.reaches(WEB), twin.reaches(WEB)) == (True, False)

    for name in ("a.web.test", "other.test", "another.test", r"a\.other.test"):
        assert guest.resolve(name, tcp=tcp) == []
    assert not guest.reaches(OTHER)
    assert guest.resolve("a.b.other.test", tcp=tcp) == [OTHER]
    assert guest.reaches(OTHER)


def test_an_alias_follows_the_name_that_was_asked(node):
    guest = node.guest(Egress(allow=["alias.test"]))
    assert guest.resolve("alias.test") == [OTHER]
    assert guest.reaches(OTHER)
    guest.set_egress(Egress(deny=["other.test"]))
    assert guest.resolve("alias.test") == guest.resolve("other.test") == []
    assert guest.resolve("web.test") == [WEB]


@pytest.mark.parametrize("egress", [Egress(allow=["web.test"]), Egress(deny=["other.test"])])
def test_a_change_cuts_connections_by_name(node, egress):
    guest = node.guest()
    kept, cut = (guest.connect(*guest.resolve(name)) for name in ("web.test", "other.test"))
    assert echoes(cut)
    guest.set_egress(egress)
    assert (echoes(kept), echoes(cut)) == (True, False)


@pytest.mark.parametrize(
    "egress", ["closed", Egress(allow=[WEB, "web.test"]), Egress(deny=["0.0.0.0/0"])]
)
def test_dns_is_no_tunnel(node, internet, egress):
    guest = node.guest(egress)
    direct = dns.message.make_query("direct.web.test", "A").to_wire()
    for kind in ("A", "TXT"):
        assert guest.ask("secret.web.test", kind).rcode() == dns.rcode.NXDOMAIN
    port = guest.connect(NAMESERVER, 53, socket.SOCK_DGRAM)
    port.send(direct)
    with pytest.raises(OSError, match="No route to host"):
        port.recv(512)
    assert internet.questions == []

    guest.set_egress("open")
    guest.resolve("secret.web.test")
    port.send(direct)
    port.recv(512)
    assert internet.questions == ["secret.web.test", "direct.web.test"]


def test_a_name_never_opens_a_protected_address(start_node):
    egress = Egress(allow=["*.test"])
    guest = start_node().guest(egress)
    assert guest.resolve("private.test") == guest.resolve("host.test") == []
    assert not any(map(guest.reaches, (PRIVATE, HOST)))

    guest = start_node("opened", network={"open_ranges": [PRIVATE]}).guest(egress)
    assert guest.resolve("private.test") == [PRIVATE]
    assert guest.reaches(PRIVATE)


def test_large_answers_go_by_tcp_and_there_is_no_ipv6(node):
    guest = node.guest()
    assert guest.ask("many.test").flags & dns.flags.TC
    assert len(guest.resolve("many.test", tcp=True)) == 50
    reply = guest.ask("web.test", "AAAA")
    assert (reply.rcode(), reply.answer) == (dns.rcode.NOERROR, [])


def test_the_next_nameserver_is_tried(start_node):
    not_one = f"{WEB}:7"  # it echoes the question
    assert start_node(network={"nameservers": [not_one, NAMESERVER]}).guest().resolve("web.test")
    lost = start_node("lost", network={"nameservers": [not_one]}).guest()
    assert lost.ask("web.test").rcode() == dns.rcode.SERVFAIL


def test_malformed_packets_end_in_a_reply_or_in_silence(node, caplog):
    guest, chance = node.guest(), random.Random(0)
    valid = dns.message.make_query("a.web.test", "A", use_edns=0).to_wire()
    port = guest.connect(GATEWAY, 53, socket.SOCK_DGRAM)
    for _ in range(5):
        for _ in range(30):
            packet = bytearray(valid)
            for _ in range(chance.randrange(1, 4)):
                packet[chance.randrange(len(packet))] = chance.randrange(256)
            port.send(packet[: chance.choice([None, chance.randrange(len(packet))])])
        assert guest.resolve("web.test") == [WEB]
    for opening in (b"\xff\xff", b"\0\0", b"\0\3abc"):
        stream = guest.connect(GATEWAY, 53)
        stream.sendall(opening)
        assert stream.recv(1) == b""
    assert not [each for each in caplog.records if each.name != host_watch.log.name]


def test_a_flood_is_dropped_and_leaves_a_neighbour_answered(node, internet):
    guest, neighbour, flood = node.guest(), node.guest(), 20_000
    for _ in range(MAX_STREAMS):
        guest.connect(GATEWAY, 53)
    port = guest.connect(GATEWAY, 53, socket.SOCK_DGRAM)
    query = dns.message.make_query("flood.web.test", "A").to_wire()
    for _ in range(flood):
        port.send(query)
    assert neighbour.resolve("web.test") == neighbour.resolve("web.test", tcp=True) == [WEB]
    assert 0 < eventually(lambda: internet.questions.count("flood.web.test")) < flood / 10


def test_lookups_are_bounded_in_memory_and_on_disk(tmp_path):
    lookups, again = Lookups(tmp_path / "file"), Lookups(tmp_path / "file")
    for number in range(5 * MAX_LOOKUPS):
        lookups.add(f"n{number}.test", [IPv4Address(number)])
    again.load()
    assert len(lookups.addresses(bool)) == MAX_LOOKUPS
    assert again.addresses(bool) == lookups.addresses(bool)
    assert len((tmp_path / "file").read_text().splitlines()) <= 2 * MAX_LOOKUPS


def test_callers_beyond_the_burst_are_spaced_out(monkeypatch):
    waits = []

    async def note(seconds):
        waits.append(round(seconds))

    async def call_at_once():
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: 100.0)
        limiter = RateLimiter(per_second=1, burst=2)
        for _ in range(5):
            await limiter.take_turn()

    monkeypatch.setattr(asyncio, "sleep", note)
    asyncio.run(call_at_once())
    assert waits == [-1, 0, 1, 2, 3]
