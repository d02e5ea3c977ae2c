"""Reading a message in version 2 of Celery's protocol, as it stands on a queue in Redis."""

import base64
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from kombu import compression
from kombu.utils.json import loads

from aenv_broker.errors import InvalidRequest
from aenv_tasks.canvas import context_of

MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Message:
    name: str
    request: Any
    """Celery's, which has the task's id and what follows it."""
    args: list[Any]
    kwargs: dict[str, Any]
    eta: float = 0
    expires: float = float("inf")
    fault: InvalidRequest | None = None

    @classmethod
    def read(cls, text: bytes) -> Self | None:
        """None if it has not even an id, under which to say what is wrong."""
        match envelope := _parsed(text):
            case {"headers": {"id": str(), "task": str(name)} as headers, "properties": dict(ours)}:
                pass
            case _:
                return None
        try:
            if len(text) > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
            if envelope.get("content-type") != "application/json":
                raise ValueError("its serializer must be json")
            body = base64.b64decode(envelope["body"])
            if method := headers.get("compression"):
                body = compression.decompress(body, method)
            args, kwargs, followers = loads(body)
            times: dict[str, Any] = {
                key: datetime.fromisoformat(headers[key]).timestamp()
                for key in ("eta", "expires")
                if headers.get(key)
            }
            request = context_of(headers, ours, followers)
            return cls(name, request, list(args), dict(kwargs), **times)
        except Exception as error:  # noqa: BLE001 (each decoder has errors of its own)
            fault = InvalidRequest(f"the message of {name} cannot be read: {error}")
            return cls(name, context_of(headers, ours, None), [], {}, fault=fault)


def _parsed(text: bytes) -> Any:
    try:
        return loads(text)
    except (ValueError, RecursionError):
        return None
