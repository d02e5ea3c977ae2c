"""Real guests, on a node that has a stand-in for the internet."""

import json
from contextlib import closing

import pytest

from aenv_client import Egress
from aenv_client.errors import BuildFailed, NoCapacity, NoNetwork
from aenv_workers.network.namespace import Namespace
from tests.rigs.internet import GREETING, OTHER, PACKAGE, WEB, sh
from tests.rigs.network_checks import (
    check_forks_and_policy,
    connection_stands,
    hold_connection,
    reached,
)
from tests.rigs.networked import namespaces_held_by, networked_node, slot_links
from tests.rigs.waiting import eventually


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    network = {"address_range": "10.99.0.0/26", "pool_size": 0}
    with networked_node("qemu", tmp_path_factory.mktemp("networked"), network=network) as target:
        yield target


@pytest.fixture
def fleet(target):
    yield target.fleet
    for killing in [box.kill() for box in target.fleet.sandboxes().get()]:
        killing.get()
    for snapshot in target.fleet.snapshots().get():
        snapshot.delete().get()
    (node,) = target.fleet.nodes().get()
    eventually(lambda: not slot_links() and not namespaces_held_by(node.pid))


def test_forks_fetch_at_once_and_keep_to_their_policy(target, fleet):
    check_forks_and_policy(target)


@pytest.mark.long
def test_pip_installs_from_an_allowed_index(fleet):
    box = fleet.create(egress=Egress(allow=["*.web.test"])).get()
    index = "--index-url http://pypi.web.test/simple --trusted-host pypi.web.test"
    install = f"pip install -q --disable-pip-version-check --no-compile {index} {PACKAGE}"
    done = box.exec(f"{install} && python -m {PACKAGE}", timeout=300).get()
    assert done.stdout == b"installed\n", done.stderr


def test_a_build_step_has_the_default_policy(fleet, tmp_path):
    fetch = r"exec 3<>/dev/tcp/web.test/80; printf 'GET / HTTP/1.0\r\n\r\n' >&3; cat <&3"
    step = json.dumps(["bash", "-c", f"{fetch}; exit 1"])  # failing spares the rest of a build
    (tmp_path / "Dockerfile").write_text(f"FROM base\nRUN {step}\n")
    with pytest.raises(BuildFailed, match=GREETING.decode()):
        fleet.build(tmp_path, name="fetched").get()


def test_a_build_step_whose_network_fails_is_neither_blamed_nor_kept(fleet, tmp_path):
    fetch = f"timeout 2 bash -c ': </dev/tcp/{WEB}/80'"
    until_cut = f"echo fetching; for try in $(seq 60); do {fetch} || break; done"
    (tmp_path / "Dockerfile").write_text(f"FROM base\nRUN {until_cut}\n")

    def block(text):
        if "fetching" in text.splitlines():
            with closing(Namespace(f"/proc/{node.pid}/ns/net")) as host, host.entered():
                sh("nft flush ruleset")

    (node,) = fleet.nodes().get()
    with pytest.raises(NoNetwork):
        fleet.build(tmp_path, name="unfetched", on_log=block).get()
    eventually(lambda: not fleet.nodes().get()[0].network_fault)


def test_connections_and_policy_outlast_a_snapshot_and_the_worker(target, fleet):
    box = fleet.create(egress=Egress(allow=["web.test"])).get()
    assert reached(box, "web.test") == ["web.test"]
    hold_connection(box)
    box.snapshot().get()
    assert connection_stands(box)

    target.restart_worker()
    assert connection_stands(box)
    assert reached(box, WEB, OTHER, "web.test") == [WEB, "web.test"]
    (child,) = box.fork(1).get()
    assert reached(child, "other.test", "web.test") == ["web.test"]


def test_a_guest_restored_into_a_deleted_ones_slot_answers_at_once(fleet):
    first = fleet.create().get()
    inner = "exec 3<>/dev/tcp/192.0.0.2/9; mkfifo /tmp/ask; exec 4<>/tmp/ask; cat <&4 >&3 &"
    echo = (
        "use IO::Socket::INET; $l = IO::Socket::INET->new(LocalPort => 9, Listen => 1); "
        "exit if fork; close STDOUT; close STDERR; $c = $l->accept; $line = <$c>; "
        "open F, '>/tmp/heard'; print F $line"
    )
    listening = first.exec(["perl", "-e", echo]).get()
    assert listening.exit_code == 0, listening.stderr
    first.exec(["bash", "-c", f"mkfifo /tmp/heard; exec >/dev/null 2>&1; {inner}"]).get()
    hold_connection(first)
    snapshot = first.snapshot().get()

    (link,) = slot_links()
    others = {f"aenv0a6300{n:02x}" for n in range(0, 64, 2)} - {link}
    sh("; ".join(f"ip tuntap add {name} mode tap" for name in others))
    try:
        with pytest.raises(NoCapacity, match="address_range"):
            first.fork(1, wait=0).get()
        first.kill().get()
        second = fleet.create(snapshot.id).get()
        assert slot_links() - others == {link}
        assert reached(second, "web.test") == ["web.test"]
        assert not connection_stands(second)
        assert second.exec("echo inside > /tmp/ask; cat /tmp/heard").get().stdout == b"inside\n"
    finally:
        sh("; ".join(f"ip link set {name} group 7" for name in others) + "; ip link del group 7")
