"""The data port's socket, and what keeps strangers from using it or listening in.

Each start of a node makes a new key and a new certificate. Clients learn both from Redis, which
they trust already, so there is no CA to run and nothing to renew.
"""

import secrets
import socket
import ssl
from dataclasses import dataclass, field
from hashlib import sha256
from ipaddress import ip_address

from aenv_broker.errors import SetupError, os_errors_as
from aenv_broker.settings import NodeSettings
from aenv_workers.system.children import memory_file
from aenv_workers.system.tools import find_tool, run_tool

_OPENSSL_SECONDS = 60
_SELF_SIGNED = (
    *("req", "-x509", "-subj", "/CN=aenv", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
    *("-nodes", "-keyout", "-"),
)


@dataclass(frozen=True)
class DataSocket:
    listener: socket.socket
    tls: ssl.SSLContext | None = None
    fingerprint: str | None = None
    key: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)


def listen(node: NodeSettings) -> DataSocket:
    with os_errors_as(SetupError, f"cannot listen on {node.listen}:{node.data_port}"):
        found = socket.getaddrinfo(node.listen, node.data_port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0])  # IPv4, if there are both
        listener = socket.create_server(address, family=family)
    # A node that advertises another address is reached through something that forwards to it.
    is_local = ip_address(address[0]).is_loopback and not node.advertise
    is_encrypted = not is_local if node.data_tls == "auto" else node.data_tls
    return DataSocket(listener, *_new_certificate()) if is_encrypted else DataSocket(listener)


def _new_certificate() -> tuple[ssl.SSLContext, str]:
    command = find_tool("openssl", "openssl"), *_SELF_SIGNED
    pem = run_tool(command, purpose="make the data port's certificate", timeout=_OPENSSL_SECONDS)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with memory_file(pem.encode()) as file:
        context.load_cert_chain(f"/proc/self/fd/{file}")
    certificate = ssl.PEM_cert_to_DER_cert(pem[pem.index(ssl.PEM_HEADER) :])
    return context, sha256(certificate).hexdigest()
