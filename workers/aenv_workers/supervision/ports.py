"""Choosing loopback ports for a stack, so that stacks can start side by side."""

import socket
from contextlib import ExitStack

from aenv_broker.errors import SetupError

LOOPBACK = "127.0.0.1"
_TRIES = 20


def claim_port(preferred: int, held: ExitStack) -> int:
    """`preferred` if it is free, else any. Other stacks avoid it for as long as `held` is open."""
    for candidate in (preferred, *[0] * _TRIES):
        claim = held.enter_context(socket.socket(socket.AF_UNIX))
        try:
            with socket.create_server((LOOPBACK, candidate)) as probe:
                port: int = probe.getsockname()[1]
            claim.bind(f"\0aenv-port-{port}")
        except OSError:
            continue
        return port
    raise SetupError("found no free port on loopback")
