"""The server's HTTP/2, between a client that sends each frame as it is told and a small app."""

import asyncio
import json
import random
import socket
import struct
import threading
import tracemalloc
from collections import defaultdict
from contextlib import closing, suppress

import httpx
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe.frame import ContinuationFrame, HeadersFrame, PingFrame

from aenv_broker.settings import GatewaySettings
from aenv_gateway.server import limits
from aenv_gateway.server.factory import make_server
from aenv_gateway.server.http2 import MAX_STREAMS, STREAM_WINDOW
from aenv_gateway.server.tls import server_context
from tests.rigs.waiting import eventually

PIECE = bytes(100_000)


@pytest.fixture(scope="module")
def e2b_environment():
    """These tests need no stack."""


class App:
    def __init__(self):
        self.pieces_sent = self.waiting = self.disconnects = 0
        self.release = asyncio.Event()

    async def __call__(self, scope, receive, send):
        async def body(data=b"", more=False):
            await send({"type": "http.response.body", "body": data, "more_body": more})

        path = scope["path"]
        if path == "/held":
            self.waiting += 1
            await self.release.wait()
        elif path == "/watch":
            while (await receive())["type"] != "http.disconnect":
                pass
            self.disconnects += 1
            return
        elif path == "/count":
            size, more = 0, True
            while more:
                message = await receive()
                size, more = size + len(message.get("body", b"")), message.get("more_body")
        headers = [(b"x-large", bytes(b"x" * 5000))] if path == "/large-head" else []
        headers += [(b"x-query", scope["query_string"])]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        match path:
            case "/echo" | "/held":
                while (message := await receive()).get("more_body"):
                    await body(message["body"], True)
                await body(message.get("body", b""))
            case "/count":
                await body(b"%d" % size)
            case "/long":
                for _ in range(200):
                    await body(PIECE, True)
                    self.pieces_sent += 1
                await body()
            case "/impatient":
                for data in (b"a" * len(PIECE), b"b" * len(PIECE)):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(0.05):
                            await body(data, True)
                self.pieces_sent += 1
                await body(b"end")
            case "/half":
                await body(b"half", True)
            case _:
                names = ("http_version", "scheme", "method", "path", "raw_path", "query_string")
                shown = {name: scope[name] for name in (*names, "headers")}
                await body(json.dumps(shown, default=bytes.decode).encode())


class Client:
    def __init__(self, served):
        raw = socket.create_connection(("127.0.0.1", served.port), 60)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = served.certificates.trust("h2").wrap_socket(raw, server_hostname="localhost")
        self.h2 = H2Connection(H2Configuration(validate_outbound_headers=False))
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(1 << 30)
        self.bodies, self.statuses, self.ends = defaultdict(bytearray), defaultdict(list), {}
        self.unread, self.goodbye, self.is_closed = set(), None, False
        self.until(lambda: self.h2.remote_settings.initial_window_size == STREAM_WINDOW)

    def ask(self, path, *fields, method="POST", ends=False):
        stream = self.h2.get_next_available_stream_id()
        head = {":method": method, ":scheme": "https", ":authority": "a.test", ":path": path}
        self.h2.send_headers(stream, [*head.items(), *fields], end_stream=ends)
        return stream

    def get(self, path="/", *fields, **options):
        stream = self.ask(path, *fields, **{"method": "GET", "ends": True} | options)
        assert self.end_of(stream) == "whole"
        return self.bodies[stream]

    def write(self, stream, data):
        while data:
            self.until(lambda: self.h2.local_flow_control_window(stream))
            size = min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
            self.h2.send_data(stream, data[:size])
            data = data[size:]

    def end_of(self, stream):
        self.until(lambda: stream in self.ends)
        return self.ends[stream]

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def until(self, check):
        self.flush()
        while not check():
            assert not self.is_closed
            data = self.socket.recv(1 << 20)
            self.is_closed = not data
            for event in self.h2.receive_data(data):
                self._note(event)
            if self.goodbye is None and data:
                self.flush()

    def _note(self, event):
        match event:
            case events.ResponseReceived() | events.InformationalResponseReceived():
                self.statuses[event.stream_id].append(int(event.headers[0][1]))
            case events.DataReceived():
                self.bodies[event.stream_id] += event.data
                if event.stream_id not in self.unread:
                    self.h2.acknowledge_received_data(len(event.data), event.stream_id)
            case events.StreamEnded():
                self.ends[event.stream_id] = "whole"
            case events.StreamReset():
                self.ends[event.stream_id] = event.error_code
            case events.ConnectionTerminated():
                self.goodbye = event.error_code

    def await_goodbye(self):
        self.until(lambda: self.goodbye is not None)
        return self.goodbye

    def close(self):
        self.socket.close()


class Served:
    def __init__(self, certificates, **settings):
        self.certificates, self.app = certificates, App()
        tls = server_context(GatewaySettings(**certificates.settings, **settings))
        self.server = make_server(self.app, tls)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]

        async def serve():
            self.loop = asyncio.get_running_loop()
            await self.server.serve([listener])

        self.thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        self.thread.start()

    def release(self):
        self.loop.call_soon_threadsafe(self.app.release.set)

    def close(self):
        self.server.should_exit = True
        self.thread.join(60)


