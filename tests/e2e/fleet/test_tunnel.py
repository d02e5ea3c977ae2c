import random
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack

import pytest
import redis

from aenv_client import FileInfo, Fleet, errors
from aenv_tasks.tunnels import ends
from tests.rigs.guest import sh
from tests.rigs.tunnel_target import (
    caller_seen_by_target,
    exchange,
    get,
    read_until,
    running_target,
)
from tests.rigs.waiting import eventually

PORT, KEY = 9000, "Bearer sk-4c0ffee-never-in-a-guest"


@pytest.fixture
def server():
    with running_target() as server:
        yield server


@pytest.fixture
def tunnel(box, server):
    with box.tunnel(PORT, to=server.address, headers={"Authorization": KEY}).get() as tunnel:
        yield tunnel


def is_closed(box):
    try:
        exchange(box, PORT, get("/"))
    except errors.PortClosed as error:
        return "nothing listens" in str(error)
    return False


def test_a_guest_with_no_way_out_and_its_fork_reach_the_target_with_the_key(fleet, server):
    box = fleet.create(egress="closed").get()
    with box.tunnel(PORT, to=server.address, headers={"Authorization": KEY}).get():
        (child,) = box.fork().get()
        ask = f"exec 3<>/dev/tcp/localhost/{PORT}; printf 'GET / HTTP/1.0\r\n\r\n' >&3; cat <&3"
        assert sh(child, ask, user="user").endswith(f'["{child.id}"]')
        assert caller_seen_by_target(box, PORT) == box.id
    assert [headers["Authorization"] for _, headers in server.seen] == [KEY, KEY]
    assert is_closed(box)
    eventually(lambda: is_closed(child))
    assert len(server.seen) == 2
    assert child.refresh().get().tunnels == ()
    child.check_network().get()


@pytest.mark.long_in_lab
def test_the_guest_can_neither_forge_nor_smuggle_nor_see_the_key(box, server, tunnel):
    forged = (
        *("Authorization: mine", "X-Aenv-Sandbox: other", "x_aenv_sandbox: other"),
        *("X-Forwarded-Host: other", "X-HTTP-Method-Override: TRACE", "Upgrade: h2c"),
        *("Connection: Authorization, X-Aenv-Sandbox", "X-Mine: kept"),
    )
    inner = get("/smuggled", "X-Aenv-Sandbox: other")
    heard = exchange(box, PORT, get("/", *forged, f"Content-Length: {len(inner)}") + inner)
    assert heard.count(b"HTTP/1.1 ") == 1
    ((_, headers),) = server.seen
    assert sorted(headers.items()) == [
        ("Authorization", KEY),
        ("Connection", "close"),
        ("Content-Length", str(len(inner))),
        ("Host", server.address),
        ("X-Aenv-Sandbox", box.id),
        ("X-Mine", "kept"),
    ]

    for request, status in (
        (get("/").replace(b"GET", b"TRACE"), 405),
        (get(server.address).replace(b"GET", b"CONNECT"), 405),
        (get(f"http://{server.address}/"), 400),
        (get("/", "Content-Length: 5", "Transfer-Encoding: chunked") + b"0\r\n\r\n", 400),
        (get("/", "Content-Length: 1", "Content-Length: 2"), 400),
        (get("/", "Transfer-Encoding: gzip, chunked"), 501),
        (get("/", "X-A: b\rX-Aenv-Sandbox: other"), 400),
        (get("/", *["X-A: b"] * 200), 431),
        (b"GET /" + b"x" * 70_000, 431),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 405),
        (b"\x16\x03\x01\x02\x00", 400),
    ):
        assert exchange(box, PORT, request).startswith(b"HTTP/1.1 %d " % status), request[:80]
    assert len(server.seen) == 1

    with pytest.raises(errors.PortClosed, match="reset"):  # so that half never looks whole
        exchange(box, PORT, get("/cut"))
    assert tunnel.fault is None
    box.check_network().get()


@pytest.mark.long_in_lab
def test_bodies_pass_whole_and_a_connection_is_kept_alive(box, tunnel):
    body = random.Random(0).randbytes(700_000)
    sized = get("/", f"Content-Length: {len(body)}").replace(b"GET", b"POST") + body
    chunked = get("/", "Transfer-Encoding: chunked", "Expect: 100-continue")
    with box.connect(PORT).get() as connection:
        connection.write(sized).get()
        assert read_until(connection, body[-16:]).endswith(b"\r\n\r\n" + body)
        connection.write(chunked.replace(b"GET", b"POST")).get()
        assert read_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 100 ")
        connection.write(b"2\r\non\r\n1\r\ne\r\n0\r\nX-Aenv-Sandbox: other\r\n\r\n").get()
        assert read_until(connection, b"\r\n\r\none").startswith(b"HTTP/1.1 200 ")


