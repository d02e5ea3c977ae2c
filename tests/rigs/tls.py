"""A private CA for the Redis and S3 of a test, and a capture of what crosses its links."""

import os
import socket
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

from tests.rigs.sentinels import make_certificate

_EVERY_PROTOCOL = 3
_SO_RCVBUFFORCE = 33


@contextmanager
def private_ca(folder, address="127.0.0.1"):
    """Meanwhile boto3 trusts it, here and in the processes that we start."""
    ca = make_certificate(folder, "ca")
    certificate, key = make_certificate(folder, "fleet", issuer=ca, address=address)
    with mock.patch.dict(os.environ, AWS_CA_BUNDLE=str(ca[0])):
        yield SimpleNamespace(ca=ca[0], certificate=certificate, key=key)


@contextmanager
def capturing(prefix):
    """Yields a growing buffer of the frames on this namespace's links whose names start so."""
    frames, ended = bytearray(), threading.Event()

    def capture():
        while not ended.is_set():
            with suppress(TimeoutError):
                frame, (link, *_) = tap.recvfrom(1 << 17)
                if link.startswith(prefix):
                    frames.extend(frame)

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 256 << 20)
        tap.settimeout(0.1)
        (thread := threading.Thread(target=capture)).start()
        try:
            yield frames
        finally:
            ended.set()
            thread.join()
