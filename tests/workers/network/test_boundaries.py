"""Each closed path, beside a control that reaches the same listener."""

import json
import socket
import struct
from ipaddress import IPv4Network

import pytest

from aenv_broker.egress import Egress
from aenv_workers.network import host_watch
from aenv_workers.network.addresses import GATEWAY, GUEST
from tests.rigs.internet import (
    ECHO_PORT,
    HOST,
    OTHER,
    OTHER_PRIVATE,
    PRIVATE,
    PRIVATE_HOST,
    SERVICE,
    WEB,
    sh,
)
from tests.rigs.slots import SECONDS, echoes
from tests.rigs.waiting import eventually

EVERYTHING = Egress(allow=["0.0.0.0/0"])


def test_ranges_are_allowed_and_denied(node):
    guest = node.guest()
    for egress, expected in [
        ("closed", []),
        ("open", [WEB, OTHER]),
        (Egress(allow=[WEB]), [WEB]),
        (Egress(deny=[WEB]), [OTHER]),
        (Egress(allow=[OTHER], deny=[f"{WEB}/31"]), [OTHER]),
        (Egress(deny=[WEB], default="closed"), []),
    ]:
        guest.set_egress(egress)
        assert [at for at in (WEB, OTHER) if guest.reaches(at)] == expected, egress


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_a_change_cuts_the_connections_that_it_forbids_and_no_others(node, kind):
    guest, neighbour = node.guest(), node.guest()
    kept, cut = guest.connect(WEB, kind=kind), guest.connect(OTHER, kind=kind)
    neighbours = neighbour.connect(OTHER, kind=kind)
    assert list(map(echoes, (kept, cut, neighbours))) == [True, True, True]
    guest.set_egress(Egress(deny=[OTHER]))
    assert list(map(echoes, (kept, cut, neighbours))) == [True, False, True]


def test_a_forbidden_peer_can_no_longer_send_to_the_guest(node, internet):
    guest = node.guest()
    port = guest.open_socket(socket.SOCK_DGRAM)
    with internet.namespace.entered():
        peers = {at: socket.socket(type=socket.SOCK_DGRAM) for at in (OTHER, WEB)}
    with peers[OTHER], peers[WEB]:
        for at, peer in peers.items():
            peer.settimeout(SECONDS)
            peer.bind((at, 9))
            port.sendto(b"hello", (at, 9))
            peer.connect(peer.recvfrom(16)[1])
        guest.set_egress(Egress(deny=[OTHER]))
        for at, peer in peers.items():
            peer.send(at.encode())
        assert port.recv(16) == WEB.encode()


def test_the_host_and_private_ranges_are_closed_unless_the_operator_opens_them(start_node):
    guest = start_node().guest(EVERYTHING)
    own_link = str(guest.pair.host)
    assert guest.reaches(WEB)
    assert not any(map(guest.reaches, (HOST, PRIVATE_HOST, own_link, GATEWAY, PRIVATE)))

    opened = start_node("opened", network={"open_ranges": [HOST, PRIVATE_HOST, PRIVATE]})
    guest = opened.guest()
    assert all(map(guest.reaches, (HOST, PRIVATE_HOST, PRIVATE)))
    assert not guest.reaches(OTHER_PRIVATE)
    guest.set_egress("closed")
    assert not any(map(guest.reaches, (HOST, PRIVATE)))


def test_an_opened_range_with_ports_opens_no_others(start_node):
    ranges = [f"{PRIVATE}:{ECHO_PORT}", f"{OTHER_PRIVATE}:70-90"]
    ranges += f"{HOST}:80", f"{PRIVATE_HOST}:81"
    guest = start_node(network={"open_ranges": ranges}).guest()
    assert [guest.reaches(at) for at in (OTHER_PRIVATE, HOST)] == [True, True]
    assert [guest.reaches(at) for at in (PRIVATE, PRIVATE_HOST)] == [False, False]
    assert echoes(guest.connect(PRIVATE))
    assert echoes(guest.connect(PRIVATE, kind=socket.SOCK_DGRAM))
    assert not echoes(guest.connect(OTHER_PRIVATE, kind=socket.SOCK_DGRAM))
    assert guest.resolve("private.test") == [PRIVATE]
    guest.set_egress("closed")
    assert not guest.reaches(OTHER_PRIVATE)


