"""Speaking to an E2B sandbox's data plane without the SDK, which hides some of the wire."""

import json
import struct

import httpx


def sandbox_client(sandbox, url=None):
    return httpx.Client(
        base_url=url or sandbox.envd_api_url,
        headers={
            "E2b-Sandbox-Id": sandbox.sandbox_id,
            "X-Access-Token": sandbox._envd_access_token,
        },
        limits=httpx.Limits(max_connections=None),
        timeout=300,
        trust_env=False,
    )


def frame(message):
    """The arguments of a request that opens a stream."""
    text = json.dumps(message).encode()
    headers = {"Content-Type": "application/connect+json"}
    return {"content": struct.pack(">BI", 0, len(text)) + text, "headers": headers}


def frames_in(response):
    unread = bytearray()
    for piece in response.iter_bytes():
        unread += piece
        while len(unread) >= (end := 5 + int.from_bytes(unread[1:5])):
            yield json.loads(unread[5:end])
            del unread[:end]
