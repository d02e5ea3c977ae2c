"""Guests go out through the operator's proxy, within their policy, and learn nothing of it."""

import base64
import hashlib
import http.client
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from ipaddress import IPv4Address
from urllib.parse import quote

import pytest

from aenv_broker.egress import ProxyAddress
from aenv_broker.errors import ConfigError, NoNetwork
from aenv_broker.settings import load_settings
from aenv_client import Egress
from aenv_workers.network import relay, slot_rules
from aenv_workers.network.addresses import GATEWAY, RELAY_PORT, STAND_INS
from tests.rigs.internet import (
    ECHO_PORT,
    GREETING,
    HOST,
    LARGE,
    OTHER,
    OTHER_PRIVATE,
    PRIVATE,
    PRIVATE_HOST,
    SERVICE,
    WEB,
    sh,
)
from tests.rigs.networked import sealed_host
from tests.rigs.proxies import DNS_OVER_HTTPS, HTTPS_PORT, PASSWORD, PORT, URL, USER
from tests.rigs.slots import Node, echoes
from tests.rigs.waiting import eventually

TOKEN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
INSIDE = "a.inside.example"  # only the proxy can resolve it


@pytest.fixture
def behind(start_node):
    return lambda settings=None, **network: start_node(
        network={"proxy": URL} | network, **settings or {}
    )


def browse(guest, name, port=80, address=None):
    connection = http.client.HTTPConnection(name, port)
    connection.sock, connection.auto_open = (
        guest.connect(address or guest.resolve(name)[0], port),
        0,
    )
    return closing(connection)


def get(guest, name, port=80, address=None):
    with browse(guest, name, port, address) as connection:
        connection.request("GET", "/")
        response = connection.getresponse()
        return response.status, response.read()


def get_securely(guest, name, proxy):
    (proxy.site / "large").write_bytes(LARGE)
    tls = ssl.create_default_context(cafile=proxy.certificate)
    with browse(guest, name, HTTPS_PORT) as connection:
        connection.sock = tls.wrap_socket(connection.sock, server_hostname=name)
        connection.request("GET", "/large")
        return connection.getresponse().read() == LARGE


def exchange(guest, address, request, port=80):
    with guest.connect(address, port) as connection, connection.makefile("rb") as reply:
        connection.sendall(request.encode())
        return reply.read()


def is_refused(guest, address, port):
    try:
        guest.connect(address, port).close()
    except ConnectionRefusedError:
        return True
    return False


def examine(node, since=None):
    node.run(node.networks.require_unbroken(since or time.monotonic()))


def test_any_tcp_goes_through_and_nothing_goes_around(start_proxy, start_node, behind, internet):
    proxy = start_proxy("tinyproxy")
    sh("echo 0 > /proc/sys/net/ipv4/ip_forward")
    guest = behind().guest()
    assert sh("cat /proc/sys/net/ipv4/ip_forward") == "0\n"
    assert not start_node("direct").guest().reaches(WEB)

    assert get(guest, "web.test") == (200, GREETING)
    assert get_securely(guest, "web.test", proxy)
    assert guest.downloads(WEB) and guest.uploads(WEB)
    with ThreadPoolExecutor(16) as threads:
        connections = [guest.connect(WEB) for _ in range(32)]
        assert all(threads.map(echoes, connections))
    assert not echoes(guest.connect(WEB, kind=socket.SOCK_DGRAM))
    assert not internet.datagrams
    with pytest.raises(ConnectionResetError):
        guest.connect(WEB, 81).recv(1)  # where nothing listens


def test_a_policy_holds(start_proxy, behind, internet):
    start_proxy("tinyproxy")
    guest = behind().guest("closed")
    assert (guest.reaches(WEB), guest.resolve("web.test")) == (False, [])
    guest.set_egress(Egress(allow=["web.test"]))
    assert not guest.reaches(WEB)
    assert (guest.resolve("web.test"), guest.resolve("other.test")) == ([WEB], [])
    assert (guest.reaches(WEB), guest.reaches(OTHER)) == (True, False)
    guest.set_egress(Egress(allow=[OTHER]))
    assert (guest.reaches(WEB), guest.reaches(OTHER)) == (False, True)
    guest.set_egress(Egress(deny=[OTHER]))
    assert (guest.reaches(WEB), guest.reaches(OTHER)) == (True, False)
    assert [address for address, _ in internet.requests] == [WEB, OTHER, WEB]


