"""What the first release stored must go on opening.

`tests/released/scripts/write_fixtures.py` shows where the values come from.
"""

import asyncio
import fcntl
import json
import os
import shutil
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from blake3 import blake3
from redis import Redis

from aenv_broker.connection import connect
from aenv_broker.errors import JobEnded, SandboxFailed, SnapshotLost
from aenv_broker.home import Home
from aenv_broker.keys import KeyRecords, key_id
from aenv_broker.lifecycle import State
from aenv_broker.models import Resources
from aenv_broker.records import NodeRecords, SandboxRecords, SnapshotRecords
from aenv_broker.records.builds import BuildRecords
from aenv_broker.records.jobs import JobRecords
from aenv_broker.records.placement import Demand, Placement
from aenv_broker.settings import load_settings
from aenv_client.rollouts.declared import episodes_of
from aenv_client.rollouts.records import EpisodeRecord
from aenv_client.rollouts.result_file import open_results
from aenv_client.rollouts.task_file import read_tasks
from aenv_gateway.auth import Tokens
from aenv_gateway.control.idempotency import once
from aenv_gateway.control.metrics import _Sample
from aenv_gateway.notes import Notes, callers_metadata
from aenv_tasks.data_port import Launch
from aenv_workers.blockserver.cache import ChunkCache
from aenv_workers.machine.machine import Handover
from aenv_workers.sandboxes.records import RecordWriter
from aenv_workers.store.buckets.folder import FolderBucket
from aenv_workers.store.extents import BLOCK, Extents
from aenv_workers.store.formats import Filesystem, Template, WorkingSet
from aenv_workers.store.repository import Repository, filesystem_key, template_folder
from aenv_workers.store.staging import Staging
from tests.rigs.paths import RELEASED
from tests.rigs.reading import chain_of, read, reader_of
from tests.rigs.redis_server import running_redis

THEN = datetime(2026, 12, 25, tzinfo=UTC)
SIZE = Resources(vcpu=2, memory_mb=256)


