"""The port proxy, between real clients and a server in a real guest."""

import asyncio
import random
import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from aenv_tasks.recipes import INTERPRETER_VARIABLES
from tests.rigs.gateways import DOMAIN
from tests.rigs.waiting import eventually

PORT, CLOSED = 7300, 7301
SERVER = Path(__file__).with_name("guest_server.py").read_text()
TOKEN = "E2B-Traffic-Access-Token"


def start_server(fleet, sandbox):
    box = fleet.sandbox(sandbox.sandbox_id).get()
    server = box.spawn(["python3", "-S", "-c", SERVER, str(PORT)], timeout=None).get()
    assert next(iter(server.stream())).data == b"ready\n"
    return box, server


def to(sandbox, port=PORT, **more):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port), **more}


@pytest.fixture(scope="module")
def box(fleet, sandbox):
    box, server = start_server(fleet, sandbox)
    yield box
    server.kill().get()


@pytest.fixture
def guest(stack, sandbox, box):
    """A client that reaches the server by its host name."""
    host = {"Host": sandbox.get_host(PORT)}
    with httpx.Client(base_url=stack.api_url, headers=host, timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture
def dial(stack, sandbox, box):
    def dial(path="/socket", port=PORT, **options):
        url = stack.api_url.replace("http", "ws", 1) + path
        options = {"additional_headers": to(sandbox, port), "open_timeout": 300} | options
        return connect(url, proxy=None, max_size=None, ping_interval=None, **options)

    return dial


def seen(head):
    request, *lines = head.split("\r\n")
    return request, {name.lower(): value for name, value in (x.split(": ", 1) for x in lines)}


def noted(box, name):
    return eventually(lambda: box.exec(["cat", f"/tmp/proxy-{name}"]).get().stdout)[:-1]


def test_a_request_arrives_as_it_was_sent(guest, http, sandbox):
    target = "/a%2Fb/caf%C3%A9//c?x=%20&y=1+2&x"
    request, headers = seen(guest.request("PATCH", target, headers={"X-Mine": "1"}).text)
    assert request == f"PATCH {target} HTTP/1.1"
    assert headers["host"] == headers["x-forwarded-host"] == sandbox.get_host(PORT)
    assert (headers["x-mine"], headers["x-forwarded-proto"]) == ("1", "http")
    assert headers["x-forwarded-for"] == "127.0.0.1"
    for path in ("/health", "/files", "/v1/sandboxes"):  # which are the gateway's own, elsewhere
        assert seen(http.get(path, headers=to(sandbox)).text)[0] == f"GET {path} HTTP/1.1"


def test_our_credentials_stay_out_of_the_guest_and_its_own_go_in(guest, http, stack, sandbox):
    ours = {
        "X-API-Key": stack.api_key,
        "Authorization": f"bearer {stack.api_key}",
        "X-Access-Token": sandbox._envd_access_token,
        TOKEN: "any",
        "Proxy-Authorization": "Basic eDp5",
        "Connection": "keep-alive, X-Hop",
        "X-Hop": "1",
        "TE": "trailers",
    }
    _, headers = seen(http.get("/", headers=to(sandbox, **ours)).text)
    assert headers.pop("connection") == "close"
    assert not headers.keys() & {name.lower() for name in to(sandbox, **ours)}
    assert "authorization" not in seen(guest.get("/", auth=("", stack.api_key)).text)[1]

    theirs = {"x-api-key": "a", "authorization": "Bearer b", "x-access-token": "c"}
    assert seen(guest.get("/", headers=theirs).text)[1].items() >= theirs.items()


def test_a_response_keeps_its_headers_but_for_those_of_one_hop(guest):
    raw = (
        b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 302 Found\r\nLocation: /b\r\nSet-Cookie: a=1\r\n"
        b"Set-Cookie: b=2\r\nConnection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=1\r\n"
        b"Date: then\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
    )
    reply = guest.post("/raw", content=raw)
    assert (reply.status_code, reply.headers["location"], reply.text) == (302, "/b", "ok")
    assert reply.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert len(reply.headers.get_list("date")) == 1
    assert not {"x-hop", "keep-alive"} & reply.headers.keys()

    unchanged = guest.post("/raw", content=b"HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n")
    assert (unchanged.status_code, unchanged.content) == (304, b"")
    head = guest.head("/refuse")
    assert (head.status_code, head.headers["content-length"], head.content) == (418, "6", b"")


def test_bodies_stream_both_ways_at_once(stack, sandbox, box):
    data, address = random.Random(0).randbytes(3 << 20), urlsplit(stack.api_url)

    async def exchange():
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(
            b"POST /echo HTTP/1.1\r\nHost: %s\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nping\r\n"
            % sandbox.get_host(PORT).encode()
        )
        await reader.readuntil(b"ping\r\n")  # while the request is still open
        writer.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data))
        echoed = b""
        while size := int(await reader.readline(), 16):
            echoed += (await reader.readexactly(size + 2))[:-2]
        writer.close()
        return echoed

    assert asyncio.run(asyncio.wait_for(exchange(), 300)) == data


