"""The pool, a slot's life, and sharing a host."""

import asyncio
import os
import socket
import subprocess
from contextlib import ExitStack, suppress

import pytest
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple, NFCTSocket

from aenv_broker.egress import Egress
from aenv_broker.errors import NoCapacity
from aenv_workers.network import host, host_watch
from aenv_workers.network.gaps import network_gaps
from tests.rigs.internet import OTHER, WEB, sh
from tests.rigs.networked import host_state, namespaces_held_by, slot_links
from tests.rigs.slots import echoes
from tests.rigs.waiting import eventually

ONE_SLOT_EACH = {"address_range": "10.99.0.0/30"}


def tracked(address):
    with NFCTSocket() as table:
        return len(list(table.dump(tuple_orig=NFCTAttrTuple(saddr=str(address)))))


@pytest.mark.parametrize("default", ["open", "closed"])
def test_the_pool_is_kept_full_of_slots_with_the_default_policy(start_node, monkeypatch, default):
    node = start_node(network={"pool_size": 2, "default_egress": default})
    eventually(lambda: len(node.networks._pool) == 2)
    warm = slot_links()
    with monkeypatch.context() as patch:
        patch.setattr("aenv_workers.network.gate.apply_rules", pytest.fail)
        slot = node.run(node.networks.acquire(Egress(default=default)))
    other = node.guest("closed" if default == "open" else "open")
    assert other.pair.link in warm
    assert other.reaches(WEB) == (default == "closed")
    eventually(lambda: len(slot_links()) == 4)
    node.run(slot.release())


def test_nodes_share_a_range_and_running_out_is_retryable(start_node):
    first, second = (start_node(name, network=ONE_SLOT_EACH) for name in "ab")
    leaving, staying = first.guest(), second.guest()
    assert leaving.reaches(WEB) and staying.reaches(WEB)
    with pytest.raises(NoCapacity, match=r"network\.address_range") as refusal:
        second.guest()
    assert refusal.value.retryable
    leaving.delete()
    assert second.guest().reaches(WEB)


def test_nothing_of_a_deleted_guest_is_left_for_the_next(start_node):
    node = start_node(network=ONE_SLOT_EACH)
    neighbour, first = node.guest(), node.guest(Egress(allow=["web.test"]))
    pair, kept = first.pair, neighbour.connect(WEB)
    assert echoes(first.connect(*first.resolve("web.test")))
    assert echoes(first.connect(WEB, kind=socket.SOCK_DGRAM))
    first.open_socket(socket.SOCK_RAW, socket.IPPROTO_ICMP).sendto(
        b"\x08\0\xf7\xff\0\0\0\0", (WEB, 0)
    )
    eventually(lambda: tracked(pair.slot) == 3)
    first.delete()

    second = node.guest(Egress(allow=["web.test"]))
    assert (second.pair, tracked(pair.slot)) == (pair, 0)
    assert not second.reaches(WEB)
    assert second.reaches(*second.resolve("web.test"))
    assert echoes(kept)


def test_a_slot_is_used_again_only_if_its_guest_sent_nothing_and_its_vmm_has_gone(start_node):
    node = start_node(network={"pool_size": 1})

    def is_kept(slot, **facts):
        (parts,) = (each for each in node.networks._all if each.namespace.path == slot.namespace)
        node.run(slot.release(**facts))
        return parts in node.networks._all

    assert is_kept(node.run(node.networks.acquire(Egress())), is_vacant=True)
    assert not is_kept(node.run(node.networks.acquire(Egress())))
    talker = node.guest(Egress(allow=["web.test"]))
    assert talker.resolve("web.test") == [WEB]
    talker.unplug()
    assert not is_kept(talker.slot, is_vacant=True)


def test_a_slot_that_is_used_again_has_its_new_guests_policy(start_node):
    node = start_node(network={"pool_size": 1, "default_egress": "closed", **ONE_SLOT_EACH})
    opened = [node.run(node.networks.acquire(Egress(default="open")))]
    eventually(lambda: node.networks._pool)
    opened.append(node.run(node.networks.acquire(Egress(default="open"))))
    for slot in opened:
        node.run(slot.release(is_vacant=True))
    assert not node.guest("closed").reaches(WEB)