def test_a_new_policy_cuts_what_it_forbids_in_both_directions(start_proxy, behind, internet):
    start_proxy("tinyproxy")
    guest = behind().guest()
    with internet.namespace.entered(), socket.create_server((WEB, 9)) as server:
        server.settimeout(20)
        listening, far = guest.connect(WEB, 9), server.accept()[0]
    kept, cut = guest.connect(OTHER), guest.connect(WEB)
    assert echoes(kept) and echoes(cut)
    guest.set_egress(Egress(deny=[WEB]))
    assert (echoes(kept), echoes(cut)) == (True, False)
    with far:
        far.settimeout(20)
        assert not echoes(far, b"too late")
    with pytest.raises(ConnectionResetError):
        listening.sendall(b"ping")
        listening.recv(100)


def test_it_leads_to_no_closed_address(start_proxy, behind, internet):
    start_proxy("tinyproxy")
    closed = HOST, PRIVATE_HOST, PRIVATE, OTHER_PRIVATE, SERVICE
    for address in closed:  # the proxy itself would go there
        page = sh(f"curl -fsS --noproxy '' --proxy {URL} http://{address}/")
        assert page == GREETING.decode()
    internet.requests.clear()

    node = behind({"redis_url": f"redis://:password@{SERVICE}:6379"})
    guest, other = node.guest(Egress(allow=["0.0.0.0/0", "*.test"])), node.guest()
    assert not any(map(guest.reaches, (*closed, str(other.pair.slot), str(guest.pair.host))))
    assert is_refused(guest, PRIVATE, PORT) and is_refused(guest, GATEWAY, RELAY_PORT)
    assert guest.resolve("private.test") == guest.resolve("host.test") == []
    assert get(guest, "rebound.web.test") == (200, GREETING)
    assert [address for address, _ in internet.requests] == [WEB]


def test_opened_ranges_are_reached_directly_but_never_the_proxy(start_proxy, behind):
    proxy = start_proxy("tinyproxy")
    guest = behind(open_ranges=[PRIVATE]).guest()
    assert is_refused(guest, PRIVATE, PORT)
    proxy.stop()
    assert guest.reaches(PRIVATE) and echoes(guest.connect(PRIVATE, kind=socket.SOCK_DGRAM))
    guest.set_egress("closed")
    assert not guest.reaches(PRIVATE)


def test_a_guest_moves_to_a_node_without_a_proxy_and_back(start_proxy, behind, tmp_path):
    start_proxy("tinyproxy")
    guest = (node := behind()).guest(Egress(allow=["web.test"]))
    assert echoes(held := guest.connect(guest.resolve("web.test")[0]))
    with sealed_host(), ExitStack() as undo:
        guest.move_to(Node(tmp_path / "direct", undo))
        assert get(guest, "web.test") == (200, GREETING)
        assert not echoes(held)
        assert echoes(held := guest.connect(WEB))
        guest.move_to(node)
    assert get(guest, "web.test") == (200, GREETING)
    assert not echoes(held)


def test_squid_carries_https_and_the_plain_http_that_is_safe(start_proxy, behind, internet):
    proxy = start_proxy("squid")
    guest = behind(proxy_names=["other.test"]).guest()
    assert get_securely(guest, "web.test", proxy)
    assert guest.resolve("rebound.web.test") == [WEB]
    status, why = get(guest, "rebound.web.test")
    assert (status, b"network.proxy_names" in why, internet.requests) == (502, True, [])

    for name, address in ((WEB, WEB), ("deb.debian.org", None), ("other.test", None)):
        assert get(guest, name, address=address) == (200, GREETING)
        assert internet.requests[-1][1]["Host"] == name
    with browse(guest, "other.test") as connection:
        connection.request("POST", "/", LARGE, {"Expect": "100-continue"})
        assert connection.getresponse().read().decode() == hashlib.sha256(LARGE).hexdigest()
        connection.request("GET", "/large")
        assert connection.getresponse().read() == LARGE
    assert not any("Proxy-Authorization" in headers for _, headers in internet.requests)
    assert not echoes(guest.connect(WEB, ECHO_PORT), b"SSH-2.0-client\r\n")


