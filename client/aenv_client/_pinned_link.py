"""Calls that build on each other's replies, as those of a stream or of a file's transfer do."""

from typing import TypeVar

from aenv_broker.errors import SandboxReset
from aenv_broker.rpc import Method
from aenv_client._data_link import DataLink
from aenv_tasks.data_port import GuestReply, GuestRequest

Q = TypeVar("Q", bound=GuestRequest)
R = TypeVar("R", bound=GuestReply)


class PinnedLink:
    """Its first reply pins it to the guest's generation.

    After a rollback or a reboot each call raises `SandboxReset`, so no offset or cursor is used in
    a guest for which it means something else.
    """

    def __init__(self, link: DataLink, node: str, generation: int | None = None) -> None:
        self.generation = generation
        self._link = link
        self._node = node

    async def call(self, method: Method[Q, R], request: Q) -> R:
        return self._pin(request, await self._link.call(self._node, method, self._stamp(request)))

    async def call_patiently(self, method: Method[Q, R], request: Q, *, repeatable: bool) -> R:
        stamped = self._stamp(request)
        reply = await self._link.call_patiently(self._node, method, stamped, repeatable=repeatable)
        return self._pin(request, reply)

    def _stamp(self, request: Q) -> Q:
        return request.model_copy(update={"generation": self.generation})

    def _pin(self, request: GuestRequest, reply: R) -> R:
        if self.generation not in (None, reply.generation):  # two first calls were under way
            raise SandboxReset(f"sandbox {request.sandbox} was rolled back or rebooted")
        self.generation = reply.generation
        return reply