def test_an_event_arrives_at_once_and_the_server_learns_that_its_reader_left(guest, box):
    with guest.stream("GET", "/events") as events:
        assert events.headers["content-type"] == "text/event-stream"
        assert next(events.iter_lines()) == "data: first"
    assert noted(box, "left") == b""


@pytest.mark.parametrize(
    "raw",
    [
        pytest.param(b"SSH-2.0-OpenSSH\r\n\r\n", id="not HTTP"),
        pytest.param(b"", id="nothing"),
        pytest.param(b"HTTP/1.1 200 OK\r\n" + b"A: b\r\n" * 40_000, id="endless headers"),
        pytest.param(b"HTTP/1.1 100 Go on\r\n\r\n" * 100, id="endless interim responses"),
        pytest.param(b"HTTP/1.1 101 Switching\r\nUpgrade: x\r\n\r\n", id="an unasked switch"),
        pytest.param(b"HTTP/1.1 999 Odd\r\n\r\n", id="no such status"),
        pytest.param(b"HTTP/1.1 200 OK\r\nA: \x1b[0m\r\n\r\n", id="a control character"),
        pytest.param(b"HTTP/1.1 200 OK\r\nContent-Length: 1, 2\r\n\r\n", id="two lengths"),
    ],
)
def test_a_malformed_response_is_a_502(guest, raw):
    reply = guest.post("/raw", content=raw)
    assert (reply.status_code, reply.json()["code"]) == (502, 502)
    assert "was not found" not in reply.text


@pytest.mark.parametrize(
    "framing", [b"Content-Length: 9\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n9\r\n"]
)
def test_a_response_that_breaks_off_does_not_look_whole(guest, framing):
    with pytest.raises(httpx.RemoteProtocolError):
        guest.post("/raw", content=b"HTTP/1.1 200 OK\r\n" + framing + b"half")


def test_a_second_response_cannot_be_slipped_to_the_next_request(guest):
    one = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n"
    assert guest.post("/raw", content=one + b"one" + one + b"two").text == "one"
    assert guest.get("/refuse").text == "teapot"


def test_a_closed_port_and_a_missing_sandbox_are_told_apart(http, sandbox, dial):
    closed = http.get("/", headers=to(sandbox, CLOSED))
    assert closed.status_code == 502
    assert closed.json() == {
        "code": 502,
        "message": "The sandbox is running but port is not open",
        "sandboxId": sandbox.sandbox_id,
        "port": CLOSED,
    }
    for name in ("sb-0123456789abcdef", "<b>*"):
        missing = http.get("/", headers={"E2b-Sandbox-Id": name, "E2b-Sandbox-Port": "80"})
        assert (missing.status_code, missing.json()["message"]) == (
            502,
            "The sandbox was not found",
        )
    with pytest.raises(InvalidStatus) as refused:
        dial(port=CLOSED)
    assert b"port is not open" in refused.value.response.body


def test_a_private_sandbox_is_opened_and_woken_only_by_its_own_token(
    http, api, fleet, dial, new_sandbox
):
    network = {"allow_public_traffic": False, "mask_request_host": "inside:${PORT}"}
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    private = new_sandbox(network=network, lifecycle=lifecycle)
    other = new_sandbox(network=network)
    box, _ = start_server(fleet, private)
    private.pause()

    for token in ({}, {TOKEN: other.traffic_access_token}, {TOKEN: private._envd_access_token}):
        assert http.get("/", headers=to(private, **token)).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        dial(additional_headers=to(private))
    assert box.refresh().get().state == "paused"

    reply = http.get("/", headers=to(private, **{TOKEN: private.traffic_access_token}))
    assert seen(reply.text)[1]["host"] == f"inside:{PORT}"
    assert private.traffic_access_token not in reply.text
    assert api.get("/refuse", headers=to(private)).text == "teapot"

    for stop in (other.pause, other.kill):
        stop()
        gone = http.get("/", headers=to(other, **{TOKEN: other.traffic_access_token}))
        assert (gone.status_code, gone.json()["message"]) == (502, "The sandbox was not found")


def test_a_websocket_carries_messages_a_subprotocol_and_the_callers_close(
    dial, box, stack, sandbox
):
    headers = to(sandbox, **{"X-API-Key": stack.api_key})
    with dial(subprotocols=["one", "two"], origin="http://a", additional_headers=headers) as peer:
        assert (peer.subprotocol, peer.response.headers["set-cookie"]) == ("two", "a=1")
        assert peer.recv(300) == "hello"
        for message in ("caf\xe9", "", b"\xff\0", random.Random(0).randbytes(300_000)):
            peer.send(message)
            assert peer.recv(300) == message
        peer.send("head")
        assert seen(head := peer.recv(300))[1]["origin"] == "http://a"
        assert stack.api_key not in head

        # A character that is split between two fragments, with a ping between those.
        peer.send("raw:" + b"\x01\x01\xc3\x89\x01p\x80\x01\xa9".hex())
        assert [peer.recv(300), peer.recv(300)] == ["\xe9", "pong p"]
        peer.close(4321, "enough")
    assert noted(box, "closed") == (4321).to_bytes(2) + b"enough"


