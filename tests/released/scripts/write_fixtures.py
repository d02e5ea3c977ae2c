"""How the fixtures other than `repository` were made: by the first release's own writers.

    Release(folder).python("write_fixtures.py", OUT, EMPTY_REDIS_URL)  # tests/rigs/release.py

Every value is made up. The gateway's token secret comes from the password `example`.
"""

# ruff would sort the modules that have since moved as another project's.
# ruff: noqa: I001

import asyncio
import json
import os
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import yaml
from blake3 import blake3

from aenv_broker.builds import BuildInfo, BuildLine, Upload
from aenv_broker.connection import connect
from aenv_broker.egress import Egress
from aenv_broker.home import StackInfo
from aenv_broker.keys import KeyRecords, key_id
from aenv_broker.lifecycle import State
from aenv_broker.models import (
    Fault,
    JobInfo,
    NodeInfo,
    Platform,
    Resources,
    SandboxInfo,
    SnapshotInfo,
)
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Demand, Placement
from aenv_broker.records.rooms import Load
from aenv_broker.records.sweeps import SweepRecords
from aenv_broker.settings import Settings
from aenv_client.rollouts.declared import episodes_of
from aenv_client.rollouts.result_file import Problem, Ran, Record, open_results
from aenv_client.rollouts.task_file import read_tasks
from aenv_gateway.control.metrics import _keep, _Sample
from aenv_gateway.control.once import once
from aenv_gateway.notes import Notes
from aenv_gateway.tokens import Tokens
from aenv_tasks.data_port import GuestMetrics, Launch
from aenv_workers.sandboxes.handover import Handover
from aenv_workers.sandboxes.journal import Journal
from aenv_workers.storage import staging as staging_module
from aenv_workers.storage.cache import ChunkCache
from aenv_workers.storage.extents import BLOCK, Extents
from aenv_workers.storage.formats import CommandDefaults, Manifest
from aenv_workers.supervision.launcher import _Traces
from aenv_workers.vmm.protocol import VmSpec

OUT, REDIS_URL = Path(sys.argv[1]), sys.argv[2]
THEN = datetime(2026, 12, 25, tzinfo=UTC)
PLATFORM = Platform(vmm="qemu", version="7.2", accelerator="tcg", architecture="x86_64", cpu="max")
SIZE = Resources(vcpu=2, memory_mb=256)
EGRESS = Egress(allow=["*.example.com"])
RUNNING = SandboxInfo(
    id="sb-running",
    state=State.RUNNING,
    node="node-1",
    vmm="qemu",
    source="app:1",
    resources=SIZE,
    platform=PLATFORM,
    egress=EGRESS,
    metadata={"owner": "ada"} | Notes(public=True, alias="app").as_metadata(),
    labels={"rack": "a"},
    job="job-open",
    created_at=THEN,
    timeout=600,
    on_timeout="pause_disk",
    revision=2,
)
SNAPSHOT = SnapshotInfo(
    id="snap-staged",
    name="latest",
    sandbox=RUNNING.id,
    job="job-open",
    node="node-1",
    platform=PLATFORM,
    resources=SIZE,
    egress=EGRESS,
    created_at=THEN,
    durability="node",
    added_bytes=BLOCK,
)


def changed(model, **changes):
    return model.model_validate(model.model_dump() | changes)


def folder(name):
    (path := OUT / name).mkdir(parents=True)
    return path


async def write_fleet(redis):
    nodes, placement = NodeRecords(redis), Placement(redis)
    node = NodeInfo(
        id="node-1",
        boot_id="boot-1",
        pid=4242,
        platform=PLATFORM,
        data_host="127.0.0.1",
        data_port=7000,
        max_microvms=8,
        labels={"rack": "a"},
    )
    await nodes.renew(node, "example", Load(microvms=1, allocated_mb=256), 60)
    await nodes.renew(changed(node, id="node-2"), "example", Load(), 60)
    await nodes.set_draining("node-2", True)
    await SweepRecords(redis).tick("node-1", 20)
    demand = Demand(["sb-placed"], 256, labels={"rack": "a"}, source="app:1")
    await placement.stand("place-1", demand.kind, (await placement.ask(demand)).ticket)

    jobs = JobRecords(redis)
    job = JobInfo(id="job-open", name="sweep", host="trainer", pid=7, created_at=THEN, lease=30)
    await jobs.renew(job)
    await jobs.renew(changed(job, id="job-ended"))
    await jobs.end("job-ended", "was cancelled")


