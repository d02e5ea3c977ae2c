"""What `aenv doctor` and a node's start say of a host's network, and whether the remedies work."""

import re

import pytest

from aenv_broker.settings import Settings
from aenv_workers.network import path_mtu
from aenv_workers.network.gaps import network_gaps
from tests.rigs import proxies
from tests.rigs.internet import NAMESERVER, OTHER, WEB, sh
from tests.rigs.networked import host_state
from tests.rigs.waiting import eventually

TABLE = "nft 'add table inet {0}; add chain inet {0} c {{ type filter hook {1} priority 0; {2} }}'"
FIREWALLS = {
    "iptables": ("iptables-nft -P FORWARD DROP", "iptables-nft drops"),
    "legacy iptables": ("iptables-legacy -P FORWARD DROP", "iptables-legacy drops"),
    "nftables": (TABLE.format("mine", "forward", "policy drop;"), "inet mine c drops"),
    "a CNI's chain": (
        """
        iptables-nft -N CNI-FORWARD
        iptables-nft -A CNI-FORWARD ! -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j DROP
        iptables-nft -A FORWARD -m comment --comment 'pod traffic' -j CNI-FORWARD
        """,
        "sends them to CNI-FORWARD",
    ),
    "a CNI's table": (
        TABLE.format("cni", "forward", "") + "; nft add rule inet cni c drop",
        "inet cni c sees them",
    ),
}


@pytest.fixture(autouse=True)
def routed(internet, monkeypatch):
    sh(f"ip route add default via {OTHER}; echo 1 > /proc/sys/net/ipv4/ip_forward")
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def gaps(**network):
    return network_gaps(Settings(network={"nameservers": [NAMESERVER]} | network))


@pytest.mark.parametrize("forwarding", [0, 1])
def test_a_sound_host_under_dockers_rules_has_none_and_is_left_as_it_was(internet, forwarding):
    sh(f"""
        echo {forwarding} > /proc/sys/net/ipv4/ip_forward
        iptables-nft -P FORWARD DROP
        iptables-nft -N DOCKER-USER
        iptables-nft -A FORWARD -j DOCKER-USER
    """)
    with internet.namespace.entered():
        sh(TABLE.format("seen", "prerouting", ""))
        sh(f"nft add rule inet seen c ip daddr {{ {NAMESERVER}, {OTHER} }} accept")
        sh("nft add rule inet seen c meta nfproto ipv4 iifname inside counter")
    before = host_state()
    assert gaps() == []
    assert (host_state(), sh("cat /proc/sys/net/ipv4/ip_forward")) == (before, f"{forwarding}\n")
    with internet.namespace.entered():
        assert "packets 0 " in sh("nft list table inet seen")


@pytest.mark.parametrize(("block", "named"), FIREWALLS.values(), ids=FIREWALLS)
def test_a_firewall_is_named_with_a_remedy_that_works(node, block, named):
    sh(block)
    (gap,) = gaps()
    assert named in gap
    sh(gap.split("`")[1])
    assert gaps() == []
    assert node.guest().reaches(WEB)


@pytest.mark.parametrize("forwarding", [0, 1])
def test_firewalld_is_named(forwarding):
    sh(TABLE.format("firewalld", "forward", "") + "; nft add rule inet firewalld c reject")
    sh(f"echo {forwarding} > /proc/sys/net/ipv4/ip_forward")
    (gap,) = gaps()
    assert "firewall-cmd" in gap
    sh("nft insert rule inet firewalld c iifname '\"aenv*\"' accept")
    assert gaps() == []


def test_a_missing_route_and_nameserver_are_named(internet):
    sh("ip route delete default")
    internet.names_fail = True
    silent, unrouted = gaps()
    assert ("network.nameservers" in silent, "no default route" in unrouted) == (True, True)


def test_a_proxy_that_only_the_host_uses_is_named(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxies.URL)
    (gap,) = gaps()
    assert ("network.proxy" in gap, proxies.PASSWORD in gap) == (True, False)


@pytest.mark.long
def test_a_narrow_path_is_measured_and_the_remedy_works(internet, start_node, monkeypatch, caplog):
    monkeypatch.setattr(path_mtu, "_SECONDS", 0.1)
    internet.narrow(1200, on_the_host=False)
    start_node("unmended")
    eventually(lambda: "set network.mtu" in caplog.text)
    (gap,) = gaps()
    mtu = int(re.search(r"set network\.mtu to (\d+)", gap)[1])
    assert 1190 < mtu <= 1200
    assert gaps(mtu=mtu) == []
    assert start_node(network={"mtu": mtu}).guest().downloads(WEB)
    sh("ip link set outside mtu 1200")
    assert gaps() == []


@pytest.mark.long
@pytest.mark.parametrize(
    ("rules", "named"), [("", "port 80"), ("http_access deny all", "does not know")]
)
def test_what_a_proxy_refuses_is_named(start_proxy, rules, named):
    sh("ip route delete default; iptables-nft -P FORWARD DROP")  # neither matters
    start_proxy("squid", rules)
    (gap,) = gaps(proxy=proxies.URL)
    assert named in gap


@pytest.mark.long
def test_squid_has_no_gap_once_it_tunnels_to_port_80(start_proxy):
    start_proxy("squid", "acl SSL_ports port 80")
    assert gaps(proxy=proxies.URL) == []


def test_a_proxy_needs_a_password_and_public_names(start_proxy, internet):
    proxy = start_proxy("tinyproxy")
    assert gaps(proxy=proxies.URL) == []
    assert "password" in gaps(proxy=proxies.URL.partition("@")[2])[0]
    internet.knows_the_root = False
    (gap,) = gaps(proxy=proxies.URL)
    assert "network.proxy_nameserver" in gap
    proxy.stop()
    assert "cannot be reached" in gaps(proxy=proxies.URL)[0]
