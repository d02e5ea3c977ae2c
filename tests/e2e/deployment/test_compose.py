"""The compose file's services as plain processes, with their metrics, their logs and Flower."""

import json
from contextlib import ExitStack

import e2b
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from aenv_broker.app import App, node_queue, worker_name
from aenv_client import Fleet, errors
from tests.rigs.browser import table_rows
from tests.rigs.compose import Compose
from tests.rigs.embedded import frozen
from tests.rigs.waiting import eventually

SECRET = "hunter2"
FINAL = {"SUCCESS", "FAILURE", "REVOKED"}


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    with ExitStack() as undo:
        (compose := Compose(tmp_path_factory.mktemp("compose"), undo)).up()
        compose.join("node-2")  # after Flower has started
        compose.await_health("node-2")
        yield compose


@pytest.fixture(scope="module")
def fleet(compose):
    with Fleet.connect(compose.redis_url) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def api(compose):
    key = {"Authorization": f"Bearer {compose.secrets['API_KEY']}"}
    url = f"http://127.0.0.1:{compose.ports['GATEWAY_PORT']}"
    with httpx.Client(base_url=url, headers=key, timeout=600, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def flower(compose):
    url = (
        f"http://aenv:{compose.secrets['FLOWER_PASSWORD']}@127.0.0.1:{compose.ports['FLOWER_PORT']}"
    )
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def box(fleet):
    return fleet.create(labels={"name": "node-1"}, env={"TOKEN": SECRET}, timeout=3600).get()


def scrape(api, **parameters):
    """A function that sums a metric's samples which have certain labels, or gives None."""
    text = api.get("/metrics", params=parameters).raise_for_status().text
    families = list(text_string_to_metric_families(text))
    assert len({family.name for family in families}) == len(families), "a family is split"
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(found) if found else None

    return total


def worker_of(fleet, node):
    return next(info.pid for info in fleet.nodes().get() if info.id == node)


def outcome_line(compose, operation, service="worker"):
    lines = eventually(lambda: compose.running[service].lines(operation=operation))
    (line,) = (line for line in lines if "outcome" in line)
    return line


def test_a_sandbox_runs_through_the_gateway_and_is_traced(compose, api):
    made = api.post("/v1/sandboxes", json={}).raise_for_status().json()
    path = f"/v1/sandboxes/{made['id']}"
    assert api.post(f"{path}/exec", json={"cmd": ["echo", "hi"]}).json()["stdout"] == "hi\n"
    api.delete(path).raise_for_status()

    def requests():
        return compose.running["gateway"].lines(sandbox=made["id"])

    eventually(lambda: len(requests()) == 3)
    assert [(line["method"], line["route"], line["status"]) for line in requests()] == [
        ("POST", "/v1/sandboxes", 201),
        ("POST", "/v1/sandboxes/{id}/exec", 200),
        ("DELETE", "/v1/sandboxes/{id}", 204),
    ]
    service = {"node-1": "worker"}.get(made["node"], made["node"])
    outcomes = [outcome_line(compose, line["operations"][-1], service) for line in requests()]
    assert [(o["task"], o["outcome"], o["sandbox"], o["node"]) for o in outcomes] == [
        (task, "ok", made["id"], made["node"]) for task in ("create", "exec", "kill")
    ]


def test_each_operation_is_timed_by_its_stages(compose, api, box):
    before = scrape(api)
    (snapshot := box.snapshot()).get()
    (child,) = (fork := box.fork(1)).get()
    child.pause(durability="repository").get()
    (resume := child.resume()).get()
    (refused := child.exec("true", user="nobody-at-all")).get(propagate=False)
    child.pause().get()
    capturing = {"freeze", "capture", "seal", "thaw"}
    starting = {"disk", "load", "agent"}  # and "vmm", unless it took a spare
    lines = [outcome_line(compose, each.id) for each in (snapshot, fork, resume)]
    assert outcome_line(compose, refused.id)["blame"] == "caller"
    after = scrape(api)

    def growth(name, **labels):
        return after(name, **labels) - (before(name, **labels) or 0)

    for line, stages in zip(lines, (capturing, capturing | starting, starting), strict=True):
        task = {"operation": line["task"], "node": line["node"]}
        assert growth("aenv_operations_total", outcome="ok", **task) == 1
        for metric, seconds in (("seconds", line["seconds"]), ("queue_seconds", line["queued"])):
            assert growth(f"aenv_operation_{metric}_sum", **task) == pytest.approx(
                seconds, abs=1e-5
            )
        for stage in stages:
            seconds = growth("aenv_operation_stage_seconds_sum", stage=stage, **task)
            assert 0 < seconds == pytest.approx(line["stages"][stage], abs=1e-5)
            assert seconds < line["seconds"]
    assert after("aenv_operation_stage_seconds_count", operation="create", stage="template")
    assert growth("aenv_operations_total", outcome="unknown_user", blame="caller") == 1
    assert [after("aenv_sandboxes", state=state) for state in ("running", "paused")] == [1, 1]
    overcommit = after("aenv_memory_overcommit_ratio", node="node-1")
    assert overcommit * after("aenv_host_memory_bytes", node="node-1") == pytest.approx(512 << 20)
    child.kill().get()


def test_a_node_that_lacks_a_snapshot_misses_its_cache(api, fleet, box):
    box.exec("head -c 2M /dev/urandom >/data; sync").get()
    (snapshot := box.snapshot().get()).uploaded().get()
    before = scrape(api)
    for node in ("node-1", "node-2"):
        copy = fleet.create(snapshot.id, labels={"name": node}).get()
        assert copy.exec("dd if=/data of=/dev/null iflag=direct bs=1M").get().exit_code == 0
        copy.kill().get()
    after = scrape(api)

    def growth(name, node):
        labels = {"node": node, "cache": "disk"}
        return after(f"aenv_cache_{name}", **labels) - before(f"aenv_cache_{name}", **labels)

    assert (
        growth("fetched_bytes_total", "node-2") >= 2 << 20 > growth("fetched_bytes_total", "node-1")
    )
    assert growth("misses_total", "node-2") > 0
    assert growth("hits_total", "node-1") > 0


def test_a_silent_node_does_not_stall_a_scrape(api, fleet, box):
    assert api.get("/metrics", headers={"Authorization": ""}).status_code == 401
    with frozen(worker_of(fleet, "node-1")):
        # It may be handed one of them as it freezes.
        waiting = [box.exec("true") for _ in range(3)]
        total = scrape(api, only="fleet")
    assert [total("aenv_node_up", node=node) for node in ("node-1", "node-2")] == [0, 1]
    assert total("aenv_queue_depth", node="node-1", lane="exec") >= 2
    assert total("aenv_queue_depth", node="node-2") == 0
    assert total("aenv_microvms_limit") == total("aenv_microvms_limit", node="node-2") == 64
    assert total("aenv_gateway_requests_total") is None
    assert [each.get().exit_code for each in waiting] == [0, 0, 0]

    total = scrape(api, only="gateway")
    assert total("aenv_gateway_requests_total", status="401") == 1
    assert total("aenv_node_up") is None


def test_flower_shows_every_node_queue_and_task_of_a_rollout(compose, fleet, flower, box, tmp_path):
    task = {
        "variants": ["touch /done", "true"],
        "grade": {"command": "ls /done", "paths": ["/done"]},
    }
    (tmp_path / "tasks.jsonl").write_text(json.dumps(task))
    batch = fleet.submit(tmp_path / "tasks.jsonl").get()
    assert batch.wait().get(600).mean_reward == 0.5
    eventually(lambda: not fleet.jobs().get())
    (pull := fleet.pull("no such:image")).get(propagate=False)
    (exited := box.exec("exit 3")).get()
    (failed := box.exec("true", user="nobody-at-all")).get(propagate=False)
    with frozen(worker_of(fleet, "node-1")):
        (revoked := box.exec("true")).revoke()
    assert isinstance(revoked.get(propagate=False), errors.Revoked)
    outcome_line(compose, revoked.id)

    def shown():
        return {id_: task["state"] for id_, task in flower.get("/api/tasks").json().items()}

    def logged():
        lines = (*compose.running["worker"].lines(), *compose.running["node-2"].lines())
        states = {"ok": "SUCCESS", "revoked": "REVOKED"}
        ended = [line for line in lines if "outcome" in line]
        units = dict.fromkeys((f"{batch.id}-{unit}" for unit in ("t0", "e0", "e1")), "SUCCESS")
        return units | {line["operation"]: states.get(line["outcome"], "FAILURE") for line in ended}

    eventually(lambda: shown() == logged())
    rows = table_rows(f"{flower.base_url}/tasks", tmp_path / "tasks.png")
    drawn = {row[1].split()[0]: row[2] for row in rows}
    assert len(drawn) == 15 and drawn.items() <= shown().items()
    assert (drawn[failed.id], drawn[revoked.id]) == ("FAILURE", "REVOKED")
    texts = {row[1].split()[0]: " ".join(row) for row in rows}
    assert "exit code 3" in texts[exited.id]
    assert "UnknownUser: the guest has no user ***" in texts[failed.id]
    assert "'image': 'no such:image'" in texts[pull.id]
    tasks = flower.get("/api/tasks").json()
    assert tasks[f"{batch.id}-e0"]["result"] == "reward 1.0"
    of_episode = [task for task in tasks.values() if "'episode': '1/2/1'" in task["kwargs"]]
    assert {"aenv.episode", "aenv.create", "aenv.exec"} <= {task["name"] for task in of_episode}
    (job,) = fleet.jobs(ended=True).get()
    for task in of_episode:
        assert batch.id in task["kwargs"] and job.id in task["kwargs"]
    rows = table_rows(f"{flower.base_url}/workers", tmp_path / "workers.png")
    workers = [worker_name(n.id, index) for n in fleet.nodes().get() for index in range(n.workers)]
    workers += fleet.runners().get()
    drawn = {row[0].replace(" ", ""): row[1] for row in rows}  # a name is drawn in parts
    assert drawn == dict.fromkeys(workers, "Online")
    rows = table_rows(f"{flower.base_url}/broker", tmp_path / "broker.png")
    lanes = [f"aenv.node-{number}.{lane}" for number in (1, 2) for lane in ("control", "exec")]
    assert [row[:2] for row in rows] == [[lane, "0"] for lane in (*lanes, "aenv.tasks")]


def test_nothing_secret_reaches_a_log_or_flower(compose, fleet, api, flower, box, tmp_path):
    assert box.exec(f"echo $TOKEN {SECRET}", env={"A": SECRET}).get().stdout.count(b"hunter2") == 2
    (tmp_path / "Dockerfile").write_text(f"FROM scratch\nCOPY {SECRET} /\n")
    for failing in (
        box.exec("true", user=SECRET),
        box.exec("true", cwd=f"/{SECRET}"),
        box.read_file(f"/{SECRET}"),
        fleet.build(tmp_path, name="broken"),
        fleet.tasks.exec.delay(box, f"echo {SECRET}", user=SECRET),
        fleet.tasks.read_file.delay(box, f"/{SECRET}/x"),
        fleet.tasks.exec.delay(box, "true", **{SECRET: 1}),
    ):
        assert SECRET in str(failing.get(120, propagate=False))
    for reply, status in (
        (api.post(f"/v1/sandboxes/{box.id}/exec", json={"cmd": "true", "user": SECRET}), 400),
        (api.post(f"/v1/sandboxes/{SECRET}/exec?{SECRET}", json={"cmd": SECRET}), 404),
        (api.get(f"/{SECRET}", headers={"Authorization": f"Bearer {SECRET}"}), 401),
        (api.get(f"/files?path=/{SECRET}&signature={SECRET}"), 401),
    ):
        assert reply.status_code == status
    url = str(api.base_url)
    through_e2b = e2b.Sandbox.connect(
        box.id, timeout=3600, api_url=url, sandbox_url=url, api_key=compose.secrets["API_KEY"]
    )
    through_e2b.files.write(f"/tmp/{SECRET}", SECRET)
    assert through_e2b.commands.run(f"cat /tmp/{SECRET}", envs={"A": SECRET}).stdout == SECRET
    start = {"sandbox": box.id, "route": "/process.Process/Start", "status": 200}
    (request,) = eventually(lambda: compose.running["gateway"].lines(**start))
    assert outcome_line(compose, request["operations"][0])["task"] == "spawn"
    # As from a newer client. Celery would log all of the message.
    with App(compose.redis_url, backend=None, max_retries=0) as app:
        app.send_task("aenv.new", [SECRET], argsrepr="", queue=node_queue("node-1", "control"))
    eventually(lambda: compose.running["worker"].lines(level="error"))

    pages = "/api/tasks", "/api/workers?refresh=1", "/worker/aenv@node-1", "/broker", "/metrics"
    texts = {page: flower.get(page).raise_for_status().text for page in pages}
    assert "broker_transport_options" in texts["/worker/aenv@node-1"]
    texts["metrics"] = api.get("/metrics").text
    for name in ("worker", "node-2", "runner", "gateway", "flower"):
        texts[name] = json.dumps(compose.running[name].lines())
    for secret in (SECRET, *compose.secrets.values()):
        assert [where for where, text in texts.items() if secret in text] == []


@pytest.mark.long
def test_a_lost_nodes_task_fails_in_flower(compose, fleet, flower):
    def shown():
        return flower.get("/api/tasks").json().get(command.id, {})

    command = fleet.create(labels={"name": "node-2"}).get().exec("sleep 999")
    eventually(lambda: shown().get("state") == "STARTED")
    compose.running["node-2"].process.kill()
    eventually(lambda: shown()["state"] in FINAL, interval=0.5)
    assert (shown()["state"], shown()["exception"]) == ("FAILURE", "NodeUnavailable")


def test_each_service_stops_cleanly_and_its_health_check_notices(compose, api):
    compose.running["node-2"].stop()
    for name in ("runner", "worker", "flower", "s3", "redis"):
        assert compose.running[name].stop() == 0
        assert not compose.is_healthy(name)
    assert not compose.is_healthy("gateway")  # it runs, without its Redis
    assert scrape(api)("aenv_redis_up") == 0