@pytest.mark.parametrize(
    "settings",
    [
        {"redis_url": f"redis://:secret@{SERVICE}:6379/0"},
        {"storage": {"overlaybd": {"s3": {"bucket": "b", "endpoint": f"http://{SERVICE}"}}}},
        {"node": {"advertise": SERVICE}},
        {"network": {"closed_ranges": [SERVICE, "198.0.0.0/8"]}},  # which has special ones in it
    ],
)
def test_the_fleets_services_are_closed_though_public(start_node, settings):
    guest = start_node(**settings).guest(EVERYTHING)
    assert (guest.reaches(WEB), guest.reaches(SERVICE)) == (True, False)
    network = settings.get("network", {}) | {"open_ranges": [SERVICE]}
    opened = start_node("opened", **settings | {"network": network})
    assert opened.guest().reaches(SERVICE)


def test_special_ranges_are_refused_before_any_allowance(node):
    """By reading the rules, since these are not addresses to send anything to."""
    with node.guest(EVERYTHING).in_slot():
        listing = json.loads(sh("nft --json list chain inet aenv outbound"))["nftables"]
        if_closed = sh("nft list chain inet aenv outbound_closed")
    _guests, closed, allowed, _ = (entry["rule"]["expr"] for entry in listing if "rule" in entry)
    assert closed[1:] == [{"jump": {"target": "outbound_closed"}}]
    assert allowed[1:] == [{"return": None}]
    assert if_closed.split("{")[-1].split() == ["goto", "refuse", "}", "}"]
    spans = []
    for element in closed[0]["match"]["right"]["set"]:
        if "prefix" in element:
            spans.append(IPv4Network("{addr}/{len}".format(**element["prefix"])))
        else:
            spans.append(IPv4Network(element))
    for special in (
        *("169.254.169.254", "168.63.129.16", "100.64.0.0/10", "0.0.0.0/8", "127.0.0.0/8"),
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "224.0.0.0/4", "240.0.0.0/4"),
    ):
        assert any(map(IPv4Network(special).subnet_of, spans)), special


def test_other_guests_are_closed_whatever_is_opened(start_node):
    everything = {"open_ranges": ["0.0.0.0/0"]}
    node = start_node(network=everything)
    elsewhere = start_node("elsewhere", network=everything | {"address_range": "10.99.0.0/24"})
    guest = node.guest(EVERYTHING)
    assert guest.reaches(PRIVATE)
    for victim in (node.guest(), elsewhere.guest()):
        victim.sh("ip link set lo up")
        listener = victim.open_socket()
        listener.bind(("", 80))
        listener.listen()
        victim.connect(GUEST, 80)
        assert not guest.reaches(str(victim.pair.slot))
    assert not guest.reaches(str(guest.pair.host))


def test_a_flush_of_the_hosts_rules_opens_nothing(start_node, monkeypatch):
    monkeypatch.setattr(host_watch, "WATCH_SECONDS", 3600)
    guest = start_node().guest(Egress(deny=[OTHER]))
    sh("nft flush ruleset")
    sh("nft 'add table t; add chain t c { type nat hook postrouting priority 0; masquerade; }'")
    assert guest.reaches(WEB)
    assert not any(map(guest.reaches, (OTHER, HOST, PRIVATE, str(guest.pair.host))))


def test_an_address_that_the_host_gains_is_closed_at_once_and_then_in_the_slot(
    start_node, monkeypatch
):
    monkeypatch.setattr(host_watch, "WATCH_SECONDS", 0.2)
    gained = "192.31.196.2"
    guest = start_node().guest()
    sh(f"ip address add {gained}/24 dev outside")
    assert not guest.reaches(gained)
    with guest.in_slot():
        eventually(lambda: f"-{gained}" in sh("nft list ruleset"))
    assert start_node("opened", network={"open_ranges": [gained]}).guest().reaches(gained)


def test_a_spoofed_source_goes_nowhere(node, internet):
    guest = node.guest()
    for source in ("192.0.0.3", str(guest.pair.slot), OTHER):
        guest.sh(f"ip address add {source}/32 dev eth0")
        port = guest.open_socket(socket.SOCK_DGRAM)
        port.bind((source, 0))
        port.sendto(b"spoofed", (WEB, ECHO_PORT))
    assert echoes(guest.connect(WEB, kind=socket.SOCK_DGRAM), b"honest")
    assert internet.datagrams == [b"honest"]


def test_fragments_are_judged_whole(node, internet):
    guest, large = node.guest(Egress(allow=[WEB])), bytes(5000)
    assert not echoes(guest.connect(OTHER, kind=socket.SOCK_DGRAM), large + b"forbidden")
    assert echoes(guest.connect(WEB, kind=socket.SOCK_DGRAM), large)
    assert internet.datagrams == [large]


