"""Parts of E2B that aenv lacks. A 404 would not do: the SDKs take it for "nothing there"."""

from collections.abc import Awaitable, Callable

from aenv_gateway.e2b_wire import e2b_router
from aenv_gateway.errors import Unsupported

router = e2b_router()

_LACKING = {
    "volumes": ("/volumes", "/volumes/{rest:path}", "/volumecontent/{rest:path}"),
    "secrets": ("/secrets", "/secrets/{rest:path}"),
    "E2B's logs; use `aenv logs`": ("/sandboxes/{sandbox}/logs", "/v2/sandboxes/{sandbox}/logs"),
    "metrics for many sandboxes at once": ("/sandboxes/metrics",),
    "events and webhooks": ("/events/{rest:path}",),
    "E2B's unstable routes": ("/unstable/{rest:path}",),
}


def _refusal(what: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> None:
        raise Unsupported(f"aenv does not support {what}")

    return refuse


for _what, _paths in _LACKING.items():
    for _path in _paths:
        router.add_api_route(
            _path, _refusal(_what), methods=["GET", "POST", "PUT", "PATCH", "DELETE"]
        )