@pytest.fixture
def served(certificates, caplog):
    with closing(Served(certificates)) as served:
        yield served
    assert [each for each in caplog.get_records("call") if each.levelname == "ERROR"] == []


@pytest.fixture
def client(served):
    with closing(Client(served)) as client:
        yield client


@pytest.mark.parametrize(
    ("offered", "asked", "version"), [(True, True, "2"), (True, False, "1.1"), (False, True, "1.1")]
)
def test_the_version_is_negotiated(certificates, offered, asked, version):
    with (
        closing(Served(certificates, http2=offered)) as served,
        httpx.Client(verify=certificates.trust(), http2=asked, trust_env=False) as http,
    ):
        url, data = f"https://127.0.0.1:{served.port}", random.Random(0).randbytes(3 << 20)
        seen = http.get(url).json()
        assert (seen["http_version"], seen["scheme"]) == (version, "https")
        assert http.post(f"{url}/count", content=data).text == str(len(data))
        with pytest.raises(httpx.TransportError):
            http.get(url.replace("https", "http"))


def test_a_request_looks_to_the_app_as_it_would_in_http1(client):
    seen = json.loads(client.get("/a%2Fb?x=%20&y", ("cookie", "a=1"), ("cookie", "b=2")))
    assert (seen["path"], seen["raw_path"], seen["query_string"]) == ("/a/b", "/a%2Fb", "x=%20&y")
    assert seen["headers"] == [["host", "a.test"], ["cookie", "a=1; b=2"]]
    assert ["transfer-encoding", "chunked"] in json.loads(client.get(ends=False))["headers"]
    assert client.get(method="HEAD") == b""


def test_bodies_larger_than_any_window_stream_both_ways_at_once(client):
    data, stream = random.Random(0).randbytes(3 * STREAM_WINDOW), client.ask("/echo")
    client.write(stream, b"ping")
    client.until(lambda: client.bodies[stream] == b"ping")
    client.write(stream, data)
    client.h2.end_stream(stream)
    assert (client.end_of(stream), client.bodies[stream]) == ("whole", b"ping" + data)


def test_a_stalled_reader_holds_up_only_its_own_stream_and_nothing_piles_up(client, served):
    client.unread.add(stream := client.ask("/long", ends=True))
    client.until(lambda: len(client.bodies[stream]) == 65535)
    assert client.get()
    assert served.app.pieces_sent == 1
    client.unread.clear()
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 20})
    client.until(lambda: served.app.pieces_sent > 5)


def test_a_client_that_reads_nothing_holds_the_app_back_whatever_its_windows(client, served):
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
    stream = client.ask("/long", ends=True)
    client.flush()
    (connection,) = served.server.server_state.connections
    eventually(lambda: not connection.is_writable)
    assert served.app.pieces_sent < 150
    assert (client.end_of(stream), len(client.bodies[stream])) == ("whole", 200 * len(PIECE))


def test_a_stalled_upload_holds_up_only_itself(client, served):
    client.write(stalled := client.ask("/held"), bytes(STREAM_WINDOW))
    client.write(other := client.ask("/count"), bytes(2 * STREAM_WINDOW))
    client.h2.end_stream(other)
    assert (client.end_of(other), client.bodies[other]) == ("whole", b"%d" % (2 * STREAM_WINDOW))
    assert client.h2.local_flow_control_window(stalled) == 0
    served.release()
    client.until(lambda: len(client.bodies[stalled]) == STREAM_WINDOW)


def test_a_cancelled_send_leaves_no_half_message(client, served):
    client.unread.add(stream := client.ask("/impatient", ends=True))
    client.flush()
    eventually(lambda: served.app.pieces_sent)
    client.h2.increment_flow_control_window(1 << 20, stream)
    assert (client.end_of(stream), client.bodies[stream]) == ("whole", b"a" * len(PIECE) + b"end")


def test_an_early_answer_lets_the_upload_finish(client):
    client.write(stream := client.ask("/"), bytes(3 * STREAM_WINDOW))
    assert (client.end_of(stream), client.statuses[stream]) == ("whole", [200])


def test_the_body_of_a_request_that_has_its_answer_is_not_kept(client):
    """Or a caller without a key could fill the gateway's memory, by not taking its refusals."""
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
    streams, body = [client.ask("/") for _ in range(8)], bytes(STREAM_WINDOW)
    tracemalloc.start()
    try:
        for stream in streams:
            client.write(stream, body)
        last = client.ask("/")
        client.until(lambda: client.statuses[last])
        assert tracemalloc.get_traced_memory()[0] < 2 * STREAM_WINDOW
    finally:
        tracemalloc.stop()
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 16})
    assert {client.end_of(stream) for stream in streams} == {"whole"}


def test_a_client_cannot_have_every_header_remembered(client, served):
    client.get("/?before")
    for size in (1 << 16, 0, 1 << 30):
        client.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: size})
    for number in range(20):
        assert client.get(f"/?{number:01000}")
    (connection,) = served.server.server_state.connections
    remembered = connection.h2.encoder.header_table.dynamic_entries
    assert sum(len(value) for _, value in remembered) <= 4096


