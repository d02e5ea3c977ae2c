"""Stacks and workers that are given a repository which is not theirs to use, or lose their own."""

import os
import signal
import time

import pytest
import yaml

from aenv_broker.home import read_refusal
from aenv_client import Fleet, State, errors
from tests.rigs import head_start
from tests.rigs.embedded import Embedded, frozen
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

SMALL = {
    "node": {"default_resources": {"memory_mb": 256}, "lost_after_seconds": 10},
    "stack": {"flower_enabled": False, "gateway_enabled": False},
}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    stack = Embedded(head_start.give_to_home(tmp_path_factory.mktemp("sharing") / "home"))
    with stack.running(**SMALL):
        yield stack


@pytest.fixture
def shared(first):
    return SMALL | {"storage": {"repository": str(first.home / "repository")}}


def test_a_second_fleet_is_refused_and_takes_nothing(first, shared, tmp_path):
    (config := tmp_path / "shared.yaml").write_text(yaml.safe_dump(shared))
    with Fleet.connect(first.redis_url) as fleet, fleet.job() as job:
        box = fleet.create(job=job).get()
        sh(box, "echo kept > /dev/shm/note")
        (snapshot := box.snapshot(job=job).get()).uploaded().get()
        box.pause(durability="repository").get()

        redis_address = first.redis_url.rpartition("@")[2]
        with pytest.raises(errors.RepositoryInUse, match=f"node node-1 on .*{redis_address}"):
            Fleet.local(config=config)

        box.resume().get()
        for each in (box, fleet.create(snapshot, job=job).get()):
            assert sh(each, "cat /dev/shm/note") == "kept"


def test_a_node_with_a_private_folder_is_refused(first, tmp_path):
    worker = Embedded(tmp_path / "home")
    refused = worker.aenv("worker", env={"AENV_REDIS_URL": first.redis_url}, timeout=120)
    last_line = refused.stderr.decode().splitlines()[-1]
    assert (refused.returncode, last_line.endswith("[wrong_repository]")) == (1, True), last_line
    assert f"which has {first.home}/repository, as node node-1" in last_line
    assert [node["id"] for node in first.json("status")["nodes"]] == ["node-1"]
    assert (worker.processes(), worker.mounts()) == ([], [])


@pytest.mark.long
def test_a_frozen_fleet_that_was_taken_over_stops_and_deletes_nothing(first, shared, tmp_path):
    second = Embedded(tmp_path / "home")
    (config := tmp_path / "shared.yaml").write_text(yaml.safe_dump(shared))
    refused = second.aenv("up", "--detach", "--config", config)
    assert (refused.returncode, b"[repository_in_use]" in refused.stderr) == (1, True)

    with Fleet.connect(first.redis_url) as fleet:
        box = fleet.create(paused_retention=8).get()
        sh(box, "echo kept > /dev/shm/note")
        box.pause(durability="repository").get()
    try:
        with frozen(*first.processes()):  # until its retention is over
            second.up(**shared)
            with Fleet.connect(second.redis_url) as fleet:
                fleet.sandbox(box.id).get().update(paused_retention="forever").get()
        eventually(lambda: not first.processes())
        assert isinstance(read_refusal(first.home / "refusal.json"), errors.RepositoryInUse)
        with Fleet.connect(second.redis_url) as fleet:
            (heir := fleet.sandbox(box.id).get()).resume().get()
            assert sh(heir, "cat /dev/shm/note") == "kept"
            heir.snapshot("theirs").get()
    finally:
        second.output("down")

    first.up(**SMALL)
    assert [each["name"] for each in first.json("snapshot", "list")] == ["theirs"]


@pytest.mark.long
def test_down_is_prompt_without_redis_and_s3_and_keeps_the_pauses(s3, tmp_path):
    stack = Embedded(tmp_path / "home")
    config = SMALL | {"storage": {"overlaybd": {"s3": s3.new_bucket()}}, "gateway": {"port": 0}}
    head_start.give_to_home(stack.home)
    with stack.running(**config):
        with Fleet.connect(stack.redis_url) as fleet:
            running = fleet.create().get()
            sh(running, "echo memory > /dev/shm/note; echo disk > /note")
            in_memory, on_node = running.fork(2).get()
            redis_pid = stack.json("status")["redis_pid"]
            with s3.down():
                on_node.pause(durability="node").get()
                in_memory.pause().get()
                os.kill(redis_pid, signal.SIGSTOP)
                began = time.monotonic()
                stack.output("down")
                print(f"down took {time.monotonic() - began:.1f} s")
                assert time.monotonic() - began < 60
        assert (stack.processes(), stack.mounts()) == ([], [])

        stack.up(**config)
        with Fleet.connect(stack.redis_url) as fleet:
            assert fleet.sandbox(running.id).get().info.state == State.FAILED
            for box in (in_memory, on_node):
                (woken := fleet.sandbox(box.id).get()).resume().get()
                assert sh(woken, "cat /dev/shm/note /note").split() == ["memory", "disk"]
