"""A node finds out that its guests have no way out, whatever the cause."""

import os
import time
from contextlib import ExitStack

import pytest

from aenv_client import Egress
from aenv_client.errors import NoNetwork
from aenv_workers.network import host, host_watch
from tests.rigs.internet import OTHER, WEB, sh
from tests.rigs.slots import Node
from tests.rigs.waiting import eventually

OPEN, CLOSED = Egress(default="open"), Egress(default="closed")
CHAIN = "nft 'add table inet mine; add chain inet mine c { type filter hook %s priority 0; }'"
BLOCKS = {
    "policy": ("iptables-nft -P FORWARD DROP", "iptables-nft -P FORWARD ACCEPT"),
    "legacy": ("iptables-legacy -A FORWARD -j REJECT", "iptables-legacy -F"),
    "by link": ("iptables-nft -A FORWARD -i aenv+ -j DROP", "iptables-nft -F"),
    "by source": ("iptables-nft -A FORWARD -s 10.0.0.0/8 -j DROP", "iptables-nft -F"),
    "by port": (
        "iptables-nft -A FORWARD -p tcp -m multiport --dports 80,443 -j DROP",
        "iptables-nft -F",
    ),
    "nft rule": (
        CHAIN % "forward" + "; nft add rule inet mine c drop",
        "nft flush table inet mine",
    ),
    "early hook": (
        CHAIN % "prerouting" + "; nft add rule inet mine c iifname '\"aenv*\"' drop",
        "nft flush table inet mine",
    ),
}


def examine(node):
    node.run(node.networks.require_unbroken(time.monotonic()))


@pytest.mark.parametrize(("block", "mend"), BLOCKS.values(), ids=BLOCKS)
def test_a_firewall_that_comes_and_goes_is_noticed(start_node, monkeypatch, block, mend):
    monkeypatch.setattr(host_watch, "WATCH_SECONDS", 0.1)
    node, began = start_node(), time.monotonic()
    way_out = node.networks.way_out
    assert way_out.grant(None) == OPEN

    sh(block)
    eventually(lambda: way_out.fault)
    for policy in (None, OPEN, Egress(default="node"), Egress(allow=["web.test"])):
        with pytest.raises(NoNetwork, match="forward") as refusal:
            way_out.grant(policy)
    assert (refusal.value.blame, refusal.value.retryable) == ("infrastructure", True)
    assert way_out.grant(CLOSED) == CLOSED

    sh(mend)
    eventually(lambda: not way_out.fault)
    examine(node)
    with pytest.raises(NoNetwork, match="for a time"):
        node.run(node.networks.require_unbroken(began))


@pytest.mark.parametrize("rule", ["-o outside", "-s 10.213.0.0/16", "-i aenv+"])
@pytest.mark.parametrize("rp_filter", [0, 1])
def test_a_strict_firewall_that_lets_guests_pass_is_no_fault(start_node, rule, rp_filter):
    sh(f"""
        echo {rp_filter} > /proc/sys/net/ipv4/conf/all/rp_filter
        iptables-nft -P FORWARD DROP
        iptables-nft -A FORWARD -m conntrack --ctstate INVALID -j DROP
        iptables-nft -A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT
        iptables-nft -A FORWARD {rule} -j ACCEPT
    """)
    node = start_node(network={"address_range": "10.213.0.0/30"})
    guests = node.guest(), node.guest()  # so one of them has the address that probes come from
    examine(node)
    assert all(guest.reaches(WEB) for guest in guests)


def test_probes_follow_the_default_route_and_never_leave(node, internet):
    with internet.namespace.entered():
        sh(CHAIN % "prerouting" + "; nft add rule inet mine c meta l4proto tcp counter")
    sh(f"ip route add default via {OTHER}")
    examine(node)
    with internet.namespace.entered():
        assert "packets 0 " in sh("nft list table inet mine")
    sh("iptables-nft -A FORWARD ! -d 10.0.0.0/8 -j DROP")
    with pytest.raises(NoNetwork):
        examine(node)


@pytest.mark.parametrize("harm", ["nft flush ruleset", "echo 0 > /proc/sys/net/ipv4/ip_forward"])
def test_an_outage_that_the_node_mends_is_still_told(node, harm):
    sh(harm)
    with pytest.raises(NoNetwork, match="for a time"):
        examine(node)
    examine(node)
    assert node.guest().reaches(WEB)


def test_nameservers_that_fail_are_a_fault(node, internet):
    internet.names_fail = True
    with pytest.raises(NoNetwork, match="no nameserver answers"):
        examine(node)
    with pytest.raises(NoNetwork):
        node.networks.way_out.grant(None)


def test_a_worker_that_starts_during_an_outage_still_refuses(internet, tmp_path):
    with ExitStack() as undo:
        Node(tmp_path, undo)
    internet.names_fail = True
    with ExitStack() as undo, pytest.raises(NoNetwork):
        Node(tmp_path, undo).networks.way_out.grant(None)


@pytest.mark.parametrize("lack", ["root", "nft", "nameserver", "range"])
def test_a_host_that_never_had_a_network_runs_only_what_asks_for_none(
    start_node, internet, monkeypatch, lack
):
    if lack == "root":
        monkeypatch.setattr(os, "geteuid", lambda: 1000)
    if lack == "nft":
        monkeypatch.setattr(host, "find_program", lambda _: None)
    internet.names_fail = lack == "nameserver"
    network = {"address_range": "10.77.0.0/16"} if lack == "range" else {}
    way_out = start_node(network=network).networks.way_out
    assert way_out.grant(None) == CLOSED
    for asked in (OPEN, Egress(default="node")):
        with pytest.raises(NoNetwork, match=lack):
            way_out.grant(asked)


def test_a_node_whose_networks_are_off_refuses_nothing(start_node):
    node = start_node(network={"enabled": False})
    examine(node)
    assert node.networks.way_out.grant(None) == node.networks.way_out.grant(OPEN) == OPEN
