"""What belongs to a job goes when the job does."""

import asyncio
import subprocess
import sys

import pytest

from aenv_client import Fleet, State, errors
from tests.rigs.cluster import running_cluster
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

OWNER = """
import sys, aenv_client
url, image, count = sys.argv[1:]
fleet = aenv_client.Fleet.connect(url)
job = fleet.job(lease=4)
boxes = [fleet.create(image, job=job).get()]
boxes[0].snapshot(job=job).get().uploaded().get()
while missing := int(count) - len(boxes):
    boxes += boxes[0].fork(min(missing, 16)).get()
for box in boxes[1::3]:
    box.pause().get()
for box in boxes[2::3]:
    box.pause(durability="repository").get()
print(job.id, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    with running_cluster(tmp_path_factory.mktemp("jobs"), s3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def node(cluster):
    return cluster.add_node()


@pytest.fixture(autouse=True)
def nothing_is_left(cluster, node):
    yield
    assert cluster.fleet.sandboxes().get() == cluster.fleet.snapshots().get() == []
    eventually(lambda: not (cluster.fleet.jobs().get() or node.traces() or cluster.saved()))
    assert cluster.redis.keys("aenv:job-*") == []


def test_closing_takes_its_sandboxes_their_forks_and_its_snapshots_and_no_more(fleet, busybox):
    bystander = fleet.create(busybox).get()
    with fleet.job("training é") as job:
        box = fleet.create(busybox, job=job).get()
        kept, temporary = box.snapshot().get(), box.snapshot("temporary", job=job.id).get()
        children = box.fork(2).get()
        children[0].pause(durability="repository").get()
        (info,) = fleet.jobs().get()
        assert (info.id, info.name, info.sandboxes, info.snapshots) == (job.id, "training é", 3, 1)

    assert {each.refresh().get().state for each in (box, *children)} == {State.KILLED}
    assert [snapshot.id for snapshot in fleet.snapshots().get()] == [kept.id]
    assert (job.ended, job.cancelled, job.close().get()) == ("was closed", False, None)
    for attempt in (
        fleet.create(busybox, job=job),
        fleet.create(kept, job=job),
        bystander.snapshot(job=job),
    ):
        with pytest.raises(errors.JobEnded, match="was closed"):
            attempt.get()
    with pytest.raises(errors.NotFound):
        fleet.snapshot(temporary.name).get()
    assert sh(bystander, "echo alive") == "alive"
    bystander.kill().get()
    kept.delete().get()


def test_another_process_can_list_and_cancel_it(cluster, fleet, node, busybox):
    address = {"AENV_REDIS_URL": cluster.redis_url}
    job = fleet.job("nightly")
    box = fleet.create(busybox, job=job).get()
    command = box.exec("sleep 999")
    listed = node.output("job", "list", "--open", env=address)
    assert listed.split("\t")[:3] == [job.id, "nightly", "open"]

    cancelling = node.aenv("job", "cancel", "job-unknown", job.id, env=address)
    assert (cancelling.returncode, b"no job 'job-unknown'" in cancelling.stderr) == (1, True)
    with pytest.raises(errors.SandboxKilled):
        command.get(60)
    assert box.refresh().get().cause.message == "its job was cancelled"
    eventually(lambda: job.cancelled)
    assert f"{job.id}\tnightly\t" in node.output("job", "list", env=address)
    assert job.id not in node.output("job", "list", "--open", env=address)


def test_it_ends_with_its_async_block_or_with_its_fleet(cluster, fleet, busybox):
    async def episode():
        async with fleet.job() as job:
            return await fleet.create(busybox, job=job)

    assert asyncio.run(episode()).refresh().get().state == State.KILLED
    with Fleet.connect(cluster.redis_url) as other:
        box = other.create(busybox, job=other.job()).get()
    assert fleet.sandbox(box.id).get().info.state == State.KILLED


@pytest.mark.parametrize("count", [4, pytest.param(50, marks=pytest.mark.long)])
def test_all_that_a_killed_process_had_goes_when_its_lease_ends(cluster, fleet, busybox, count):
    command = [sys.executable, "-c", OWNER, cluster.redis_url, busybox, str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        job = owner.stdout.readline().decode().strip()
        boxes = fleet.sandboxes().get()
        owner.kill()
    assert [box.info.job for box in boxes] == [job] * count
    assert {box.info.state for box in boxes} == {State.RUNNING, State.PAUSED}

    eventually(lambda: not fleet.jobs().get())
    endings = {(info.state, info.cause.message) for info in (b.refresh().get() for b in boxes)}
    assert endings == {(State.KILLED, "its job let its lease run out")}


@pytest.mark.parametrize(
    "terms", [{"lease": 0}, {"lease": 1}, {"lease": float("nan")}, {"name": "a\0"}, {"name": None}]
)
def test_bad_terms_are_refused(fleet, terms):
    with pytest.raises(errors.InvalidRequest, match=next(iter(terms))):
        fleet.job(**terms)