async def write_sandboxes(redis):
    sandboxes, snapshots = SandboxRecords(redis), SnapshotRecords(redis)
    saved = {"state": "paused", "durability": "repository", "saved_as": "paused-1", "job": None}
    retained = {"paused_retention": 60, "expires_at": THEN}
    await sandboxes.put(RUNNING)
    await sandboxes.put(changed(RUNNING, id="sb-paused", **saved, **retained))
    await sandboxes.put(lost := changed(RUNNING, id="sb-failed", node="node-3", job=None))
    await sandboxes.write_off(lost, Fault(code="sandbox_failed", message="lost").as_error())

    uploaded = {"name": "ready", "durability": "repository", "job": None}
    await snapshots.add(SNAPSHOT)
    await snapshots.add(changed(SNAPSHOT, id="snap-1", **uploaded))
    await snapshots.add(lost := changed(SNAPSHOT, id="snap-lost", name=None, job=None))
    await snapshots.write_off(lost)
    await snapshots.mark_indexed("repository-1")


async def write_builds(redis):
    builds = BuildRecords(redis)
    asked = BuildInfo(id="build-1", template="app", tags=["1"], vcpu=2, created_at=THEN)
    await builds.add(asked)
    failed = (await builds.start(asked)).finished(Fault(code="build_failed", message="exit 2"), 1)
    lines = [
        BuildLine(at=THEN, place="base", text="FROM base"),
        BuildLine(at=THEN, place=1, text="no makefile", is_error=True),
    ]
    await builds.report(failed, 0, lines)
    await builds.builder("app", "node-1")
    await builds.add_upload(
        "app", "abc", Upload(node="node-1", boot_id="boot-1", parcel="upload-1")
    )


async def write_gateway(redis):
    keys = KeyRecords(redis)
    await keys.add("an example", "ci")
    await keys.add("a revoked example", "old")
    await keys.revoke(key_id("a revoked example"))

    tokens = await Tokens.of_fleet(redis, "redis://:example@127.0.0.1/0")
    issued = {"access": tokens.access(RUNNING.id), "traffic": tokens.traffic(RUNNING.id)}
    request = SimpleNamespace(
        headers={"idempotency-key": "first try"},
        scope={"path": "/sandboxes"},
        body=lambda: asyncio.sleep(0, b"{}"),
    )
    reply = {"sandboxID": RUNNING.id, **issued}
    await once(SimpleNamespace(redis=redis), request, lambda: asyncio.sleep(0, reply))

    figures = GuestMetrics(
        vcpu=2,
        cpu_percent=12.5,
        memory_bytes=256 << 20,
        memory_used_bytes=32 << 20,
        memory_cached_bytes=16 << 20,
        disk_bytes=1 << 30,
        disk_used_bytes=300 << 20,
    )
    await _keep(redis, f"aenv:samples:{RUNNING.id}", _Sample(at=THEN.timestamp(), figures=figures))


async def write_redis():
    async with connect(REDIS_URL) as redis:
        for write in (write_fleet, write_sandboxes, write_builds, write_gateway):
            await write(redis)
        readers = {
            "string": redis.get,
            "hash": redis.hgetall,
            "set": redis.smembers,
            "list": lambda key: redis.lrange(key, 0, -1),
            "zset": lambda key: redis.zrange(key, 0, -1, withscores=True),
        }
        with (OUT / "redis.jsonl").open("w") as file:
            for key in sorted(await redis.keys()):
                kind, expires = await redis.type(key), await redis.ttl(key) >= 0
                entry = {"key": key, "type": kind, "expires": expires}
                entry["value"] = await readers[kind](key)
                print(json.dumps(entry, default=sorted), file=file)


