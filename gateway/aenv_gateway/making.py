"""What both APIs mind when they make sandboxes."""

from collections.abc import Sequence

from starlette.requests import Request

from aenv_broker.concurrency import outcomes_of
from aenv_broker.errors import InvalidRequest, Revoked
from aenv_client import Sandbox
from aenv_client._local_images import LocalImage


def remote(source: str) -> str:
    """The client would read a local image from the gateway's own disk."""
    if LocalImage.parse(source):
        raise InvalidRequest("an image on disk cannot be named over HTTP: `aenv pull` it first")
    return source


async def kill_if_abandoned(request: Request, made: Sequence[Sandbox]) -> None:
    """A caller that has hung up will never learn their ids."""
    if await request.is_disconnected():
        await outcomes_of(box.kill() for box in made)
        raise Revoked("the caller hung up")
