"""Opening a connection to a node's data port."""

import asyncio
import ssl
from functools import cache
from hashlib import sha256

from aenv_broker import rpc
from aenv_broker.errors import NodeUnavailable
from aenv_broker.models import NodeInfo
from aenv_tasks.data_port import GREET, Greeting


async def open_data_connection(node: NodeInfo, key: str) -> rpc.Streams:
    """The caller sets the deadline. Only the holder of the node's certificate is told the key."""
    expected = node.data_fingerprint
    tls = _pinning_context() if expected else None
    _, writer = streams = await asyncio.open_connection(node.data_host, node.data_port, ssl=tls)
    if expected:
        certificate = writer.get_extra_info("ssl_object").getpeercert(binary_form=True)
        if sha256(certificate).hexdigest() != expected:
            writer.transport.abort()
            raise NodeUnavailable(
                f"{node.data_host}:{node.data_port} does not have the certificate of node "
                f"{node.id}: it is restarting, or node.advertise leads somewhere else"
            )
    await rpc.call_or_close(streams, GREET, Greeting(key=key))
    return streams


@cache
def _pinning_context() -> ssl.SSLContext:
    """A fingerprint stands in for the CA, the name and the dates."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