def test_plain_http_cannot_name_another_host_or_learn_the_password(start_proxy, behind, internet):
    start_proxy("squid")
    guest = behind(proxy_names=["*.test"]).guest(Egress(allow=["web.test"]))
    assert guest.resolve("web.test") == [WEB]
    lengths = "Content-Length: 0\r\nTransfer-Encoding: chunked"
    for status, request in (
        (502, f"GET / HTTP/1.1\r\nHost: {PRIVATE}"),
        (502, "GET / HTTP/1.1\r\nHost: other.test"),
        (502, f"GET / HTTP/1.1\r\nHost: web.test@{PRIVATE}"),
        (400, f"GET http://{PRIVATE}/ HTTP/1.1\r\nHost: web.test"),
        (400, f"GET @{PRIVATE}/ HTTP/1.1\r\nHost: web.test"),
        (400, f"POST / HTTP/1.1\r\nHost: web.test\r\n{lengths}"),
        (405, f"CONNECT {PRIVATE}:443 HTTP/1.1\r\nHost: web.test"),
        (405, "TRACE / HTTP/1.1\r\nHost: web.test\r\nMax-Forwards: 0"),
    ):
        with guest.connect(WEB, 80) as connection:
            connection.sendall(f"{request}\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 %d" % status, request
    with guest.connect(WEB, 80) as connection:
        # Only one byte too many, as any that were left unread would reset the connection.
        connection.sendall(b"GET / HTTP/1.1\r\nHost: web.test\r\nLong: ".ljust(65_537, b"x"))
        assert connection.recv(12) == b"HTTP/1.1 431"
    assert not internet.requests

    first = "GET / HTTP/1.1\r\nHost: web.test:7\r\n\r\n"
    replies = exchange(guest, WEB, f"{first}GET http://{PRIVATE}/ HTTP/1.1\r\nHost: a\r\n\r\n")
    assert GREETING in replies and b"HTTP/1.1 400" in replies
    assert [address for address, _ in internet.requests] == [WEB]

    page = exchange(guest, WEB, "GET / HTTP/1.0\r\nHost: web.test\r\n\r\n", port=8080).decode()
    assert page.startswith("HTTP/1.1 503") and page.endswith("\r\n\r\n")
    assert not any(secret in page for secret in (TOKEN, quote(TOKEN), PASSWORD))


@pytest.mark.parametrize("nameserver", ["private", "dead"])
def test_a_proxy_that_allows_names_which_only_it_can_resolve(
    start_proxy, behind, internet, nameserver
):
    proxy = start_proxy("squid", "acl ok dstdomain -n .inside.example\nhttp_access deny !ok")
    internet.names_fail = nameserver == "dead"
    node = behind(proxy_names=["*.inside.example"])
    examine(node)
    guest = node.guest(Egress(allow=[INSIDE]))
    (address,) = guest.resolve(INSIDE)
    assert IPv4Address(address) in STAND_INS
    assert get_securely(guest, INSIDE, proxy) and get(guest, INSIDE) == (200, GREETING)
    assert guest.resolve("b.inside.example") == []
    for policy in ("closed", Egress(deny=[INSIDE]), Egress(deny=[WEB]), Egress(allow=[WEB])):
        guest.set_egress(policy)
        assert not guest.reaches(address)
    with pytest.raises(ConnectionResetError):
        node.guest().connect(address, 80).recv(1)  # it has not looked the name up


def test_a_trusted_name_opens_nothing_that_the_node_knows_to_be_closed(
    start_proxy, behind, monkeypatch
):
    start_proxy("tinyproxy")
    resolve = socket.getaddrinfo  # so that the test does not ask this machine's nameserver
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda at, *a, **k: [] if "example" in at else resolve(at, *a, **k)
    )
    s3 = {"bucket": "layers", "endpoint": "http://s3.inside.example"}
    storage = {"storage": {"overlaybd": {"s3": s3}}}
    guest = behind(storage, proxy_names=["*.inside.example", "*.test"]).guest()
    assert get(guest, INSIDE) == (200, GREETING)
    for name in ("s3.inside.example", "layers.s3.inside.example", "private.test", "host.test"):
        assert guest.resolve(name) == []


def test_names_come_through_the_proxy_by_https(start_proxy, behind, internet, monkeypatch):
    proxy = start_proxy("tinyproxy")
    internet.names_fail = True
    with pytest.raises(NoNetwork, match=r"no nameserver answers.*network\.proxy_nameserver"):
        examine(behind())
    with pytest.raises(NoNetwork, match="certificate"):
        examine(behind({"name": "wary"}, proxy_nameserver=DNS_OVER_HTTPS))
    monkeypatch.setenv("SSL_CERT_FILE", str(proxy.certificate))
    examine(node := behind({"name": "trusting"}, proxy_nameserver=DNS_OVER_HTTPS))
    guest = node.guest()
    assert get(guest, "other.test") == (200, GREETING)
    assert guest.resolve("private.test") == guest.resolve("unknown.test") == []