@pytest.mark.parametrize(
    ("order", "code", "reason"),
    [
        pytest.param("raw:8805" + b"\x0f\xa1bye".hex(), 4001, "bye", id="its own code"),
        pytest.param("raw:8800", 1000, "", id="no code"),
        pytest.param("vanish", 1014, "lost", id="no closing frame"),
        pytest.param(
            "raw:827f" + (1 << 40).to_bytes(8).hex(), 1009, "exceeds", id="a huge message"
        ),
        pytest.param("raw:8101ff", 1014, "lost", id="text that is not UTF-8"),
        pytest.param("raw:8300", 1002, "opcode", id="an unknown frame"),
    ],
)
def test_the_caller_learns_how_the_guest_ended_a_websocket(dial, order, code, reason):
    with dial() as peer, pytest.raises(ConnectionClosed) as closed:
        assert peer.recv(300) == "hello"
        peer.send(order)
        peer.recv(300)
    assert closed.value.rcvd.code == code
    assert reason in closed.value.rcvd.reason


def test_the_guest_may_refuse_a_websocket(dial):
    with pytest.raises(InvalidStatus) as refused:
        dial("/refuse")
    assert (refused.value.response.status_code, refused.value.response.body) == (418, b"teapot")


def test_a_reader_that_stalls_holds_up_only_itself(guest, stack, sandbox):
    address, piece = urlsplit(stack.api_url), bytes(1 << 20)
    with socket.create_connection((address.hostname, address.port), 3) as stalled:
        head = f"POST /echo HTTP/1.1\r\nHost: {sandbox.get_host(PORT)}\r\nContent-Length: {1 << 30}"
        stalled.sendall(f"{head}\r\n\r\n".encode())
        with pytest.raises(TimeoutError):  # as nothing on the way buffers without limit
            for _ in range(64):
                stalled.sendall(piece)
        assert guest.get("/refuse").text == "teapot"


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_a_port_is_served_over_tls(secure_host, certificates, stack, sandbox, box, version):
    options = {"base_url": secure_host.api_url, "timeout": 300, "trust_env": False}
    with httpx.Client(verify=certificates.trust(), http2=version == "2", **options) as client:
        route = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
        domain = client.post(route, json={}, headers={"X-API-Key": stack.api_key}).json()["domain"]
        assert domain == f"{DOMAIN}:{client.base_url.port}"

    host = f"{PORT}-{sandbox.sandbox_id}.{domain}"

    def name_the_host(request):  # as not every resolver knows names under `localhost`
        request.headers["Host"] = host
        request.extensions["sni_hostname"] = host.partition(":")[0]

    options["event_hooks"] = {"request": [name_the_host]}
    with httpx.Client(verify=certificates.trust(), http2=version == "2", **options) as guest:
        reply = guest.get("/a%2Fb?c")
        request, headers = seen(reply.text)
        assert (reply.http_version, request) == (f"HTTP/{version}", "GET /a%2Fb?c HTTP/1.1")
        assert (headers["host"], headers["x-forwarded-proto"]) == (host, "https")
        assert not headers.keys() & {"transfer-encoding", "content-length"}

        data = random.Random(0).randbytes(50_000)
        for content in (data, iter([data[:1], data[1:]])):  # with a length, and without
            assert guest.post("/echo", content=content).content == data
        with guest.stream("GET", "/events") as events:
            assert next(events.iter_lines()) == "data: first"
        with pytest.raises(httpx.RemoteProtocolError):
            guest.post("/raw", content=b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf")
        head = guest.head("/refuse")
        assert (head.status_code, head.headers["content-length"]) == (418, "6")


def test_a_websocket_is_served_over_tls(secure_host, certificates, sandbox, box):
    url = secure_host.api_url.replace("https", "wss") + "/socket"
    options = {"additional_headers": to(sandbox), "open_timeout": 300, "proxy": None}
    with connect(url, ssl=certificates.trust(), **options) as peer:
        assert peer.recv(300) == "hello"
        peer.send("head")
        assert seen(peer.recv(300))[1]["x-forwarded-proto"] == "https"


def test_the_interpreters_port_needs_a_token_and_gets_the_sandboxs_variables(http, new_sandbox):
    box = new_sandbox(envs={"GIVEN": "a\nb"})
    box.commands.run(
        "python3 -m http.server -b 127.0.0.1 -d /run 49999", background=True, user="root"
    )
    host = {"Host": box.get_host(49999)}
    eventually(lambda: http.get("/", headers=host).status_code == 200, 120)

    box.files.write(INTERPRETER_VARIABLES, "", user="root")  # as the real one does at its start
    for token in ({}, {"X-Access-Token": "wrong"}):
        assert http.post("/execute", headers=host | token).status_code == 403
    assert http.get("/contexts", headers=host).status_code == 404
    token = {"X-Access-Token": box._envd_access_token}
    given = http.get(INTERPRETER_VARIABLES.removeprefix("/run"), headers=host | token).text
    assert {"GIVEN=a\nb", f"E2B_SANDBOX_ID={box.sandbox_id}"} < set(given.split("\0"))
