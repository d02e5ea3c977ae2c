"""Detached batches."""

import json
import random
import shutil

import pytest

from aenv_broker.records.batches import BatchRecords
from aenv_client import errors
from aenv_client.runner import service
from tests.client.runner.conftest import ROOM
from tests.rigs.embedded import Embedded, frozen
from tests.rigs.oci import busybox_image, write_layout
from tests.rigs.runners import running_runner
from tests.rigs.waiting import eventually


@pytest.fixture
def command(cluster, fleet, tmp_path):
    (command := Embedded(tmp_path / "home")).env["AENV_REDIS_URL"] = cluster.redis_url
    return command


def stored(cluster):
    return [each.key for top in ("batches", "batch-data") for each in cluster.bucket.list(top)]


def is_idle(fleet):
    return not (fleet.sandboxes().get() or fleet.snapshots().get() or fleet.jobs().get())


def test_a_batch_needs_neither_its_client_nor_its_files(command, cluster, fleet, tmp_path):
    (given := tmp_path / "given").mkdir()
    (given / "data").mkdir()
    (given / "data/big").write_bytes(big := random.Random(1).randbytes((1 << 20) + 5000))
    (given / "data/link").symlink_to("/etc/passwd")
    (given / "check").write_text("#!/bin/sh\ntest -L /work/link && grep -q right /work/out\n")
    (given / "check").chmod(0o755)
    task = {
        "id": "../é",
        "image": f"oci:{write_layout(given / 'layout', busybox_image())}",
        "files": {"/work": {"from": "data"}},
        "cwd": "/work",
        "variants": ["echo right | tee out", "echo wrong > out"],
        "collect": ["/work", "/absent"],
        "grade": {
            "command": "/check",
            "paths": ["/work/out"],
            "files": {"/check": {"from": "check"}},
        },
        "metadata": {"large": "x" * (1 << 20)},
    }
    (given / "tasks.jsonl").write_text(json.dumps(task))
    batch = command.output("rollout", given / "tasks.jsonl", "--detach")
    shutil.rmtree(given)

    lines = command.output("batch", "results", batch, "--follow", "--files", "got").splitlines()
    right, wrong = sorted(map(json.loads, lines), key=lambda result: result["variant"])
    assert (right["reward"], wrong["reward"], right["act"]["stdout"]) == (1, 0, "right\n")
    assert (right["metadata"], right["files"]["/absent"]) == (task["metadata"], None)
    assert [step["stage"] for step in right["transcript"]["steps"]] == ["act", "grade"]
    copy = tmp_path / right["files"]["/work"]
    assert copy.resolve().is_relative_to(tmp_path / "got")
    assert ((copy / "big").read_bytes(), str((copy / "link").readlink())) == (big, "/etc/passwd")

    shown = command.json("batch", "show", batch)
    assert (shown["state"], shown["done"], shown["mean_reward"]) == ("finished", 2, 0.5)
    assert command.output("batch", "list").split("\t")[:3] == [batch, "tasks.jsonl", "finished"]
    eventually(lambda: is_idle(fleet))
    eventually(lambda: [path.name for path in cluster.runner.home.glob("aenv-*/*")] == ["lock"])
    (usage,) = (item for item in fleet.store.usage().get().items if item.kind == "batch")
    assert (usage.name, usage.own_bytes > len(big)) == (batch, True)
    fleet.store.gc().get()
    assert len(command.output("batch", "results", batch).splitlines()) == 2
    command.output("batch", "delete", batch)
    assert (stored(cluster), cluster.redis.keys("aenv:batch*")) == ([], [])
    assert b"[not_found]" in command.aenv("batch", "results", batch).stderr


