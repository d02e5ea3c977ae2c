"""A network namespace with no route out, and beside it a stand-in for the internet.

Run as a program, it attaches the stand-in to the namespace that it is started in: the lab's.
"""

import hashlib
import io
import random
import signal
import socket
import socketserver
import subprocess
import threading
import zipfile
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import dns.message
import dns.name
import dns.rcode
import dns.rrset

from aenv_workers.network.namespace import Namespace

# They must count as public. This range is a sinkhole (RFC 7535), and no packet can leave anyway.
HOST, WEB, OTHER, SERVICE, NAMESERVER = (f"192.31.196.{n}" for n in (1, 10, 11, 12, 53))
PRIVATE_HOST, PRIVATE, OTHER_PRIVATE = (f"10.77.0.{n}" for n in (1, 10, 11))
HTTP_PORT, ECHO_PORT = 80, 7
GREETING = b"hello from outside"
LARGE = random.Random(0).randbytes(1 << 20)
MODIFIED = 1_000_000_000
PACKAGE = "standin"

_ADDRESSES = {
    "web.test": [WEB],
    "other.test": [OTHER],
    "private.test": [PRIVATE],
    "host.test": [HOST],
    "debian.org": [WEB],
    "many.test": [f"192.31.196.{n}" for n in range(100, 150)],
}
_ALIASES = {"alias.test": "other.test"}
_WHEEL = f"{PACKAGE}-1.0-py3-none-any.whl"


def sh(script):
    done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def sealed_namespace():
    """This thread is inside until the end, with the threads and processes that it starts."""
    with closing(Namespace.new()) as namespace, namespace.entered():
        sh("ip link set lo up")
        yield namespace


class Internet:
    """Each of its addresses serves HTTP, and echoes TCP and UDP. It knows no way to a slot."""

    def __init__(self, undo):
        assert not sh("ip route show default"), "this namespace has a way out"
        self.questions = []
        self.datagrams = []
        self.requests = []
        self.names_fail = False
        self.knows_the_root = True
        self.namespace = undo.enter_context(closing(Namespace.new()))
        sh(f"""
            ip link add outside type veth peer name inside netns {self.namespace.path}
            ip address add {HOST}/24 dev outside
            ip address add {PRIVATE_HOST}/24 dev outside
            ip link set outside up
        """)
        undo.callback(sh, "ip link delete outside")
        addresses = WEB, OTHER, SERVICE, NAMESERVER, PRIVATE, OTHER_PRIVATE
        with self.namespace.entered():
            sh("".join(f"ip address add {at}/24 dev inside; " for at in addresses))
            sh("ip link set inside up; ip link set lo up")
            self.serve(undo, Streams(("", HTTP_PORT), Pages))
            self.serve(undo, Streams(("", ECHO_PORT), _Echo))
            self.serve(undo, _Datagrams((NAMESERVER, 53), _Names))
            for address in addresses:
                self.serve(undo, _Datagrams((address, ECHO_PORT), _DatagramEcho))
        self.serve(undo, Streams(("", HTTP_PORT), Pages))  # a service of the node's own host

    def narrow(self, mtu, *, on_the_host):
        """Longer packets vanish, and no ICMP says so. The host's own link may be as narrow."""
        vanish = f"""
            ip link set LINK gso_max_segs 1
            nft 'add table ip narrow; add chain ip narrow in {_hook("prerouting")}'
            nft 'add chain ip narrow out {_hook("postrouting")}'
            nft add rule ip narrow in iifname LINK ip length gt {mtu} drop
            nft add rule ip narrow out icmp type destination-unreachable drop
        """
        sh(vanish.replace("LINK", "outside"))
        with self.namespace.entered():
            sh(vanish.replace("LINK", "inside"))
        if on_the_host:
            sh(f"ip link set outside mtu {mtu}")

    def serve(self, undo, server):
        server.internet = self
        undo.callback(server.server_close)
        threading.Thread(target=_serve_until_shut, args=[server], daemon=True).start()
        undo.callback(_shut, server)


def _hook(name):
    return f"{{ type filter hook {name} priority -500; }}"


def _serve_until_shut(server):
    while not server.is_shut:
        server.handle_request()


def _shut(server):
    server.is_shut = True
    with suppress(OSError):
        server.socket.shutdown(socket.SHUT_RDWR)


class _Quiet:
    is_shut = False

    def handle_error(self, request, client_address):
        """Tests cut connections on purpose."""


class Streams(_Quiet, socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 128


class _Datagrams(_Quiet, socketserver.UDPServer):
    pass


class _Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)


class _DatagramEcho(socketserver.BaseRequestHandler):
    def handle(self):
        data, port = self.request
        self.server.internet.datagrams.append(data)
        port.sendto(data, self.client_address)


class _Names(socketserver.BaseRequestHandler):
    def handle(self):
        data, port = self.request
        internet, query = self.server.internet, dns.message.from_wire(data)
        reply, name = answer_to(query), query.question[0].name
        if internet.names_fail:
            reply = dns.message.make_response(query)
            reply.set_rcode(dns.rcode.SERVFAIL)
        elif name != dns.name.root:  # a node's own check
            internet.questions.append(name.to_text(True))
        elif not internet.knows_the_root:
            reply.answer = []
            reply.set_rcode(dns.rcode.REFUSED)
        port.sendto(reply.to_wire(), self.client_address)


def answer_to(query):
    reply, name = dns.message.make_response(query), query.question[0].name.to_text(True)
    if target := _ALIASES.get(name):
        reply.answer.append(dns.rrset.from_text(f"{name}.", 300, "IN", "CNAME", f"{target}."))
        name = target
    if found := _ADDRESSES.get(".".join(name.split(".")[-2:])):
        reply.answer.append(dns.rrset.from_text(f"{name}.", 300, "IN", "A", *found))
    elif query.question[0].name == dns.name.root:
        reply.answer.append(dns.rrset.from_text(".", 300, "IN", "SOA", "a.test. b.test. 1 1 1 1 1"))
    else:
        reply.set_rcode(dns.rcode.NXDOMAIN)
    return reply


class Pages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.internet.requests.append((self.connection.getsockname()[0], self.headers))
        body = GREETING
        if self.path == f"/simple/{PACKAGE}/":
            body = f'<!DOCTYPE html><a href="/{_WHEEL}">{_WHEEL}</a>'.encode()
        elif self.path == f"/{_WHEEL}":
            body = _wheel()
        elif self.path == "/large":
            body = LARGE
        self.send_response(200)
        self.send_header("Last-Modified", self.date_time_string(MODIFIED))
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        digest = hashlib.sha256(self.rfile.read(int(self.headers["Content-Length"]))).hexdigest()
        self.send_response(200)
        self.send_header("Content-Length", str(len(digest)))
        self.end_headers()
        self.wfile.write(digest.encode())

    def log_message(self, *_):
        """Nobody reads it."""


def _wheel():
    packed, info = io.BytesIO(), f"{PACKAGE}-1.0.dist-info"
    with zipfile.ZipFile(packed, "w") as wheel:
        wheel.writestr(f"{PACKAGE}.py", "print('installed')")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: 1.0\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return packed.getvalue()


if __name__ == "__main__":
    assert socket.gethostname() == "lab", "anywhere else it would change a real host"
    with ExitStack() as stack:
        Internet(stack)
        signal.pause()