@pytest.fixture
def copy_of(tmp_path):
    """Opening a file may also tidy it."""
    return lambda name: shutil.copytree(RELEASED / name, tmp_path / name)


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    with running_redis(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture
def wait():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def redis(redis_url, wait):
    """It holds the release's keys, and nothing else."""
    with Redis.from_url(redis_url) as plain:
        plain.flushall()
        writers = {
            "string": plain.set,
            "hash": lambda key, value: plain.hset(key, mapping=value),
            "set": lambda key, value: plain.sadd(key, *value),
            "list": lambda key, value: plain.rpush(key, *value),
            "zset": lambda key, value: plain.zadd(key, dict(value)),
        }
        for entry in map(json.loads, (RELEASED / "redis.jsonl").read_text().splitlines()):
            writers[entry["type"]](entry["key"], entry["value"])
            if entry["expires"]:
                plain.expire(entry["key"], 3600)
    yield (client := connect(redis_url))
    wait(client.aclose())


def test_a_snapshot_opens(staging):
    repository = Repository(FolderBucket(RELEASED / "repository"))
    manifest = repository.manifest("snap-1")
    assert (manifest.device_state, manifest.defaults.user) == (b"\xff\xfe devices", "root")
    disk = read(chain_of(reader_of(staging, repository), manifest.disk), 0, manifest.disk_bytes)
    assert disk == b"".join(byte * BLOCK for byte in (b"a", b"\0", b"b", b"\0"))


def test_the_rest_of_the_repository_opens():
    repository = Repository(FolderBucket(RELEASED / "repository"))
    assert [(use.name, use.snapshot) for use in repository.namings()] == [("ready", "snap-1")]
    assert repository.manifest("snap-1").snapshot.name == "ready"
    assert repository.manifest("paused-1").sandbox.portable
    template = repository.get(Template, f"{template_folder('app:1')}/x86_64")
    assert (template.id, template.startup.start, template.vcpu) == (
        "tpl-c3528d0b9a41a475",
        "serve",
        2,
    )
    assert repository.get(Filesystem, filesystem_key("a step")) == template.image.filesystem
    working_set = repository.get(WorkingSet, "working-sets/snap-1.disk")
    assert Extents.from_bytes(working_set.blocks).blocks().tolist() == [0, 2]
    assert repository.sweep().layers == {"layer-1"}


def test_sandboxes_records_open(redis, wait):
    records = SandboxRecords(redis)
    paused, running = wait(records.all())
    assert (running.id, running.state, running.node) == ("sb-running", "running", "node-1")
    assert (running.resources, running.created_at, running.job) == (SIZE, THEN, "job-open")
    assert (running.timeout, running.on_timeout) == (600, "pause_disk")
    assert (running.egress.allow, running.labels) == (("*.example.com",), {"rack": "a"})
    assert (paused.portable, paused.saved_as, paused.expires_at) == (True, "paused-1", THEN)
    assert {info.id for info in wait(records.owned_by("node-1"))} == {paused.id, running.id}
    failed = wait(records.get("sb-failed"))
    assert (failed.state, type(failed.cause.as_error())) == ("failed", SandboxFailed)
    assert wait(records.history(failed.id))[-1].endswith(" failed: lost")


def test_sandboxes_records_can_be_changed_and_keep_their_fences(redis, wait):
    records = SandboxRecords(redis)
    taken = wait(records.take_over(wait(records.get("sb-paused")), "node-2"))
    assert (taken.node, taken.epoch) == ("node-2", 2)
    revived = {"state": State.RUNNING, "cause": None, "epoch": 1, "revision": 9}
    assert not wait(records.put(wait(records.get("sb-failed")).model_copy(update=revived)))


def test_snapshots_records_open(redis, wait):
    records = SnapshotRecords(redis)
    ready = wait(records.get("ready"))
    assert (ready.id, ready.durability, ready.resources) == ("snap-1", "repository", SIZE)
    (staged,) = wait(records.staged_on("node-1"))
    assert (staged.name, staged.durability, staged.added_bytes) == ("latest", "node", BLOCK)
    assert wait(records.indexed_repositories()) == {"repository-1"}
    with pytest.raises(SnapshotLost):
        wait(records.get("snap-lost"))


def test_nodes_records_open(redis, wait):
    records = NodeRecords(redis)
    busy, draining = wait(records.all())
    assert (busy.id, busy.microvms, busy.allocated_mb, busy.max_microvms) == ("node-1", 1, 256, 8)
    assert str(busy.platform) == "qemu 7.2 (tcg) on x86_64, max"
    assert (busy.draining, draining.draining) == (False, True)
    node, key = wait(records.data_access("node-1"))
    assert (node.data_port, key) == (7000, "example")


def test_rooms_reservations_and_the_line_still_count(redis, wait):
    placement = Placement(redis)
    assert wait(NodeRecords(redis).reserved_on("node-1")) == 1
    assert wait(placement.is_awaited("node-1"))
    wait(placement.leave("place-1"))
    assert wait(placement.ask(Demand(["sb-new"], 256, labels={"rack": "a"}))).nodes == ["node-1"]


def test_jobs_records_open(redis, wait):
    records = JobRecords(redis)
    (job,) = wait(records.all())
    assert (job.id, job.name, job.host, job.lease) == ("job-open", "sweep", "trainer", 30)
    assert wait(records.members(job.id, 10)) == (["sb-running"], ["snap-staged"])
    with pytest.raises(JobEnded, match="was cancelled"):
        wait(records.require_open("job-ended"))


def test_a_builds_record_log_and_upload_open(redis, wait):
    records = BuildRecords(redis)
    (build,) = wait(records.all())
    assert (build.template, build.tags, build.vcpu) == ("app", ["1"], 2)
    assert (build.state, build.cause.message, build.failed_at) == ("failed", "exit 2", 1)
    assert [(x.at, x.place, x.text, x.is_error) for x in wait(records.log(build.id, 0, 10))] == [
        (THEN, "base", "FROM base", False),
        (THEN, 1, "no makefile", True),
    ]
    upload = wait(records.upload("app", "abc"))
    assert (upload.node, upload.boot_id, upload.upload_id) == ("node-1", "boot-1", "upload-1")
    assert wait(records.builder("app", "node-2")) == "node-1"


def test_a_key_works_and_a_revoked_one_does_not(redis, wait):
    records = KeyRecords(redis)
    (key,) = wait(records.all())
    assert (key.id, key.name, key.admits("an example")) == (key_id("an example"), "ci", True)
    assert not wait(records.find(key_id("a revoked example"))).admits("a revoked example")


def test_a_repeated_request_gets_its_first_answer_whose_tokens_hold(redis, redis_url, wait):
    request = SimpleNamespace(
        headers={"idempotency-key": "first try"},
        scope={"path": "/sandboxes"},
        body=lambda: asyncio.sleep(0, b"{}"),
    )
    answer = wait(once(SimpleNamespace(redis=redis), request, lambda: pytest.fail("made again")))
    tokens = wait(Tokens.of_fleet(redis, redis_url))
    assert json.loads(answer.body) == {
        "sandboxID": "sb-running",
        "access": tokens.access("sb-running"),
        "traffic": tokens.traffic("sb-running"),
    }


def test_the_gateways_notes_and_samples_open(redis, wait):
    info = wait(SandboxRecords(redis).get("sb-running"))
    assert Notes.of(info) == Notes(public=True, alias="app")
    assert callers_metadata(info) == {"owner": "ada"}
    sample = _Sample.model_validate_json(wait(redis.lindex("aenv:samples:sb-running", 0)))
    assert (sample.at, sample.figures.cpu_percent) == (THEN.timestamp(), 12.5)


def test_what_was_staged_opens(copy_of, repository):
    folder = copy_of("node/staging")
    stamp, this_boot = folder / "boot_id", Path("/proc/sys/kernel/random/boot_id").read_text()
    stamp.write_text(stamp.read_text().replace(stamp.read_text().strip(), this_boot.strip()))
    os.utime(*folder.glob("*.data"), (THEN.timestamp(),) * 2)  # git keeps no times
    (staging := Staging(folder)).prepare()
    (manifest,) = staging.manifests()
    assert (manifest.id, manifest.snapshot.name) == ("snap-staged", "latest")
    with staging.reading(*manifest.disk) as (layer, _):
        assert Extents.from_bytes(layer.zeros).blocks().tolist() == [2]
    disk = read(chain_of(reader_of(staging, repository), manifest.disk), 0, manifest.disk_bytes)
    assert disk == b"s" * BLOCK + bytes(3 * BLOCK)
    assert staging.discards() == ["snap-deleted"]


def test_a_cached_chunk_is_found(copy_of):
    chunk = b"c" * BLOCK
    assert ChunkCache(copy_of("node/cache/disk"), 1 << 20, 0).get(blake3(chunk).digest()) == chunk


def test_the_nodes_own_record_is_replayed_to_an_empty_redis(copy_of, redis, wait):
    wait(redis.flushall())
    records, admission = SandboxRecords(redis), SimpleNamespace(load=None)
    wait(RecordWriter(records, admission, copy_of("node/records")).replay("node-1"))
    (info,) = wait(records.all())
    assert (info.id, info.state, info.epoch, info.revision) == ("sb-running", "running", 1, 2)


def test_what_lies_beside_a_vmm_opens():
    folder = RELEASED / "node/vms/vm-1"
    handover = Handover.read(SimpleNamespace(folder=folder))
    assert (handover.owner, handover.spec.resources) == ("sb-running", SIZE)
    assert handover.spec.disk == Path("/exports/disk")
    assert handover.state.device_state == b"\xff\xfe devices"


def test_a_guests_note_of_a_command_opens():
    launch = Launch.model_validate_json((RELEASED / "guest/launch.json").read_bytes())
    assert (launch.command, launch.env, launch.tag) == (["sleep", "9"], {"A": "1"}, "nap")
    assert (launch.cwd, launch.user) == ("/work", "user")


def test_a_stack_that_still_runs_is_found(copy_of):
    home = Home(copy_of("home"))
    with home.lock_file.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stack = home.running_stack()
    assert (stack.pid, stack.ready, stack.nodes) == (4240, True, ["node-1"])
    assert stack.redis_url == "redis://:example@127.0.0.1:6379/0"
    assert stack.api_url == "http://127.0.0.1:8000"


def test_a_config_file_with_every_key_keeps_every_value():
    def flat(section, prefix=""):
        for key, value in section.items():
            if isinstance(value, dict):
                yield from flat(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    file = RELEASED / "home/agentenv.yaml"
    written = dict(flat(yaml.safe_load(file.read_text())))
    loaded = dict(flat(load_settings(file, environ={}).model_dump(mode="json")))
    assert {key: loaded[key] for key in written} == written
    assert loaded["storage.overlaybd.s3.bucket"] == "sandboxes"


def test_a_results_file_keeps_all_but_the_infrastructures_error(copy_of):
    folder = copy_of("rollout")
    lines = (out := folder / "results.jsonl").read_text().splitlines()
    with open_results(out, episodes_of(*read_tasks(folder / "tasks.jsonl"))) as results:
        assert results.done == {
            ("sort", "1", 1): (0.5, None),
            ("sort", "crash", 1): (None, "guest"),
        }
    assert out.read_text().splitlines() == lines[:2]
    assert results.superseded_path.read_text().splitlines() == lines[2:]
    graded = EpisodeRecord.model_validate_json(lines[0])
    assert (graded.grade.stdout, graded.retried) == ("0.5\n", ("node_unavailable",))
    assert graded.metadata == {"split": "train"}
