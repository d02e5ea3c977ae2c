"""Nothing opens without its key or token, and no secret is logged."""

import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

import e2b
import pytest
from fastapi.routing import iter_route_contexts

from aenv_gateway.app import make_api
from aenv_gateway.server.limits import MAX_HEAD_BYTES

ROUTES = sorted(
    (method, route.path)
    for route in iter_route_contexts(make_api().routes)
    for method in route.methods
    if route.path != "/health"
)
GUEST_ROUTES = [
    ("GET", "/health"),
    ("GET", "/files?path=/etc/hostname"),
    ("POST", "/files?path=/tmp/never-written"),
]


def guest_routes():
    """Every call in the SDK's own descriptions of the guest's services."""
    found = set()
    for stub in Path(e2b.__file__).parent.glob("envd/*/*_connect.py"):
        text = stub.read_text()
        found |= set(re.findall(r'"(/(?:process|filesystem)\.\w+/\w+)"', text))
    assert len(found) > 15
    return [*GUEST_ROUTES, *(("POST", path) for path in sorted(found))]


def test_every_api_route_refuses_all_but_a_key(http, stack, sandbox):
    assert {("POST", "/v2/sandboxes"), ("GET", "/v1/nodes"), ("GET", "/openapi.json")} < {*ROUTES}
    wrong = [
        {},
        {"X-API-Key": stack.api_key[:-1]},
        {"Authorization": "Bearer é".encode()},
        {"X-API-Key": sandbox._envd_access_token, "X-Access-Token": sandbox._envd_access_token},
    ]
    for method, path in ROUTES:
        url = re.sub("{.*?}", sandbox.sandbox_id, path)
        statuses = {http.request(method, url, headers=h, json={}).status_code for h in wrong}
        assert (method, path, statuses) == (method, path, {401})
    assert http.get("/health").json() == {"status": "ok"}


def test_a_token_opens_only_its_own_sandbox(http, stack, sandbox, new_sandbox):
    private = new_sandbox(network={"allow_public_traffic": False})
    (child,) = private.fork(timeout=1)
    others = [box._envd_access_token for box in (sandbox, child)]
    address = {"E2b-Sandbox-Id": private.sandbox_id}
    for token in ("", stack.api_key, private.traffic_access_token, *others):
        for method, path in guest_routes():
            reply = http.request(method, path, headers=address | {"X-Access-Token": token}, json={})
            assert (path, reply.status_code) == (path, 401)
    own = address | {"X-Access-Token": private._envd_access_token}
    assert http.get("/files?path=/etc/hostname", headers=own).status_code == 200

    def knock(token):
        headers = address | {"E2b-Sandbox-Port": "8123", "E2B-Traffic-Access-Token": token}
        return http.get("/", headers=headers).status_code

    assert {knock(t) for t in ("", private._envd_access_token, child.traffic_access_token)} == {403}
    assert knock(private.traffic_access_token) == 502  # let in, and nothing listens there


def test_a_page_from_any_origin_may_call_if_it_holds_a_key_or_signature(http, api, sandbox):
    page = {"Origin": "https://page.test"}
    asking = page | {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key, x-access-token, e2b-sandbox-id",
    }
    for reply, status in [
        (http.options("/v2/sandboxes", headers=asking), 200),
        (http.options("/files", headers=asking), 200),
        (api.get("/v2/sandboxes", headers=page), 200),
        (http.get(sandbox.download_url("/etc/passwd"), headers=page), 200),
        (http.get("/v2/sandboxes", headers=page), 401),
        (http.get("/files?path=/etc/passwd", headers=page), 401),
    ]:
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (status, "*")
        assert "Access-Control-Allow-Credentials" not in reply.headers


@pytest.mark.parametrize("port", ["0", "65536", "-1", "http", ""])
def test_a_port_that_cannot_be_is_refused(http, port):
    reply = http.get("/", headers={"E2b-Sandbox-Id": "sb-0", "E2b-Sandbox-Port": port})
    assert (reply.status_code, reply.json()["code"]) == (400, 400)


def test_headers_that_go_on_and_on_are_refused(stack):
    address = urlsplit(stack.api_url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as caller:
        caller.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(MAX_HEAD_BYTES + 1, b"x"))
        assert caller.makefile("rb").readline().startswith(b"HTTP/1.1 400")


def test_no_secret_or_command_reaches_a_log(stack, api, http, new_sandbox):
    box = new_sandbox(
        envs={"TOKEN": "hush-env"},
        metadata={"owner": "hush-metadata"},
        network={"allow_public_traffic": False},
    )
    box.commands.run("echo hush-command $TOKEN", envs={"OTHER": "hush-variable"})
    box.files.write("/tmp/file", "hush-content")
    signed = box.download_url("/tmp/file")
    assert http.get(signed).text == "hush-content"
    route = f"/v1/sandboxes/{box.sandbox_id}/exec"
    assert api.post(route, json={"cmd": ["echo", "hush-argument"]}).is_success
    assert api.post(route, json={"cmd": "hush-refused", "user": "nobody-at-all"}).is_error
    assert api.post(route, json={"cmd": "hush-invalid\0"}).is_error
    assert http.get("/v1/nodes", headers={"X-API-Key": "hush-wrong-key"}).is_error

    logs = "".join(log.read_text() for log in (stack.home / "logs").glob("*.log"))
    assert "listening on" in logs
    assert box.sandbox_id in logs
    secrets = [
        *("hush", "signature=", stack.api_key, urlsplit(stack.redis_url).password),
        *(box._envd_access_token, box.traffic_access_token),
    ]
    assert [secret for secret in secrets if secret in logs] == []
