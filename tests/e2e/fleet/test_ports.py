import random
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from aenv_client import Fleet, errors, ports
from tests.rigs.embedded import Embedded
from tests.rigs.waiting import eventually

ECHO, HTTP_ON_IPV6, RESETTING, DEAF, CLOSED = range(7000, 7005)

# It keeps to built-in modules, as an emulated guest imports slowly.
SERVER = f"""
import _socket as s, _thread, os
def listen(port, family=s.AF_INET, host="127.0.0.1"):
    listener = s.socket(family); listener.bind((host, port)); listener.listen(512)
    for size in (s.SO_RCVBUF, s.SO_SNDBUF): listener.setsockopt(s.SOL_SOCKET, size, 1 << 17)
    return listener
def serve(listener, talk):
    while True: _thread.start_new_thread(run, (talk, s.socket(fileno=listener._accept()[0])))
def run(talk, peer):
    try: talk(peer)
    except OSError as error: os.write(1, type(error).__name__.encode() + b"\\n")
    peer.close()
def echo(peer):
    while data := peer.recv(65536): peer.sendall(data)
    peer.sendall(b"bye")
def http(peer):
    path = peer.recv(65536).split()[1]
    peer.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + path * 10000)
def reset(peer):
    peer.sendall(peer.recv(100))
    peer.setsockopt(s.SOL_SOCKET, s.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
deaf = listen({DEAF})
_thread.start_new_thread(serve, (listen({HTTP_ON_IPV6}, s.AF_INET6, "::1"), http))
_thread.start_new_thread(serve, (listen({RESETTING}), reset))
listener = listen({ECHO})
os.write(1, b"ready\\n")
serve(listener, echo)
"""


@pytest.fixture
def server(box):
    process = box.spawn(["python3", "-S", "-c", SERVER]).get()
    assert said_by(process, 1) == ["ready"]
    return process


def said_by(process, lines):
    seen = b""
    for chunk in process.stream():
        if (seen := seen + chunk.data).count(b"\n") >= lines:
            break
    return seen.decode().splitlines()


def read_all(connection):
    return b"".join(iter(lambda: connection.read().get(120), b""))


@pytest.mark.long_in_lab
def test_a_connection_carries_bytes_both_ways_across_a_snapshot(box, server):
    data = random.Random(1).randbytes(200_000)
    with box.connect(ECHO).get() as connection:
        writes = [connection.write(data), box.snapshot(), connection.write("end")]
        assert connection.read(1).get() == data[:1]
        for write in writes:
            write.get()
        connection.close_write().get()
        assert read_all(connection) == data[1:] + b"endbye"
    with pytest.raises(errors.PortClosed, match=f"nothing listens on port {CLOSED}"):
        box.connect(CLOSED).get()


@pytest.mark.only("qemu")
def test_no_byte_is_lost_or_repeated_whatever_happens_to_the_sandbox(target, box, server):
    data = random.Random(2).randbytes(4_000_000)  # more than all the buffers on the way
    with box.connect(ECHO).get() as connection, box.connect(ECHO).get() as idle:
        writing, waiting = connection.write(data), idle.read()
        connection.close_write()
        received = connection.read().get()

        (child,) = box.fork().get()
        _ready, *inherited = said_by(child.process(server.id), 3)
        assert len(inherited) == 2
        assert set(inherited) <= {"ConnectionResetError", "BrokenPipeError"}

        received += connection.read().get()
        box.pause(durability="node").get()
        with pytest.raises(errors.SandboxPaused):
            box.connect(ECHO).get()
        reading = connection.read()
        box.resume().get()
        received += reading.get()

        assert not writing.ready()  # so the server's pace has held it back
        target.restart_worker()
        assert received + read_all(connection) == data + b"bye"
        idle.write(b"!")
        assert waiting.get() == b"!"


@pytest.mark.only("qemu")
def test_each_way_that_a_connection_ends(target, box, server, monkeypatch):
    with box.connect(RESETTING).get() as connection:
        connection.write(b"last words")
        assert connection.read().get() == b"last words"
        with pytest.raises(errors.PortClosed, match="reset"):
            connection.read().get()
        with pytest.raises(errors.PortClosed):
            connection.write(b"more").get()

    with box.connect(DEAF).get() as connection:
        connection.close_write().get()
        with pytest.raises(errors.IllegalState, match="closed for writing"):
            connection.write(b"more").get()
        waiting = connection.read()
    with pytest.raises(errors.IllegalState, match="closed"):
        waiting.get()

    with Fleet.connect(target.redis_url) as other:
        same_box = other.sandbox(box.id).get()
        same_box.connect(ECHO).get()
        forward = same_box.forward(ECHO).get()
    assert said_by(server, 1) == ["ConnectionResetError"]
    socket.create_server((forward.host, forward.port)).close()  # the port is free again

    monkeypatch.setattr("aenv_client.ports.LEASE_SECONDS", 2)
    with box.connect(ECHO).get() as renewed:
        with monkeypatch.context() as vanishing:
            vanishing.setattr(ports.PortStream, "_hold", _do_nothing)
            abandoned = box.connect(ECHO).get()
        assert said_by(server, 1) == ["ConnectionResetError"]
        with pytest.raises(errors.NotFound):
            abandoned.read().get()
        renewed.write(b"!")
        assert renewed.read().get() == b"!"


async def _do_nothing(_):
    pass


@pytest.mark.only("qemu")
def test_connections_are_limited_in_number(box, server):
    held = [dialling.get() for dialling in [box.connect(DEAF) for _ in range(256)]]
    with pytest.raises(errors.IllegalState, match="too many"):
        box.connect(DEAF).get()
    held.pop().close().get()
    with box.connect(ECHO).get() as connection:
        connection.write(b"!")
        assert connection.read().get() == b"!"
    for closing in [connection.close() for connection in held]:
        closing.get()
    with pytest.raises(errors.InvalidRequest, match="port"):
        box.connect(0)


@pytest.mark.only("qemu")
def test_a_forwarded_port_serves_ordinary_clients(target, box, server):
    with ExitStack() as undo:
        stack = Embedded(target.home)
        command = [stack.program, "forward", box.id, str(ECHO)]
        relay = undo.enter_context(subprocess.Popen(command, env=stack.env, stdout=subprocess.PIPE))
        undo.callback(relay.send_signal, signal.SIGKILL)

        client = undo.enter_context(httpx.Client(trust_env=False, timeout=60))
        with box.forward(HTTP_ON_IPV6).get() as forward, ThreadPoolExecutor(8) as threads:
            pages = threads.map(lambda n: client.get(f"{forward.url}/{n}").text, range(8))
            assert list(pages) == [f"/{n}" * 10000 for n in range(8)]
            with pytest.raises(errors.InvalidRequest, match="cannot listen"):
                box.forward(ECHO, forward.port).get()
        with box.forward(CLOSED).get() as forward, pytest.raises(httpx.TransportError):
            client.get(forward.url)

        host, port = relay.stdout.readline().decode().split(":")
        with socket.create_connection((host, int(port)), 60) as local:
            local.sendall(b"hello, ")
            local.shutdown(socket.SHUT_WR)
            assert local.makefile("rb").read() == b"hello, bye"
        box.kill().get()
        assert eventually(relay.poll) == 1
