"""A task on its way to a node, or being done there."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aenv_broker.errors import AenvError
from aenv_broker.schema import Request
from aenv_client._operation import Operation
from aenv_tasks.catalog import DETOUR, Task

FIRST_RESEND_SECONDS = 3
_MAX_DETOURS = 8


@dataclass
class Sent:
    operation: Operation[Any]
    task: Task[Any, Any]
    request: Request
    node: str
    deadline: float
    convert: Callable[[Any], Any]
    report: Callable[[str], None] = lambda _: None
    detours: int | None = 0
    """How often it has been sent to another node, or None if it must not be."""
    sent_at: float = field(default_factory=time.monotonic)
    first_sent: float = field(default_factory=time.time)
    """In Unix seconds, from which its node counts its time in the queue."""
    in_outbox: bool = False
    resend_after: float = FIRST_RESEND_SECONDS
    bounced: AenvError | None = None
    """Its node did nothing, for a reason that another node may not have."""

    @property
    def id(self) -> str:
        """Of its task. Each detour has its own, as the first node may yet see the earlier one."""
        return f"{self.operation.id}{DETOUR}{self.detours}" if self.detours else self.operation.id

    @property
    def subject(self) -> str:
        """The sandbox or snapshot that it is about, if any."""
        return getattr(self.request, "sandbox", None) or getattr(self.request, "snapshot", "")

    @property
    def may_detour(self) -> bool:
        return self.detours is not None and self.detours < _MAX_DETOURS
