"""How a client learns of the callers on its tunnels, in sandboxes that it may never have heard of.

A sandbox's record names the client of each of its tunnels. The node publishes a `Caller` on that
client's channel in Redis, again and again, until the client answers on the data port.
"""

from typing import Annotated, Literal

from pydantic import Field

from aenv_broker.rpc import Done, Method
from aenv_broker.schema import Id, Model
from aenv_tasks.catalog import SandboxRequest
from aenv_tasks.data_port import ConnectionRequest, GuestReply

MAX_CALLERS = 128
"""Of one sandbox at once. envd holds half as many, so only a guest that lies gets here."""


def channel_of(client: str) -> str:
    return f"aenv:callers:{client}"


class Caller(Model):
    """A connection that a program in a guest has made to a tunnel's port."""

    format: Literal[1] = 1
    tunnel: Id
    node: str
    sandbox: Id
    generation: int
    connection: Id


class Answer(ConnectionRequest):
    is_open: bool
    """If not, the sandbox loses the tunnel."""


class TunnelFault(SandboxRequest):
    message: Annotated[str, Field(max_length=4096)]


ANSWER = Method("answer_caller", Answer, GuestReply)
REPORT_FAULT = Method("report_tunnel_fault", TunnelFault, Done)