def test_a_stopped_node_leaves_nothing_even_of_cancelled_work(start_node):
    before = host_state(), namespaces_held_by(os.getpid())
    node = start_node(network={"pool_size": 2})
    node.guest().delete()

    async def give_up():
        acquiring = [asyncio.create_task(node.networks.acquire(Egress())) for _ in range(8)]
        await asyncio.sleep(0.005)
        for task in acquiring:
            task.cancel()
        for task in acquiring:
            with suppress(asyncio.CancelledError):
                await (await task).release()

    node.run(give_up())
    node.stop()
    assert (host_state(), namespaces_held_by(os.getpid())) == before
    assert set(node.layout.folder.iterdir()) <= {node.layout.networked_file}


def test_a_new_worker_adopts_what_runs_and_clears_the_rest(start_node):
    old = start_node()
    guest, orphan = old.guest(Egress(allow=["web.test"])), old.guest()
    connection, orphans = guest.connect(*guest.resolve("web.test")), orphan.pair
    assert echoes(orphan.connect(WEB))
    with ExitStack() as undo:
        with guest.in_slot():
            vmm = undo.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        old.stop()
        start_node(adopting=[(guest, vmm.pid)])
    assert (slot_links(), tracked(orphans.slot)) == ({guest.pair.link}, 0)
    assert echoes(connection)
    assert guest.resolve("web.test") == [WEB]
    assert (guest.reaches(WEB), guest.reaches(OTHER)) == (True, False)


def test_a_sweep_removes_one_nodes_things_and_no_others(start_node):
    survivor = start_node("survivor").guest()
    before = host_state()
    crashed = start_node()
    crashed.guest()
    crashed.stop()
    assert host_state() != before
    for _ in range(2):
        host.sweep(crashed.layout)
        assert host_state() == before
    assert survivor.reaches(WEB)


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        ({"enabled": False}, "network.enabled"),
        ({"address_range": "10.77.0.0/16"}, "route to 10.77.0.0/24 on outside"),
    ],
)
def test_without_a_way_out_the_host_is_untouched_and_guests_are_refused(
    start_node, internet, network, reason
):
    sh("echo 0 > /proc/sys/net/ipv4/ip_forward")
    before = host_state()
    node = start_node(network=network)
    guest = node.guest()
    assert node.networks.provides_nic
    assert reason in network_gaps(node.settings)[0]
    assert not any(guest.reaches(WEB) for _ in range(20))
    assert (guest.resolve("web.test"), internet.questions) == ([], [])
    assert (host_state(), sh("cat /proc/sys/net/ipv4/ip_forward")) == (before, "0\n")


def test_without_root_there_is_no_nic(start_node, monkeypatch):
    before = host_state()
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    node = start_node()
    assert not node.networks.provides_nic
    assert "root" in network_gaps(node.settings)[0]
    assert host_state() == before


def test_rules_that_were_flushed_are_put_back(start_node, monkeypatch):
    monkeypatch.setattr(host_watch, "WATCH_SECONDS", 0.1)
    guest = start_node().guest()
    sh("nft flush ruleset")
    eventually(lambda: "masquerade" in sh("nft list ruleset"))
    assert guest.reaches(WEB)


@pytest.mark.parametrize("iptables", ["iptables-nft", "iptables-legacy"])
def test_dockers_firewall_is_passed_and_the_operators_rules_in_it_apply(start_node, iptables):
    sh(f"""
        {iptables} -P FORWARD DROP
        {iptables} -N DOCKER-USER
        {iptables} -A FORWARD -j DOCKER-USER
        {iptables} -A DOCKER-USER -d {OTHER} -p tcp -j REJECT --reject-with tcp-reset
        {iptables} -A DOCKER-USER -j RETURN
    """)
    before = sh(f"{iptables} -S")
    node = start_node()
    guest = node.guest()
    assert (guest.reaches(WEB), guest.reaches(OTHER)) == (True, False)
    guest.delete()
    node.stop()
    assert sh(f"{iptables} -S") == before