def write_node(scratch):
    staging_module._HOST_BOOT_ID = scratch / "boot_id"
    staging_module._HOST_BOOT_ID.write_text("00000000-0000-4000-8000-000000000000\n")
    (staging := staging_module.Staging(OUT / "node/staging")).prepare()
    (data := scratch / "data").write_bytes(b"s" * BLOCK)
    os.utime(data, (THEN.timestamp(),) * 2)
    first, third = (Extents.from_bytes(bytes([n, 0, 0, 0, n + 1, 0, 0, 0])) for n in (0, 2))
    manifest = Manifest(
        id=SNAPSHOT.id,
        created_at=THEN,
        platform=PLATFORM,
        resources=SIZE,
        balloon=True,
        defaults=CommandDefaults(shell=("/bin/sh", "-c"), env={"A": "1"}, user="root"),
        disk_bytes=4 * BLOCK,
        disk=(staging.add_layer(data, first, third),),
        memory=(),
        device_state=b"\xff\xfe devices",
        added_bytes=BLOCK,
        snapshot=SNAPSHOT,
    )
    staging.add_manifest(manifest)
    staging.note_discard("snap-deleted")

    chunk = b"c" * BLOCK
    ChunkCache(folder("node/cache/disk"), 1 << 20, 0).put(blake3(chunk).digest(), chunk)

    journal = Journal(folder("node/records"))
    journal.note(changed(RUNNING, state="resuming", revision=1))  # longer, so its end stays behind
    journal.note(RUNNING)

    vm = folder("node/vms/vm-1")
    spec = VmSpec(SIZE, balloon=True, disk=Path("/exports/disk"), memory=Path("/exports/memory"))
    Handover(owner=RUNNING.id, spec=spec, state=manifest).write(SimpleNamespace(folder=vm))
    _Traces(cgroups=[Path("/cgroups/vm-1")], pid=4243, start_time=99).write(vm)


def write_home():
    home = folder("home")
    stack = StackInfo(
        pid=4240,
        ready=True,
        redis_url="redis://:example@127.0.0.1:6379/0",
        redis_pid=4241,
        flower_url="http://127.0.0.1:5555",
        flower_user="aenv",
        flower_password="example",
        nodes=["node-1"],
        api_url="http://127.0.0.1:8000",
    )
    (home / "stack.json").write_text(stack.model_dump_json())
    s3 = {"endpoint": "http://127.0.0.1:9000", "bucket": "sandboxes", "prefix": "fleet-a"}
    settings = Settings(
        node={"labels": {"rack": "a"}, "default_resources": SIZE, "snapshot_cache_size_gb": 5},
        storage={"ublk": {"queue_depth": 64}, "overlaybd": {"cache_size_gb": 7, "s3": s3}},
        network={"default_egress": "closed"},
    )
    (home / "agentenv.yaml").write_text(yaml.safe_dump(settings.model_dump(mode="json")))


def write_rollout():
    rollout = folder("rollout")
    grade = {"command": "sh /grade", "paths": ["/work"], "reward": "last_line"}
    task = {
        "id": "sort",
        "cwd": "/work",
        "egress": {"allow": ["example.com"]},
        "setup": "touch words",
        "variants": ["sort -u words", {"id": "crash", "command": ["reboot"]}, "sort words"],
        "grade": grade | {"files": {"/grade": {"from": "grade.txt"}}},
        "metadata": {"split": "train"},
    }
    (rollout / "grade.txt").write_text("echo 0.5\n")
    (rollout / "tasks.jsonl").write_text(json.dumps(task) + "\n")
    wanted = episodes_of(*read_tasks(rollout / "tasks.jsonl"))
    flags = {"timed_out": False, "oom_killed": False, "truncated": False}
    ran = Ran(exit_code=0, seconds=0.25, stdout="0.5\n", stderr="", **flags)
    crashed = Problem(blame="guest", stage="act", code="guest_crashed", message="it rebooted")
    lost = Problem(blame="infrastructure", stage="act", code="sandbox_failed", message="lost")
    outcomes = (
        {"reward": 0.5, "act": ran, "grade": ran, "retried": ["node_unavailable"]},
        {"reward": None, "error": crashed},
        {"reward": None, "error": lost},
    )
    with open_results(rollout / "results.jsonl", wanted) as results:
        for (key, digest), outcome in zip(wanted.items(), outcomes, strict=True):
            shared = {"seconds": 1.5, "metadata": task["metadata"], "digest": digest}
            results.append(Record(**key._asdict(), **shared, **outcome))


write_home()
write_rollout()
with tempfile.TemporaryDirectory(dir=OUT) as scratch:
    write_node(Path(scratch))
asyncio.run(write_redis())
launch = Launch(command=["sleep", "9"], env={"A": "1"}, cwd="/work", user="user", tag="nap")
(folder("guest") / "launch.json").write_text(launch.model_dump_json())
