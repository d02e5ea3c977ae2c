"""E2B's control plane, through the real SDK."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

import e2b
import pytest
from e2b import AsyncSandbox, Sandbox, SandboxQuery, SandboxState
from e2b.exceptions import SandboxException, SandboxNotFoundException

from aenv_client import Egress
from tests.rigs import oci
from tests.rigs.embedded import frozen
from tests.rigs.guest import sh
from tests.rigs.registry import running_registry
from tests.rigs.waiting import eventually

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


@pytest.fixture
def inside(fleet):
    """A command's output, by a path that does not depend on the gateway."""
    return lambda box, command: sh(fleet.sandbox(box.sandbox_id).get(), command)


@pytest.fixture
def tag(request, fleet):
    """Metadata that tells this test's sandboxes from all others. They are killed afterwards."""
    yield (tag := {"test": request.node.name})
    for box in fleet.sandboxes().get():
        if tag.items() <= box.info.metadata.items():
            box.kill().get()


def listed(order=None, limit=None, **query):
    """The ids on each page."""
    pages, paginator = [], Sandbox.list(SandboxQuery(**query), limit=limit, order=order)
    while paginator.has_next:
        pages.append([info.sandbox_id for info in paginator.next_items()])
    return pages


def seconds_left(box):
    return (box.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_a_sandbox_is_what_was_asked_for_until_it_is_killed(new_sandbox, inside, stack):
    metadata = {"a b": "c&d=%25 é"}
    box = new_sandbox(timeout=900, metadata=metadata, envs={"GREETING": "it's $HOME"})
    info = box.get_info()
    assert (info.state, info.template_id, info.metadata) == ("running", "base", metadata)
    assert (info.cpu_count, info.memory_mb) == (1, 256)
    assert info.lifecycle == {"on_timeout": "kill", "auto_resume": False, "paused_retention": None}
    assert info.started_at + timedelta(seconds=900) <= info.end_at
    assert box.get_host(80) == f"80-{box.sandbox_id}.localhost:{urlsplit(stack.api_url).port}"
    assert box.traffic_access_token is None
    assert inside(box, 'echo "$GREETING" $(id -un) $PWD') == "it's $HOME user /home/user"
    assert listed(metadata=metadata) == [[box.sandbox_id]]

    assert box.kill() is True
    assert box.kill() is False
    assert listed(metadata=metadata) == [[]]
    calls = box.get_info, box.connect, box.pause, box.fork, box.create_snapshot, box.get_metrics
    for call in (*calls, lambda: box.set_timeout(5), lambda: box.update_network({})):
        with pytest.raises(SandboxNotFoundException):
            call()


def test_connecting_only_lengthens_a_timeout_and_setting_it_can_shorten_it(new_sandbox, api):
    box = new_sandbox(timeout=1000)
    end = box.get_info().end_at
    assert Sandbox.connect(box.sandbox_id, timeout=10).get_info().end_at == end
    box.connect(timeout=3000)
    assert 2000 < seconds_left(box) <= 3000
    box.set_timeout(500)
    assert seconds_left(box) <= 500
    assert api.post(f"/sandboxes/{box.sandbox_id}/refreshes", json={"duration": 900}).is_success
    assert 500 < seconds_left(box) <= 900
    box.set_timeout(0)
    gone = eventually(lambda: (reply := api.get(f"/sandboxes/{box.sandbox_id}")).is_error and reply)
    assert (gone.status_code, "its timeout ran out" in gone.json()["message"]) == (404, True)


def test_pausing_keeps_memory_and_tokens(new_sandbox, inside, api):
    box = new_sandbox(network={"allow_public_traffic": False})
    boot, route = inside(box, BOOT_ID), f"/sandboxes/{box.sandbox_id}"
    before = api.post(f"{route}/connect")
    assert box.pause(strict=True) is True
    assert box.pause() is False
    assert box.get_info().state == SandboxState.PAUSED
    with pytest.raises(SandboxException, match=r"409.*paused"):
        box.fork()
    with pytest.raises(SandboxException, match="only a reboot resizes"):
        box.connect(on_resume={"memory_mb": 384})

    with ThreadPoolExecutor() as threads:
        after = list(threads.map(lambda _: api.post(f"/v2{route}/connect"), range(3)))
    assert [reply.status_code for reply in (before, *after)].count(201) == 1
    assert [reply.json() for reply in after] == [before.json()] * 3
    assert before.json()["trafficAccessToken"] == box.traffic_access_token is not None
    assert inside(box, BOOT_ID) == boot

    assert api.post(f"{route}/resume").status_code == 409
    box.pause()
    assert api.post(f"{route}/resume", json={"autoPause": True}).status_code == 201
    assert box.get_info().lifecycle["on_timeout"] == "pause"


def test_a_timeout_can_pause_the_disk_alone_and_retention_counts_from_then(new_sandbox, inside):
    on_timeout = {"action": "pause", "mode": "filesystem"}
    box = new_sandbox(lifecycle={"on_timeout": on_timeout, "paused_retention": 7200})
    boot = inside(box, f"echo kept > note; {BOOT_ID}")
    assert box.get_info().paused_expires_at is None
    box.set_timeout(0)
    deleted_at = eventually(lambda: box.get_info().paused_expires_at)
    assert 3600 < (deleted_at - datetime.now(UTC)).total_seconds() <= 7200
    box.set_paused_retention(None)
    assert box.get_info().paused_expires_at is None
    with pytest.raises(SandboxException, match="pausedRetentionSeconds"):
        box.set_paused_retention(59)

    box.connect(request_timeout=600)
    assert inside(box, "cat note") == "kept"
    assert inside(box, BOOT_ID) != boot


@pytest.mark.long
@pytest.mark.parametrize("pause, resume", [("filesystem", "restore"), ("full", "reboot")])
def test_either_end_of_a_pause_can_drop_memory(new_sandbox, inside, pause, resume):
    box = new_sandbox()
    boot = inside(box, f"echo kept > note; sync; {BOOT_ID}")
    box.pause(mode=pause, request_timeout=600)
    box.connect(on_resume={"action": resume, "memory_mb": 320}, request_timeout=600)
    assert box.get_info().memory_mb == 320
    assert inside(box, "cat note") == "kept"
    assert inside(box, BOOT_ID) != boot


def test_traffic_wakes_a_sandbox_for_long_enough_to_be_answered(new_sandbox):
    box = new_sandbox(lifecycle={"on_timeout": "pause", "auto_resume": True})
    box.set_timeout(0)
    eventually(lambda: box.get_info().state == SandboxState.PAUSED)
    assert box.commands.run("echo awake").stdout == "awake\n"
    assert box.get_info().state == SandboxState.RUNNING
    assert seconds_left(box) > 100


def test_forks_are_listed_by_filter_order_and_page(new_sandbox, inside, tag, api):
    parent = new_sandbox(metadata=tag, network={"allow_public_traffic": False})
    inside(parent, "echo before > note")
    family = [parent, *parent.fork(count=2, timeout=700)]
    assert [inside(box, "cat note") for box in family] == ["before"] * 3
    assert 300 < seconds_left(family[1]) <= 700
    tokens = [t for box in family for t in (box.traffic_access_token, box._envd_access_token)]
    assert len(set(tokens) - {None}) == 6

    family.sort(key=lambda box: (box.get_info().started_at, box.sandbox_id))
    first, second, third = (box.sandbox_id for box in family)
    family[1].pause()
    assert listed(metadata=tag) == [[third, second, first]]
    assert listed(metadata=tag, order="asc", limit=2) == [[first, second], [third]]
    assert listed(metadata=tag, state=[SandboxState.RUNNING], limit=1) == [[third], [first]]
    assert listed(metadata=tag, state=[SandboxState.PAUSED], template="base") == [[second]]
    assert listed(metadata=tag, started_after=family[1].get_info().started_at) == [[third, second]]
    assert listed(metadata=tag, template="another") == [[]]
    assert listed(metadata=tag | {"absent": ""}) == [[]]
    older_route = api.get("/sandboxes", params={"metadata": f"test={tag['test']}"})
    assert [each["sandboxID"] for each in older_route.json()] == [third, first]


def test_snapshots_are_restored_listed_and_deleted_by_any_name(new_sandbox, inside, fleet):
    def names(**filters):
        paginator, found = box.list_snapshots(limit=2, **filters), []
        while paginator.has_next:
            found += (snapshot.snapshot_id for snapshot in paginator.next_items())
        return found

    box = new_sandbox(envs={"KEPT": "yes"})
    unnamed = box.create_snapshot()
    box.create_snapshot("team/snap-my_s:v1")
    inside(box, "echo later > note")
    named, plain = box.create_snapshot("team/snap-my_s:v1"), box.create_snapshot("plain")
    assert (unnamed.names, named.names) == ([], ["team/snap-my_s:v1"])
    assert plain.snapshot_id == "plain:default"
    assert fleet.snapshot("plain").get().info.sandbox == box.sandbox_id
    assert names()[:2] + names()[3:] == [s.snapshot_id for s in (plain, named, unnamed)]
    assert names(name="team/snap-my_s") == names(name=named.snapshot_id) == [named.snapshot_id]
    assert names(name="team/snap-my_s:v2") == []

    restored = new_sandbox(named.snapshot_id, metadata={"image": "the-original"})
    assert inside(restored, "echo $(cat note) $KEPT $(id -un)") == "later yes user"
    assert listed(template=named.snapshot_id) == [[restored.sandbox_id]]
    for snapshot in (unnamed, named, plain):
        assert Sandbox.delete_snapshot(snapshot.snapshot_id) is True
        assert Sandbox.delete_snapshot(snapshot.snapshot_id) is False
    assert names() == []
    with pytest.raises(SandboxException, match="404"):
        new_sandbox(unnamed.snapshot_id)


@pytest.mark.long
def test_a_snapshot_can_leave_memory_out(sandbox, fleet):
    snapshot = sandbox.create_snapshot("disk-alone", mode="filesystem", request_timeout=600)
    assert fleet.snapshot("disk-alone").get().info.disk_only
    Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_network_rules_become_the_egress_policy(new_sandbox, fleet):
    def policy():
        return fleet.sandbox(box.sandbox_id).get().info.egress

    box = new_sandbox(allow_internet_access=False, network={"mask_request_host": "app:${PORT}"})
    assert not policy().otherwise_open
    assert box.get_info().allow_internet_access is False

    rules = {"allow_out": ["Example.test", "192.0.2.1/32"], "deny_out": [e2b.ALL_TRAFFIC]}
    box.update_network(rules)
    assert (policy().allow, policy().otherwise_open) == (("example.test", "192.0.2.1"), False)
    kept = {"allow_public_traffic": True, "mask_request_host": "app:${PORT}"}
    assert box.get_info().network == rules | kept
    with pytest.raises(SandboxException, match="restrict nothing"):
        box.update_network({"allow_out": ["example.test"]})
    box.update_network({"allow_out": ["localhost", "127.0.0.1"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert not policy().needs_network
    box.update_network({})
    assert (policy(), box.get_info().network) == (Egress(default="open"), kept)


def test_metrics_are_the_guests_own_and_earlier_ones_are_kept(sandbox, inside):
    began = datetime.now(UTC)
    sample = sandbox.get_metrics()[-1]
    total_kb = int(inside(sandbox, "grep MemTotal /proc/meminfo").split()[1])
    assert (sample.cpu_count, sample.mem_total) == (1, total_kb << 10)
    assert 0 < sample.mem_used < sample.mem_total
    assert 0 < sample.disk_used < sample.disk_total
    assert sample in sandbox.get_metrics(start=began, end=datetime.now(UTC))
    assert sandbox.get_metrics(end=began - timedelta(days=1)) == []


@pytest.mark.long
def test_an_image_can_be_the_template_or_come_in_metadata(new_sandbox, inside, fleet, tmp_path):
    with running_registry(tmp_path) as registry:
        image = registry.push("team/app:1", oci.busybox_image(oci.layer(oci.file("mark", "ours"))))
        boxes = new_sandbox(image), new_sandbox(metadata={"image": image})
    for box in boxes:
        assert box.files.read("/mark") == "ours"
        assert inside(box, "echo $HOME") == "/home/user"
    fleet.delete_template(image).get()


def test_an_idempotency_key_makes_one_sandbox(tag, sandbox):
    def create(timeout=600):
        return Sandbox.create(timeout=timeout, metadata=tag, idempotency_key="once").sandbox_id

    with pytest.raises(SandboxException, match="404"):  # a failure leaves the key free
        Sandbox.create("no-such-template", idempotency_key="once")
    with ThreadPoolExecutor() as threads:
        ids = list(threads.map(create, [600] * 3))
    assert listed(metadata=tag) == [list({*ids, create()})]
    with pytest.raises(SandboxException, match=r"422.*different request"):
        create(timeout=601)


def test_a_sandbox_whose_caller_hung_up_is_killed(stack, fleet, tag, sandbox):
    def ours():
        boxes = fleet.sandboxes(ended=True).get()
        return [box.info.state for box in boxes if tag.items() <= box.info.metadata.items()]

    body, address = json.dumps({"metadata": tag}), urlsplit(stack.api_url)
    head = f"POST /v2/sandboxes HTTP/1.1\r\nHost: x\r\nX-API-Key: {stack.api_key}\r\n"
    with (
        frozen(stack.pid_of("blocks")),  # so that it cannot start before the caller has left
        socket.create_connection((address.hostname, address.port)) as caller,
    ):
        caller.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(ours)
    eventually(lambda: ours() == ["killed"])


def test_a_sandbox_made_by_the_client_is_served_whatever_its_metadata(fleet, tag):
    made = fleet.create(timeout=None, metadata=tag | {"aenv.gateway": "not ours"}).get()
    assert listed(metadata=tag) == [[made.id]]
    box = Sandbox.connect(made.id)
    assert box.get_info().metadata == tag
    assert box.traffic_access_token
    assert made.refresh().get().expires_at is None


REFUSALS = {
    "MCP servers": lambda: Sandbox.create(mcp={"any": {}}),
    "support volumeMounts": lambda: Sandbox.create(volume_mounts={"/data": "shared"}),
    "support volumes": lambda: e2b.Volume.create("shared"),
    "support secrets": lambda: e2b.Secret.list().next_items(),
    "support iam": lambda: Sandbox.create(
        iam={"tokens": {"aws": {"audience": "a", "token_type": "JWT-SVID"}}}
    ),
    "support rules": lambda: Sandbox.create(network={"rules": {"example.test": [{}]}}),
    "support egressProxy": lambda: Sandbox.create(
        network={"egress_proxy": {"address": "a.test:1"}}
    ),
    "exposeLocalhostPorts": lambda: Sandbox.create(network={"expose_localhost_ports": False}),
    "reserved": lambda: Sandbox.create(metadata={"aenv.gateway": "{}"}),
    "image on disk": lambda: Sandbox.create("oci:no-such-folder"),
    "no template or snapshot": lambda: Sandbox.create("misspelt"),
    "timeout": lambda: Sandbox.create(timeout=-1),
    "not a cursor": lambda: Sandbox.list(next_token="x").next_items(),
    "a snapshot's name": lambda: Sandbox.create_snapshot("sb-0", "two words"),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_done_is_refused_by_name(words):
    with pytest.raises(Exception, match=f"40[04].*{words}") as refusal:
        REFUSALS[words]()
    assert type(refusal.value).__module__.startswith("e2b")


def test_the_async_sdk_makes_every_call(tag, sandbox):
    async def scenario():
        box = await AsyncSandbox.create(metadata=tag, timeout=900)
        await box.set_timeout(800)
        await box.set_paused_retention(3600)
        await box.update_network({"allow_internet_access": False})
        assert (await box.get_metrics())[-1].cpu_count == 1
        assert await box.pause()
        await AsyncSandbox.connect(box.sandbox_id)
        info = await box.get_info()
        assert (info.state, info.lifecycle["paused_retention"]) == ("running", 3600)
        assert info.allow_internet_access is False

        (child,) = await box.fork(timeout=600)
        page = await AsyncSandbox.list(SandboxQuery(metadata=tag)).next_items()
        assert [info.sandbox_id for info in page] == [child.sandbox_id, box.sandbox_id]
        snapshot = await child.create_snapshot()
        assert await child.list_snapshots().next_items() == [snapshot]
        assert await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)
        assert await asyncio.gather(box.kill(), child.kill()) == [True, True]

    asyncio.run(scenario())