@pytest.mark.long
def test_runners_share_a_tasks_one_set_up(cluster, fleet, busybox, tmp_path):
    task = {"template": busybox, "setup": "hostname > /origin", "repeats": 6}
    broken = {"template": busybox, "setup": "echo no such package >&2; exit 3", "repeats": 2}
    cluster.runner.stop()
    try:
        with (
            running_runner(tmp_path / "a", fleet, AENV_RUNNER_SLOTS="1"),
            running_runner(tmp_path / "b", fleet, AENV_RUNNER_SLOTS="1"),
        ):
            batch = fleet.submit([task | {"variants": ["cat /origin; sleep 1"]}, broken]).get()
            eventually(lambda: len(fleet.jobs().get()) == 2)
            results = list(batch.results())
            eventually(lambda: is_idle(fleet))
    finally:
        cluster.runner.start()
    assert len({result.act.stdout for result in results if result.task == "1"}) == 1
    failures = [result.error for result in results if result.task == "2"]
    assert [(error.code, error.blame, error.stage) for error in failures] == [
        ("build_failed", "caller", "setup")
    ] * 2
    assert (batch.info.done, batch.info.caller_errors) == (8, 2)


def test_a_later_batch_gets_its_share_of_a_full_fleet(fleet, busybox):
    def running(name):
        boxes = (box for box in fleet.sandboxes().get() if box.info.state == "running")
        return [box for box in boxes if box.info.metadata["task"] == name]

    def submit(name):
        task = {"id": name, "template": busybox, "repeats": 1000, "variants": ["sleep 999"]}
        return fleet.submit([task], concurrency=1000).get()

    first = submit("first")
    eventually(lambda: len(running("first")) == ROOM)
    second = submit("second")
    eventually(lambda: second.refresh().get().running == ROOM // 2)
    for box in running("first"):
        eventually(lambda box=box: box.processes().get())[0].process.kill().get(propagate=False)
    eventually(lambda: len(running("first")) == len(running("second")) == ROOM // 2)

    eventually(lambda: first.refresh().get().done == ROOM)
    assert (first.cancel().get().state, len(list(first.results()))) == ("cancelled", ROOM)
    eventually(lambda: len(running("second")) == ROOM)
    fleet.cancel_job(running("second")[0].info.job).get()
    assert second.wait().get(60).state == "cancelled"
    eventually(lambda: is_idle(fleet))


def test_a_batch_survives_the_loss_of_all_of_rediss_data(cluster, fleet, busybox):
    task = {"template": busybox, "setup": "true", "variants": ["hostname"], "repeats": 2}
    ended = fleet.submit([task]).get()
    before = list(ended.results())
    eventually(lambda: any(key.endswith("/end") for key in stored(cluster)))
    running = fleet.submit([task] * 3, concurrency=1).get()
    results = iter(running.results())
    streamed = [next(results) for _ in range(3)]
    with cluster.redis_down(keep_data=False):
        pass
    streamed += results

    def by_key(results):
        return sorted(results, key=lambda result: result.key)

    assert [result.key for result in by_key(streamed)] == [
        (t, "1", r) for t in "123" for r in (1, 2)
    ]
    assert by_key(fleet.batch(running.id).get().results()) == by_key(streamed)
    assert [batch.info.done for batch in fleet.batches().get()] == [2, 6]
    assert by_key(ended.results()) == by_key(before)


def test_a_damaged_batch_fails_with_the_cause(cluster, fleet, busybox):
    cluster.runner.stop()
    try:
        batch = fleet.submit([{"template": busybox}]).get()
        cluster.bucket.put(f"batch-data/{batch.id}/page-0", b"{")
    finally:
        cluster.runner.start()
    with pytest.raises(errors.StorageError, match=r"page/0 .* is damaged"):
        list(batch.results())
    assert batch.info.state == "failed"


def test_cancelling_keeps_the_results_that_redis_has_lost(cluster, fleet, busybox):
    tasks = [{"template": busybox, "repeats": 2}, {"template": busybox, "variants": ["sleep 999"]}]
    batch = fleet.submit(tasks).get()
    eventually(lambda: batch.refresh().get().done == 2)
    cluster.runner.stop()
    try:
        cluster.redis.delete(*cluster.redis.keys(f"aenv:batch*:{batch.id}"))
        assert len(list(batch.results(follow=False))) == 2
        cluster.redis.setbit(f"aenv:batch-done:{batch.id}", 1, 0)  # only its last write
        cluster.redis.hincrby(f"aenv:batch:{batch.id}", "done", -1)
        assert (batch.cancel().get().done, len(list(batch.results()))) == (2, 2)
    finally:
        cluster.runner.start()


def test_a_batch_whose_header_is_damaged_is_listed_as_failed(cluster, fleet, busybox):
    sound = fleet.submit([{"template": busybox}]).get()
    cluster.bucket.put("batches/batch-0", b"{")
    assert {batch.id for batch in fleet.batches().get()} == {sound.id, "batch-0"}
    with pytest.raises(errors.StorageError, match="header of batch batch-0 is damaged"):
        list(fleet.batch("batch-0").get().results())
    fleet.batch("batch-0").get().delete().get()
    assert sound.wait().get(60).state == "finished"


def test_a_task_waits_while_its_runner_cannot_write_its_files(cluster, fleet, busybox, tmp_path):
    (tmp_path / "given").write_text("there")
    files = {"/given": {"from": tmp_path / "given"}}
    scratch = eventually(lambda: next(cluster.runner.home.glob("aenv-*/lock"), None)).parent
    scratch.rename(tmp_path / "away")
    batch = fleet.submit([{"template": busybox, "files": files, "variants": ["cat /given"]}]).get()
    eventually(lambda: "waits for its files" in cluster.runner.log.read_text())
    (tmp_path / "away").rename(scratch)
    assert [(result.act.stdout, result.retried) for result in batch.results()] == [("there", ())]


@pytest.mark.long
def test_a_runner_that_stops_costs_the_others_no_retry(cluster, fleet, busybox, tmp_path):
    task = {"template": busybox, "setup": "true", "variants": ["sleep 2"] * 3 + ["true"] * 5}
    cluster.runner.stop()
    try:
        with running_runner(tmp_path / "first", fleet, AENV_RUNNER_SLOTS="1") as first:
            batch = fleet.submit([task], retries=0).get()
            eventually(lambda: fleet.snapshots().get())
            with running_runner(tmp_path / "second", fleet, AENV_RUNNER_SLOTS="1"):
                eventually(lambda: len(fleet.jobs().get()) == 2)
                first.stop()
                assert [result.error for result in batch.results()] == [None] * 8
    finally:
        cluster.runner.start()


def test_a_runner_that_was_taken_for_dead_goes_on_with_the_batch(cluster, fleet, busybox):
    task = {"template": busybox, "variants": ["sleep 1"], "collect": ["/etc"], "repeats": 8}
    batch = fleet.submit([task], concurrency=ROOM).get()
    eventually(lambda: fleet.sandboxes().get())
    with frozen(cluster.runner.process.pid):
        (name,) = cluster.redis.zrange("aenv:runners", 0, -1)
        cluster.redis.zadd("aenv:runners", {name: -1})
        with service.running(fleet, "runner.other@here", slots=1):
            eventually(lambda: cluster.redis.keys("aenv:lost-runner:*"))
    assert (batch.wait().get(120).state, batch.info.done) == ("finished", 8)


@pytest.mark.parametrize("news", ["end_setup", "end_episode"])
def test_a_unit_is_kept_until_redis_knows_that_it_ended(cluster, fleet, busybox, monkeypatch, news):
    async def lost(*_):
        monkeypatch.undo()

    monkeypatch.setattr(BatchRecords, news, lost)
    cluster.runner.stop()
    try:
        with service.running(fleet, "runner.other@here", slots=1):
            assert fleet.submit([{"template": busybox}]).get().wait().get(30).done == 1
    finally:
        cluster.runner.start()


def test_bad_input_is_refused_and_leaves_nothing(cluster, fleet, tmp_path):
    for tasks, named in (
        ([{}, {"vcpu": 0}], "task 2: vcpu"),
        (["true"], "must be an object"),
        ([], "no tasks"),
        (tmp_path / "absent.jsonl", "No such file"),
        ([{"files": {"/a": {"from": tmp_path / "absent"}}}], "there is no file"),
    ):
        with pytest.raises(errors.InvalidRequest, match=named):
            fleet.submit(tasks).get()
    with pytest.raises(errors.InvalidRequest, match="a path or a list"):
        fleet.submit({"id": "one"})
    with pytest.raises(errors.NotFound):
        fleet.submit([{"image": f"oci:{tmp_path}/absent"}]).get()
    with pytest.raises(errors.NotFound, match="no batch"):
        fleet.batch("batch-unknown").get()
    with pytest.raises(errors.InvalidRequest):
        fleet.batch("../packs")
    assert (stored(cluster), fleet.batches().get()) == ([], [])
