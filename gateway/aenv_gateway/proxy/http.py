"""A request and its response, both streamed, and both at once."""

from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from aenv_broker.errors import AenvError
from aenv_gateway.proxy.headers import Fields, for_caller
from aenv_gateway.proxy.upstream import Upstream

_WITHOUT_BODY = (204, 304)


async def relay_http(
    upstream: Upstream, fields: Fields, scope: Scope, receive: Receive, send: Send
) -> None:
    fields = [*fields, *_framing(scope), (b"connection", b"close")]
    head, answered = upstream.head(scope["method"], scope, fields), False

    async def pass_request() -> None:
        with suppress(AenvError):  # a server may answer without reading it all
            await upstream.write(head)
            while (message := await receive())["type"] == "http.request":
                last = not message.get("more_body")
                await upstream.write(upstream.framed(message.get("body", b""), last=last))
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def pass_response() -> None:
        nonlocal answered
        response = await upstream.response()
        status = response.status_code
        headers = for_caller(response.headers, keeps_length=status not in _WITHOUT_BODY)
        answered = True
        await send({"type": "http.response.start", "status": status, "headers": headers})
        async for data in upstream.body():
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})

    try:
        await upstream.run(pass_response(), pass_request())
    except AenvError as error:
        if answered:  # leaving the response unfinished cuts the caller off, so that it can tell
            raise ClientDisconnect from error
        raise


def _framing(scope: Scope) -> Fields:
    given = dict(scope["headers"])
    if b"transfer-encoding" in given:
        return [(b"transfer-encoding", b"chunked")]
    return [(b"content-length", given[b"content-length"])] if b"content-length" in given else []