def test_only_tcp_udp_and_ping_leave_and_without_ip_options(node, internet):
    guest, experimental = node.guest(), 253
    with internet.namespace.entered():
        listener = socket.socket(type=socket.SOCK_RAW, proto=experimental)
    with listener, socket.socket(type=socket.SOCK_RAW, proto=experimental) as from_the_host:
        guest.open_socket(socket.SOCK_RAW, experimental).sendto(b"guest", (WEB, 0))
        with_options = guest.connect(WEB, kind=socket.SOCK_DGRAM)
        with_options.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, b"\1\1\1\1")
        with_options.send(b"options")
        assert echoes(guest.connect(WEB, kind=socket.SOCK_DGRAM), b"plain")
        from_the_host.sendto(b"host", (WEB, 0))
        listener.settimeout(SECONDS)
        assert listener.recv(64).endswith(b"host")
    assert internet.datagrams == [b"plain"]

    ping = guest.open_socket(socket.SOCK_RAW, socket.IPPROTO_ICMP)
    ping.sendto(struct.pack("!BBHI", 8, 0, 0xF7FF, 0), (WEB, 0))
    assert ping.recvfrom(64)[1][0] == WEB


def test_ipv6_goes_nowhere(node):
    guest = node.guest()
    guest.sh("ip address add fd00::2/64 dev eth0 nodad")
    guest.sh("ip neighbour add fd00::1 lladdr 06:00:00:00:00:01 dev eth0")
    with guest.in_slot():
        assert not sh("ip -6 address")
        # Even with IPv6 turned back on, which lets a listener be there at all.
        sh("echo 0 > /proc/sys/net/ipv6/conf/tap0/disable_ipv6")
        sh("ip address add fd00::1/64 dev tap0 nodad")
        with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as listener:
            listener.settimeout(SECONDS)
            listener.bind(("fd00::1", 53))
            port = guest.open_socket(socket.SOCK_DGRAM, family=socket.AF_INET6)
            port.sendto(b"with rules", ("fd00::1", 53))
            assert guest.reaches(WEB)
            sh("nft flush ruleset")
            port.sendto(b"without", ("fd00::1", 53))
            assert listener.recv(16) == b"without"
    assert not sh(f"ip -6 address show dev {guest.pair.link}")


def test_a_process_in_the_slot_has_no_way_out_of_its_own(node, internet):
    """That is where the VMM is."""
    guest = node.guest()
    with guest.in_slot(), socket.socket(type=socket.SOCK_DGRAM) as port:
        with pytest.raises(PermissionError):
            port.sendto(b"vmm", (WEB, ECHO_PORT))
        assert echoes(guest.connect(WEB, kind=socket.SOCK_DGRAM), b"guest")
    assert internet.datagrams == [b"guest"]


def test_connections_are_limited_for_each_guest(start_node):
    node = start_node(network={"max_connections": 3})
    guest = node.guest()
    held = [guest.connect(WEB) for _ in range(3)]
    guest.set_egress(Egress(allow=[WEB]))
    assert not guest.reaches(WEB)
    assert all(map(echoes, held))
    assert node.guest().reaches(WEB)


@pytest.mark.parametrize("leaving", [True, False])
def test_the_rate_is_limited(start_node, internet, leaving):
    """A flood that overflows a slow queue would fit into the receiver's buffer."""

    def arrivals(guest):
        near = guest.open_socket(socket.SOCK_DGRAM)
        with internet.namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as far:
            far.settimeout(SECONDS)
            far.bind((WEB, 9))
            near.connect((WEB, 9))
            near.send(b"hello")
            far.connect(far.recvfrom(16)[1])
            sender, receiver = (near, far) if leaving else (far, near)
            receiver.setsockopt(socket.SOL_SOCKET, 33, 8 << 20)  # SO_RCVBUFFORCE
            sender.setsockopt(socket.SOL_SOCKET, 32, 8 << 20)  # SO_SNDBUFFORCE
            for _ in range(400):
                sender.send(bytes(1400))
            count = 0
            while len(receiver.recv(1400)) > 1:
                count += 1
                sender.send(b".")
            return count

    assert arrivals(start_node().guest()) == 400
    limited = start_node("limited", limits={"network_mb_per_second": 0.125}).guest()
    assert 0 < arrivals(limited) < 400
    with limited.in_slot():
        queues = json.loads(sh("tc -json qdisc"))
    assert [q["options"]["rate"] for q in queues if q["kind"] == "tbf"] == [2**17] * 2