@pytest.mark.parametrize("program", ["tinyproxy", "squid"])
def test_a_wrong_password_is_a_fault_that_does_not_quote_it(start_proxy, behind, program, caplog):
    start_proxy(program)
    node = behind(proxy=URL.replace(PASSWORD, "mistyped"))
    with pytest.raises(NoNetwork, match=f"proxy {PRIVATE}:{PORT} wants another user") as refusal:
        node.networks.way_out.grant(None)
    assert "mistyped" not in f"{refusal.value} {caplog.text} {node.settings!r}"


def test_an_outage_that_a_guest_has_felt_is_a_fault(start_proxy, behind):
    proxy = start_proxy("tinyproxy")
    guest, began = (node := behind()).guest(), time.monotonic()
    proxy.stop()
    with pytest.raises(ConnectionResetError):
        guest.connect(WEB).recv(1)
    eventually(lambda: "cannot be reached" in (node.networks.way_out.fault or ""))
    proxy.start()
    node.networks.follow(node.run(node.watch.check()))
    assert guest.reaches(WEB)
    with pytest.raises(NoNetwork, match="for a time"):
        examine(node, began)


def test_connections_are_limited_and_come_free_again(start_proxy, behind, monkeypatch):
    start_proxy("tinyproxy")
    for module in (relay, slot_rules):
        monkeypatch.setattr(module, "MAX_RELAYED", 4)
    guest, other = (node := behind()).guest(), node.guest()
    held = [guest.connect(WEB) for _ in range(4)]
    assert all(map(echoes, held))
    assert (guest.reaches(WEB), other.reaches(WEB)) == (False, True)
    held.pop().close()
    eventually(lambda: guest.reaches(WEB))


@pytest.mark.long
@pytest.mark.parametrize("direction", ["downloads", "uploads"])
def test_the_limit_on_bandwidth_holds(start_proxy, behind, direction):
    start_proxy("tinyproxy")
    guest = behind({"limits": {"network_mb_per_second": 0.5}}).guest()
    began = time.monotonic()
    assert getattr(guest, direction)(WEB)
    assert time.monotonic() - began > 1.5  # a busy host can only make it longer


@pytest.mark.parametrize(
    ("url", "meant"),
    [
        ("http://Proxy.example:3128/", ("proxy.example", 3128, None)),
        ("proxy.example", ("proxy.example", 80, None)),
        ("http://me:p%2F@ss:@[fd00::1]:8080", ("fd00::1", 8080, b"me:p/@ss:")),
    ],
)
def test_a_proxys_url(url, meant):
    assert ProxyAddress.parse(url) == meant


@pytest.mark.parametrize(
    ("key", "value", "why"),
    [
        ("PROXY", "socks5://me:hidden@proxy:1080", "must be http://"),
        ("PROXY", "https://me:hidden@proxy", "must be http://"),
        ("PROXY", "http://me:hidden/@proxy", "%2F"),
        ("PROXY", "http://me:hidden@proxy:65536", "must be http://"),
        ("PROXY_NAMES", "[pypi.org]", "needs network.proxy"),
        ("PROXY_NAMES", "[10.0.0.1]", "must be a name"),
        ("PROXY_NAMES", "['*']", "must be"),
        ("PROXY_NAMESERVER", "http://dns.test/", "pattern"),
        ("MTU", "100", "576"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, key, value, why):
    (file := tmp_path / "agentenv.yaml").touch()
    with pytest.raises(ConfigError, match=f"network.{key.lower()}.*{why}") as error:
        load_settings(file, {f"AENV_NETWORK_{key}": value})
    assert "hidden" not in str(error.value)


def test_a_variable_may_give_the_proxy_that_the_file_needs(tmp_path):
    (file := tmp_path / "agentenv.yaml").write_text("network: {proxy_names: [web.test]}")
    network = load_settings(file, {"AENV_NETWORK_PROXY": "http://me:hidden@proxy"}).network
    assert (network.proxy, network.proxy_names) == ("http://me:hidden@proxy", ["web.test"])
