"""A server for tunnels to lead to, and a way to call it from a guest's loopback."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    """Like many simple servers, it keeps connections alive and reads only the bodies it wants."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        if self.path == "/events":
            self._begin({"Transfer-Encoding": "chunked"})
            self.wfile.write(b"7\r\nfirst\n\n\r\n")
            assert self.server.proceed.acquire(timeout=300)
            self.wfile.write(b"6\r\nlast\n\n\r\n0\r\n\r\n")
        elif self.path == "/cut":
            self._begin({"Transfer-Encoding": "chunked"})
            self.wfile.write(b"4\r\nhalf\r\n")
            self.close_connection = True
        else:
            self._answer(json.dumps(self.headers.get_all("X-Aenv-Sandbox")).encode())

    def do_POST(self):
        self.server.seen.append((self.path, self.headers))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        self._answer(body)

    def _begin(self, headers):
        self.send_response(200)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def _answer(self, body):
        self._begin({"Content-Length": len(body)})
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN

    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.seen = []
        self.proceed = threading.Semaphore(0)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def handle_error(self, *_):
        """Tests cut its connections."""

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def running_target(tls=None):
    server = _Server(tls)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield server
    finally:
        server.proceed.release(1000)
        with suppress(OSError):
            server.stop()


def get(path, *headers):
    return "\r\n".join((f"GET {path} HTTP/1.1", "Host: localhost", *headers, "", "")).encode()


def read_until(connection, ending=None):
    """By default, to its end."""
    heard = b""
    while not (ending and ending in heard) and (data := connection.read().get(120)):
        heard += data
    return heard


def exchange(box, port, sent):
    """envd dials the guest's port, as any program in the guest would."""
    with box.connect(port).get() as connection:
        connection.write(sent).get()
        connection.close_write().get()
        return read_until(connection)


def caller_seen_by_target(box, port):
    (sandbox,) = json.loads(exchange(box, port, get("/")).partition(b"\r\n\r\n")[2])
    return sandbox
