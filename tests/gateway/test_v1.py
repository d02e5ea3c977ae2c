"""The plain API."""

import re

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import response_schema_conformance

from aenv_gateway.app import make_api
from aenv_gateway.guard import MAX_BODY_BYTES

OPERATIONS = [
    (path, method)
    for path, methods in make_api().openapi()["paths"].items()
    for method in methods
    if path.startswith("/v1/")
]


def ok(reply):
    assert reply.is_success, reply.text
    return reply.json()


def problem(reply):
    body = reply.json()
    assert body.keys() == {"code", "message", "retryable", "blame"}
    return reply.status_code, body["code"], body["blame"]


def test_a_sandbox_runs_forks_pauses_and_comes_back_from_a_snapshot(api, fleet, sandbox):
    def run(box, *cmd, **options):
        return ok(api.post(f"/v1/sandboxes/{box['id']}/exec", json={"cmd": cmd, **options}))

    asked = {"runtime": "firecracker", "resources": {"vcpu": 1, "memory_mb": 256}, "timeout": 900}
    box = ok(api.post("/v1/sandboxes", json=asked))
    route = f"/v1/sandboxes/{box['id']}"
    assert (box["state"], box["runtime"], box["image"]) == ("running", "qemu", "base")
    assert ok(api.get(route)) == box

    done = run(box, "sh", "-c", r"tee /note; printf 'é\377' >&2; exit 3", stdin="a $b")
    assert (done["stdout"], done["stderr"], done["exit_code"]) == ("a $b", "é\ufffd", 3)
    assert run(box, "sleep", "600", timeout=0.2)["timed_out"]
    snapshot = ok(api.post(f"{route}/snapshot", json={"description": "with a note"}))
    assert fleet.snapshot(snapshot["id"]).get().info.description == "with a note"
    copies = ok(api.post(f"{route}/fork", json={"count": 2}))["sandboxes"]
    copies.append(ok(api.post("/v1/sandboxes", json={"image": snapshot["id"]})))
    assert [run(copy, "cat", "/note")["stdout"] for copy in copies] == ["a $b"] * 3

    assert ok(api.post(f"{route}/pause"))["state"] == "paused"
    refused = api.post(f"{route}/exec", json={"cmd": "true"})
    assert problem(refused) == (409, "sandbox_paused", "caller")
    paused = ok(api.get("/v1/sandboxes?state=paused"))["sandboxes"]
    assert box["id"] in {each["id"] for each in paused} - {copy["id"] for copy in copies}
    assert {each["state"] for each in paused} == {"paused"}
    assert ok(api.post(f"{route}/resume"))["state"] == "running"
    page = ok(api.get("/v1/sandboxes?limit=2"))
    rest = ok(api.get("/v1/sandboxes", params={"after": page["next"]}))
    everything = [each["id"] for each in page["sandboxes"] + rest["sandboxes"]]
    assert (everything, rest["next"]) == ([each.id for each in fleet.sandboxes().get()], None)

    for each in (box, box, *copies):
        assert api.delete(f"/v1/sandboxes/{each['id']}").status_code == 204
    assert ok(api.get(route))["state"] == "killed"
    assert problem(api.post(f"{route}/fork")) == (404, "sandbox_killed", "caller")
    fleet.snapshot(snapshot["id"]).get().delete().get()


def test_nodes_and_the_gateways_own_notes(api, sandbox):
    (node,) = ok(api.get("/v1/nodes"))["nodes"]
    assert (node["id"], node["runtime"]) == ("node-1", "qemu")
    assert ok(api.get(f"/v1/sandboxes/{sandbox.sandbox_id}"))["metadata"] == {}