@pytest.mark.long_in_lab
def test_a_stream_is_not_buffered_and_outlives_a_pause_and_a_workers_restart(
    box, target, server, tunnel
):
    curl = box.spawn(["curl", "-sSN", f"localhost:{PORT}/events"]).get()
    assert next(iter(curl.stream())).data == b"first\n\n"
    (child,) = box.fork().get()
    assert child.process(curl.id).wait().get().exit_code == 56  # its connection is the parent's
    box.pause(durability="node").get()
    server.proceed.release()
    target.restart_worker()
    resuming = box.resume()
    while not resuming.ready():  # a stream gives up at any other error
        assert isinstance(box.stat("/").get(propagate=False), FileInfo | errors.SandboxPaused)
    assert b"".join(chunk.data for chunk in curl.stream()) == b"last\n\n"
    assert curl.stream().exit.exit_code == 0
    assert caller_seen_by_target(child, PORT) == child.id
    assert tunnel.fault is None

    stored = redis.Redis.from_url(target.redis_url)
    dumps = b"".join(stored.get(key) or b"" for key in stored.scan_iter(_type="string"))
    assert b"sk-4c0ffee" not in dumps + stored.hget(f"aenv:sandbox:{box.id}", "json")
    assert target.sh('grep -rl sk-4c0ffee "$NODE"/{staging,records} "$NODE"/../../logs || :') == ""


@pytest.mark.long_in_lab
def test_it_follows_the_sandbox_and_its_forks_but_not_its_snapshots(box, target, server):
    before = box.snapshot().get()
    with box.tunnel(PORT, to=f"http://{server.address}").get():
        assert is_closed(target.fleet.create(box.snapshot().get().id).get())
        box.rollback(before).get()
        assert caller_seen_by_target(box, PORT) == box.id
        with Fleet.connect(target.redis_url) as another:
            (child,) = another.sandbox(box.id).get().fork().get()
            (grandchild,) = child.fork(spread=True).get()
            assert caller_seen_by_target(grandchild, PORT) == grandchild.id
        box.pause().get()
    box.resume().get()
    assert is_closed(box)


@pytest.mark.long_in_lab
def test_without_headers_it_carries_any_tcp(box):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        box.tunnel(PORT, to=f"127.0.0.1:{listener.getsockname()[1]}").get()
        listener.accept()[0].close()  # the probe
        with box.connect(PORT).get() as connection, listener.accept()[0] as peer:
            peer.sendall(b"\0the server speaks first")
            assert read_until(connection, b"first") == b"\0the server speaks first"
            connection.write(b"\xff").get()
            connection.close_write().get()
            assert (peer.recv(9), peer.recv(9)) == (b"\xff", b"")
            peer.sendall(b"and last")
            peer.shutdown(socket.SHUT_WR)
            assert read_until(connection) == b"and last"


@pytest.mark.long_in_lab
def test_a_dead_target_is_our_fault_and_wrong_arguments_are_the_callers(box, server, tunnel):
    with pytest.raises(errors.GuestError, match="listening on port 9001"):
        listen = "import _socket; s = _socket.socket(); s.bind(('', 9001)); s.listen(); print(1)"
        busy = box.spawn(["python3", "-Su", "-c", f"{listen}; input()"], stdin=True).get()
        next(iter(busy.stream()))
        box.tunnel(9001, to=server.address).get()
    eventually(lambda: [each.port for each in box.refresh().get().tunnels] == [PORT])

    server.stop()
    with pytest.raises(errors.TunnelUnavailable, match=server.address):
        box.tunnel(9002, to=server.address).get()
    assert exchange(box, PORT, get("/")).startswith(b"HTTP/1.1 502 ")
    with pytest.raises(errors.TunnelUnavailable, match=server.address):
        box.check_network().get()
    assert tunnel.fault.blame == "infrastructure"

    for wrong in (
        {"port": 0},
        {"headers": {"Host": "a", "host": "b"}},
        *({"to": to} for to in ("host", "host:0", "ftp://host:1", "http://u:p@host", "h:1/path")),
        *({"headers": {"A": value}} for value in (f"{KEY}\r\nB: c", f"{KEY}é", "", 1)),
        *({"headers": {name: KEY}} for name in ("A B", "x-aenv-sandbox", "Content-Length")),
    ):
        with pytest.raises(errors.InvalidRequest) as refusal:
            box.tunnel(**{"port": PORT, "to": "127.0.0.1:1"} | wrong)
        assert KEY not in str(refusal.value)