def test_a_client_that_waits_is_told_to_continue(client):
    stream = client.ask("/count", ("expect", "100-continue"))
    client.until(lambda: client.statuses[stream] == [100])
    client.h2.send_data(stream, b"abc", end_stream=True)
    assert (client.end_of(stream), client.bodies[stream]) == ("whole", b"3")


def test_the_app_learns_of_a_reset_and_of_a_lost_connection(client, served):
    reset, _ = client.ask("/watch"), client.ask("/watch")
    client.get()
    client.h2.reset_stream(reset)
    client.get()
    eventually(lambda: served.app.disconnects == 1)
    client.close()
    eventually(lambda: served.app.disconnects == 2)


def test_one_streams_fault_spares_the_others(client):
    client.h2.update_settings({SettingCodes.MAX_HEADER_LIST_SIZE: 4096})
    bystander = client.ask("/echo")
    for stream, code in [
        (half := client.ask("/half"), ErrorCodes.INTERNAL_ERROR),
        (client.ask("/large-head"), ErrorCodes.INTERNAL_ERROR),
        (client.ask("/a b"), ErrorCodes.PROTOCOL_ERROR),
        (client.ask("/é"), ErrorCodes.PROTOCOL_ERROR),
        (client.ask("elsewhere"), ErrorCodes.PROTOCOL_ERROR),
        (client.ask("/", method="G T"), ErrorCodes.PROTOCOL_ERROR),
        (client.ask("/", ("content-length", "5"), ends=True), ErrorCodes.PROTOCOL_ERROR),
    ]:
        assert (stream, client.end_of(stream)) == (stream, code)
    client.h2.send_data(bystander, b"still", end_stream=True)
    assert (client.end_of(bystander), client.bodies[bystander]) == ("whole", b"still")
    assert client.bodies[half] == b"half"


def test_a_connection_holds_many_streams_but_resets_start_no_unbounded_work(client, served):
    for total in (MAX_STREAMS, 2 * MAX_STREAMS):
        streams = [client.ask("/held") for _ in range(MAX_STREAMS)]
        client.flush()
        eventually(lambda total=total: served.app.waiting == total)
        for stream in streams:
            client.h2.reset_stream(stream)
    assert client.end_of(client.ask("/")) == ErrorCodes.REFUSED_STREAM
    served.release()
    eventually(lambda: not served.server.server_state.tasks)
    assert client.get()


def test_a_large_head_passes_and_an_endless_one_does_not(client):
    cookies = [("cookie", f"{n:04}" * 250) for n in range(120)]
    assert len(json.loads(client.get("/", *cookies))["headers"][1][1]) > 120_000
    frames = [HeadersFrame(3, bytes(1 << 14)), *[ContinuationFrame(3, bytes(1 << 14))] * 7]
    one_more = struct.pack(">IBI", 1 << 8 | ContinuationFrame.type, 0, 3)
    client.socket.sendall(b"".join(frame.serialize() for frame in frames) + one_more)
    assert client.await_goodbye() == ErrorCodes.ENHANCE_YOUR_CALM


def test_what_is_not_http2_ends_the_connection(client):
    client.socket.sendall(ContinuationFrame(1, b"x", flags=["END_HEADERS"]).serialize())
    assert client.await_goodbye() == ErrorCodes.PROTOCOL_ERROR


@pytest.mark.parametrize("state", ["new", "within a head", "idle"])
def test_a_connection_that_does_nothing_is_closed(served, monkeypatch, state):
    if state == "new":
        monkeypatch.setattr(limits, "HEAD_SECONDS", 0.5)
    with closing(Client(served)) as client:
        if state == "within a head":
            client.ask("/watch")
            client.get()
            monkeypatch.setattr(limits, "HEAD_SECONDS", 0.05)
            client.socket.sendall(HeadersFrame(5, b"xx").serialize()[:-1])
        elif state == "idle":
            monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.5)
            client.get()
            client.socket.sendall(PingFrame(0, b"12345678").serialize())
        assert client.await_goodbye() == ErrorCodes.NO_ERROR


def test_an_open_stream_outlives_those_limits(client, served, monkeypatch):
    client.get()
    monkeypatch.setattr(limits, "HEAD_SECONDS", 0.5)
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.5)
    stream = client.ask("/held", *[("cookie", f"{n:04}" * 250) for n in range(50)], ends=True)
    client.get()
    served.loop.call_soon_threadsafe(served.loop.call_later, 1, served.app.release.set)
    assert client.end_of(stream) == "whole"


def test_a_stopping_server_finishes_what_it_began_and_begins_no_more(client, served):
    stream = client.ask("/held", ends=True)
    client.get()
    (connection,) = served.server.server_state.connections
    served.loop.call_soon_threadsafe(connection.shutdown)
    eventually(lambda: client.end_of(client.ask("/", ends=True)) == ErrorCodes.REFUSED_STREAM)
    served.release()
    assert (client.end_of(stream), client.await_goodbye()) == ("whole", ErrorCodes.NO_ERROR)