@pytest.mark.parametrize(
    "body, words",
    [
        ('{"resources": {"vcpus": 2}}', "resources.vcpus: unknown key"),
        ('{"resources": {"vcpu": 0}}', "resources.vcpu: .* greater than or equal to 1"),
        ('{"timeout": NaN}', "timeout: .* finite"),
        ('{"image": "\\ud800"}', "image: .* unicode"),
        ('{"metadata": {"\\ud800": ""}}', "metadata"),
        ('{"env": {"A=B": "secret"}}', "env"),
        ('{"egress": {"allow": ["http://x"]}}', "no scheme"),
        ('{"metadata": {"aenv.gateway": "{}"}}', "reserved"),
        ('{"image": "oci:no-such-folder"}', "image on disk"),
        ("{secret", "not JSON"),
        pytest.param("[" * 100_000, "nested more than 64 deep", id="deep"),
    ],
)
def test_a_bad_request_names_its_fault_and_no_value(api, body, words):
    as_curl_sends_it = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = api.post("/v1/sandboxes", content=body, headers=as_curl_sends_it)
    assert problem(reply) == (400, "invalid_request", "caller")
    assert re.search(words, reply.json()["message"])
    assert "secret" not in reply.text


def test_errors_have_one_form_wherever_they_arise(api, http):
    assert problem(http.get("/v1/nodes")) == (401, "unauthorized", "caller")
    assert problem(api.get("/v1/sandboxes/sb-0")) == (404, "not_found", "caller")
    assert problem(api.get("/v1/nothing")) == (404, "not_found", "caller")
    assert problem(api.put("/v1/nodes")) == (405, "wrong_method", "caller")
    chunks = (b" " * (MAX_BODY_BYTES // 4) for _ in range(5))
    assert problem(api.post("/v1/sandboxes", content=chunks)) == (413, "too_large", "caller")


def test_the_docs_cover_every_route_and_load_nothing(http, stack):
    assert http.get("/docs").headers["WWW-Authenticate"].startswith("Basic")
    page = http.get("/docs", auth=("", stack.api_key)).text
    assert [route for route in OPERATIONS if f"{route[1].upper()} {route[0]}<" not in page] == []
    assert set(re.findall('href="#(.*?)"', page)) <= set(re.findall('id="(.*?)"', page))
    assert "//" not in page
    assert http.get("/v1/nodes", auth=("", stack.api_key)).status_code == 401


@pytest.fixture(scope="module")
def schema(api):
    return schemathesis.openapi.from_dict(ok(api.get("/openapi.json")))


@pytest.fixture(scope="module")
def target(fleet, sandbox):
    with fleet.create(timeout=None, egress="closed").get() as box:
        yield box


def restrain(case, target):
    """Aim it at a real sandbox, and keep it from what takes a boot or many microVMs."""
    body = case.body if isinstance(case.body, dict) else {}
    if case.path == "/v1/batches" and body.get("tasks") and isinstance(body["tasks"], list):
        body["tasks"].append({"vcpu": 0})
    if "{id}" in case.path and case.method == "POST":
        case.path_parameters["id"] = target.id
    if body.get("resources") and body.get("image", "base") == "base":
        body["image"] = "no-such-template"
    if body.get("count") in range(2, 17):
        body["count"] = 1
    if case.path.endswith("/pause") and body.get("disk_only"):
        body["disk_only"] = False
    if case.path.endswith("/exec") and isinstance(body.get("timeout", 1), int | float):
        body["timeout"] = min(body.get("timeout", 1), 1)


@pytest.mark.parametrize("path, method", OPERATIONS)
def test_schemathesis_finds_no_server_error(stack, fleet, schema, target, path, method):
    operation = schema[path][method]
    valid, invalid = (operation.as_strategy(mode) for mode in GenerationMode)
    before = {box.id for box in fleet.sandboxes().get()}

    def send(case):
        restrain(case, target)
        reply = case.call(stack.api_url, headers={"X-API-Key": stack.api_key}, timeout=300)
        for box in fleet.sandboxes().get():  # so that there is never more than one of them
            if box.id not in before:
                box.kill().get()
        assert reply.status_code < 500, reply.text
        case.validate_response(reply, checks=[response_schema_conformance])

    quick = settings(phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    settings(quick, max_examples=6)(given(valid)(lambda case: send(case)))()
    if method == "post" or "parameters" in operation.definition.raw:
        settings(quick, max_examples=15)(given(invalid)(lambda case: send(case)))()
    for snapshot in fleet.snapshots().get():
        if snapshot.info.sandbox == target.id:
            snapshot.delete().get()