@pytest.mark.only("qemu")
def test_an_episode_whose_fork_lost_its_model_is_not_scored(fleet):
    def act(episode):
        with (
            running_target() as server,
            episode.box.tunnel(PORT, to=f"http://{server.address}").get(),
        ):
            (child,) = episode.box.fork().get()
            if episode.attempt == 1:
                server.stop()
            return exchange(child, PORT, get("/")).split()[1]

    (result,) = fleet.map(act, ["task"])
    assert result.value == b"200"
    assert [type(failure.error) for failure in result.retried] == [errors.TunnelUnavailable]


@pytest.mark.long
@pytest.mark.only("qemu")
def test_a_guest_gets_64_connections_at_once_and_the_rest_wait(box, server, tunnel):
    with ExitStack() as stack:
        connections = [stack.enter_context(box.connect(PORT).get()) for _ in range(80)]
        for connection in connections:
            connection.write(get("/events", "Connection: close")).get()
        for connection in connections[:64]:
            read_until(connection, b"first")
        assert len(server.seen) == 64
        server.proceed.release(80)
        assert all(b"last" in read_until(connection) for connection in connections)


@pytest.mark.long
@pytest.mark.only("qemu")
def test_when_the_trainer_dies_callers_are_reset_and_another_can_take_over(box, target, server):
    trainer = f"""if True:
        import os, aenv_client
        box = aenv_client.Fleet.connect({target.redis_url!r}).sandbox({box.id!r}).get()
        box.tunnel({PORT}, to="http://{server.address}").get()
        os._exit(0)"""
    subprocess.run([sys.executable, "-c", trainer], check=True, timeout=120)
    with pytest.raises(errors.PortClosed, match="reset"):
        exchange(box, PORT, get("/"))
    with pytest.raises(errors.TunnelUnavailable, match="does not answer"):
        box.check_network().get()
    box.tunnel(PORT, to=f"http://{server.address}").get()
    box.pause(disk_only=True).get()
    box.resume().get()
    assert caller_seen_by_target(box, PORT) == box.id


@pytest.mark.only("qemu")
def test_a_guest_that_floods_its_tunnel_is_slowed(box, server, tunnel, monkeypatch):
    monkeypatch.setattr(ends, "_DIALS_PER_SECOND", 0.001)
    monkeypatch.setattr(ends, "_BURST_SECONDS", 3000)
    (child,) = box.fork().get()
    with box.connect(PORT).get() as connection:
        connection.write(get("/") * 2 + get("/events") + get("/one-too-many")).get()
        server.proceed.release()
        read_until(connection, b"last")
        assert [caller_seen_by_target(child, PORT) for _ in range(2)] == [child.id] * 2
    assert "/one-too-many" not in dict(server.seen)


@pytest.mark.only("qemu")
def test_an_https_target_must_have_a_trusted_certificate(box, tmp_path, monkeypatch):
    certificate = tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=target"
    files = "-keyout", tmp_path / "key.pem", "-out", certificate
    command = [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, tmp_path / "key.pem")
    with running_target(tls) as server:
        with pytest.raises(errors.TunnelUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
            box.tunnel(PORT, to=f"https://{server.address}").get()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        box.tunnel(PORT, to=f"https://{server.address}").get()
        assert caller_seen_by_target(box, PORT) == box.id


@pytest.mark.only("qemu")
def test_a_guest_that_fills_its_targets_backlog_has_only_itself_to_blame(box, monkeypatch):
    monkeypatch.setattr(ends, "_DIAL_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0), backlog=6) as deaf, ExitStack() as undo:
        tunnel = box.tunnel(PORT, to=f"127.0.0.1:{deaf.getsockname()[1]}").get()
        undo.enter_context(tunnel)
        connections = [undo.enter_context(box.connect(PORT).get()) for _ in range(12)]
        with pytest.raises(errors.PortClosed):
            connections[-1].read().get(30)
        box.check_network().get()
        assert tunnel.fault is None
