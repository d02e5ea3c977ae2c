"""A node's networks without the node, and guests that are only a namespace on the TAP's far end.

They send the same frames as a VM, and start in milliseconds.
"""

import asyncio
import fcntl
import hashlib
import os
import select
import socket
import struct
import threading
from contextlib import ExitStack, closing, contextmanager

import dns.message
import dns.query
import dns.rcode
import uvloop

from aenv_broker.egress import as_egress
from aenv_broker.settings import Settings
from aenv_workers.network import links
from aenv_workers.network.addresses import GATEWAY, GUEST, GUEST_MAC
from aenv_workers.network.host_watch import HostWatch
from aenv_workers.network.namespace import Namespace
from aenv_workers.network.networks import Networks
from aenv_workers.system.background import Background
from aenv_workers.system.configuration import NodeLayout
from aenv_workers.system.tap import TAP
from tests.rigs.internet import ECHO_PORT, GREETING, HTTP_PORT, LARGE, NAMESERVER, sh

SECONDS = 20
_TUNSETIFF, _IFF_TAP_NO_PI = 0x400454CA, 0x1002


class Node:
    def __init__(self, folder, undo, *, network=None, adopting=(), **settings):
        folder.mkdir(exist_ok=True)
        network = {"nameservers": [NAMESERVER], "pool_size": 0} | (network or {})
        self.settings = Settings(network=network, **settings)
        self.layout = NodeLayout(folder)
        self._undo = undo
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self._background = Background()
        self.watch = HostWatch(self.settings, self.layout)
        self.networks = Networks(self.settings, self.layout, self.watch.check, self._background)
        undo.callback(self.stop)
        self.run(self.watch.start())
        self.run(self._tell())
        for guest, pid in adopting:
            guest.node, guest.slot = self, self.run(self.networks.adopt(pid, guest.egress))
        self.run(self._serve())

    async def _tell(self):
        self.networks.follow(self.watch.found)

    async def _serve(self):
        await self.watch.remove_links_but(self.networks.links)
        self.networks.begin_serving()
        self._background.start(self.watch.run(self._tell))

    def run(self, work):
        async def awaiting():
            return await work

        return asyncio.run_coroutine_threadsafe(awaiting(), self._loop).result(SECONDS)

    def guest(self, egress="open"):
        return Guest(self, as_egress(egress), self._undo)

    def stop(self):
        if not self._loop.is_closed():
            self.run(self._background.cancel_all())
            self.run(self.watch.close(has_slots=self.run(self.networks.close())))
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(SECONDS)
            self._loop.close()


class Guest:
    def __init__(self, node, egress, undo):
        self.egress = egress
        self._undo = undo.enter_context(ExitStack())
        self.namespace = self._undo.enter_context(closing(Namespace.new()))
        with self.namespace.entered():
            self._nic = _open_tap("eth0", self._undo)
            sh(f"""
                ip link set eth0 address {GUEST_MAC} up
                ip address add {GUEST}/29 dev eth0
                ip route add default via {GATEWAY}
            """)
        self._plugged = self._undo.enter_context(ExitStack())
        self.move_to(node)

    def move_to(self, node):
        """As a snapshot does: into a new slot, with all that its kernel and programs remember."""
        self._plugged.close()
        self.node, self.slot = node, node.run(node.networks.acquire(self.egress))
        with self.in_slot():
            near = _open_tap(TAP, self._plugged)
            self.pair = links.uplink_pair()
        self._plugged.enter_context(_cable(near, self._nic))

    @contextmanager
    def in_slot(self):
        with closing(Namespace(self.slot.namespace)) as slot, slot.entered():
            yield

    def sh(self, script):
        with self.namespace.entered():
            return sh(script)

    def unplug(self):
        self._undo.close()

    def delete(self):
        self.unplug()
        self.node.run(self.slot.release())

    def set_egress(self, egress):
        self.egress = as_egress(egress)
        self.node.run(self.slot.set_egress(self.egress))

    def open_socket(self, kind=socket.SOCK_STREAM, protocol=0, family=socket.AF_INET):
        with self.namespace.entered():
            made = self._undo.enter_context(socket.socket(family, kind, protocol))
        made.settimeout(SECONDS)
        return made

    def connect(self, address, port=ECHO_PORT, kind=socket.SOCK_STREAM):
        connection = self.open_socket(kind)
        connection.connect((address, port))
        return connection

    def reaches(self, address):
        """A refusal must be told. Silence raises `TimeoutError`."""
        try:
            connection = self.connect(address, HTTP_PORT)
        except ConnectionRefusedError:
            return False
        with connection, connection.makefile("rb") as page:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert page.read().endswith(GREETING)
        return True

    def ask(self, name, kind="A", *, tcp=False):
        send = dns.query.tcp if tcp else dns.query.udp
        with self.namespace.entered():
            return send(dns.message.make_query(name, kind), GATEWAY, SECONDS)

    def resolve(self, name, **options):
        reply = self.ask(name, **options)
        assert reply.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)
        return [record.address for records in reply.answer for record in records]

    def downloads(self, address):
        return self._exchange(address, "GET /large").endswith(LARGE)

    def uploads(self, address):
        digest = hashlib.sha256(LARGE).hexdigest().encode()
        return self._exchange(address, "POST /", LARGE).endswith(digest)

    def _exchange(self, address, asked, body=b""):
        head = f"{asked} HTTP/1.0\r\nHost: {address}\r\nContent-Length: {len(body)}\r\n\r\n"
        with self.connect(address, HTTP_PORT) as connection, connection.makefile("rb") as reply:
            connection.sendall(head.encode() + body)
            return reply.read()


def _open_tap(name, undo):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    undo.callback(os.close, tap)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP_NO_PI))
    return tap


def echoes(connection, data=b"ping"):
    """A refusal must be told. Silence raises `TimeoutError`."""
    try:
        connection.sendall(data)
        return connection.recv(65536) == data
    except TimeoutError:
        raise
    except OSError:
        return False


@contextmanager
def _cable(near, far):
    unplugged = os.eventfd(0)

    def carry():
        waiting = select.poll()
        for descriptor in (near, far, unplugged):
            waiting.register(descriptor, select.POLLIN)
        while unplugged not in (ready := dict(waiting.poll())):
            for end in ready:
                os.write(far if end == near else near, os.read(end, 65536))

    thread = threading.Thread(target=carry)
    thread.start()
    try:
        yield
    finally:
        os.eventfd_write(unplugged, 1)
        thread.join(SECONDS)
        os.close(unplugged)
