"""Large transfers work where the path is narrower than a guest's link, and no ICMP says so."""

from contextlib import ExitStack

import pytest

from tests.rigs import proxies, slots
from tests.rigs.internet import WEB, sh
from tests.rigs.networked import sealed_host

PATHS = {
    "GCE": (1460, True, {}),
    "a container that does not know its host's": (1410, False, {}),
    "a distant hop": (1280, False, {}),
    "a distant hop below the default": (1100, False, {"mtu": 1100}),
    "WireGuard, below the setting": (1420, True, {"mtu": 1500}),
}


@pytest.mark.parametrize("direction", ["downloads", "uploads"])
@pytest.mark.parametrize(("mtu", "on_the_host", "network"), PATHS.values(), ids=PATHS)
def test_a_narrow_path(start_node, internet, mtu, on_the_host, network, direction):
    internet.narrow(mtu, on_the_host=on_the_host)
    assert getattr(start_node(network=network).guest(), direction)(WEB)


@pytest.mark.parametrize("direction", ["downloads", "uploads"])
def test_without_the_nodes_rules_such_a_path_stalls(node, internet, monkeypatch, direction):
    internet.narrow(1420, on_the_host=True)
    guest = node.guest()
    table = sh("nft list tables | grep aenv").split()[-1]
    sh(f"nft flush chain inet {table} segments")
    assert guest.reaches(WEB)
    monkeypatch.setattr(slots, "SECONDS", 0.5)
    with pytest.raises(TimeoutError):
        getattr(guest, direction)(WEB)


@pytest.mark.parametrize("program", ["tinyproxy", "squid"])  # a tunnel, and plain requests
def test_a_narrow_path_to_the_proxy(start_node, start_proxy, internet, program):
    start_proxy(program)
    internet.narrow(1410, on_the_host=False)
    guest = start_node(network={"proxy": proxies.URL}).guest()
    assert guest.downloads(WEB) and guest.uploads(WEB)


def test_a_guest_moves_from_a_wide_path_to_a_narrow_one_and_back(start_node, tmp_path):
    wide = start_node(network={"mtu": 1500})
    guest = wide.guest()
    assert guest.downloads(WEB) and guest.uploads(WEB)
    with sealed_host() as elsewhere, ExitStack() as undo:
        elsewhere.narrow(1300, on_the_host=True)
        guest.move_to(slots.Node(tmp_path / "narrow", undo))
        assert guest.downloads(WEB) and guest.uploads(WEB)
        guest.move_to(wide)
    assert guest.downloads(WEB) and guest.uploads(WEB)
