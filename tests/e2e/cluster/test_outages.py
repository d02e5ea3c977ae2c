"""No order of stopping or losing Redis, S3 and the nodes loses what was reported as saved."""

import os
import random
import secrets
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from aenv_client import AenvError, Durability, State
from tests.rigs.cluster import running_cluster
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

SEED = int(os.environ.get("OUTAGES_SEED", 1))
ROUNDS = int(os.environ.get("OUTAGES_ROUNDS", 1))
LOST_AFTER = 6
PROMPTLY = 60


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    with running_cluster(tmp_path_factory.mktemp("outages"), s3) as cluster:
        terms = {"lost_after_seconds": LOST_AFTER, "release_after_seconds": 4}
        cluster.nodes = [cluster.add_node(**terms) for _ in range(2)]
        yield cluster


@pytest.fixture(autouse=True)
def nothing_is_left(cluster):
    yield
    clear(cluster)


def clear(cluster):
    await_nodes(cluster)
    for box in cluster.fleet.sandboxes().get():
        patiently(box.kill)
    for snapshot in cluster.fleet.snapshots().get():
        with suppress(AenvError):  # a Redis that went back in time may list a deleted one
            snapshot.delete().get()


def await_nodes(cluster):
    """Those that have exited are started again, as systemd would."""

    def all_serve():
        for node in cluster.nodes:
            if node.has_exited:
                node.launch()
        with suppress(AenvError):
            pids = {info.id: info.pid for info in cluster.fleet.nodes().get()}
            return all(pids.get(node.id) in node.processes() for node in cluster.nodes)

    eventually(all_serve, 120, 0.5)


def patiently(attempt):
    """Redis and the nodes need a moment to find each other again."""
    deadline = time.monotonic() + 60
    while isinstance(outcome := attempt().get(120, propagate=False), AenvError):
        if time.monotonic() > deadline:
            raise outcome
        time.sleep(0.5)
    return outcome


def marked(fleet, image, node):
    """A sandbox, with a secret in its memory and on its disk."""
    box = patiently(lambda: fleet.create(image, node=node.id))
    box.secret = secrets.token_hex(8)
    sh(box, f"echo {box.secret} | tee /dev/shm/secret > /secret; sync")
    return box


def secrets_in(box):
    script = "echo 3 > /proc/sys/vm/drop_caches; cat /dev/shm/secret /secret"
    return patiently(lambda: box.exec(script)).stdout.decode().split()


def assert_resumes(box):
    patiently(box.resume)
    assert secrets_in(box) == [box.secret] * 2


def test_a_pause_that_redis_never_heard_was_uploaded_resumes(cluster, fleet, busybox):
    node, _ = cluster.nodes
    box = marked(fleet, busybox, node)
    box.pause().get()
    with cluster.redis_down():
        eventually(cluster.saved)
        cluster.settle(node)
        assert node.stop() < PROMPTLY
    node.start()
    assert box.resume().get().state == State.RUNNING
    assert secrets_in(box) == [box.secret] * 2


@pytest.mark.long
def test_an_upload_outlasts_its_node_and_redis_going_back_in_time(cluster, fleet, busybox):
    node, other = cluster.nodes
    box = marked(fleet, busybox, node)
    box.snapshot("name").get().uploaded().get()
    cluster.redis.save()
    (snapshot := box.snapshot("name").get()).uploaded().get()
    box.pause(durability="repository").get()
    with cluster.redis_down(keep_data=False):
        lose_disk(node)
    eventually(lambda: fleet.sandbox(box.id).get().info.portable)
    assert_resumes(box)
    assert box.info.node == other.id
    assert [each.id for each in fleet.snapshots().get() if each.info.name] == [snapshot.id]


@pytest.mark.long
def test_a_stopped_node_is_awaited_and_its_pauses_outlast_a_reboot(cluster, fleet, busybox, s3):
    node, _ = cluster.nodes
    box = marked(fleet, busybox, node)
    with s3.frozen():
        box.pause().get()
        assert node.stop() < PROMPTLY
    time.sleep(2 * LOST_AFTER)
    assert box.refresh().get().durability == Durability.NODE
    assert (node.folder / "staging/boot_id").read_text() == "synced\n"
    for record in node.traces():  # which are not synced
        record.write_bytes(b"")
    cluster.redis.flushall()
    with cluster.redis_down():
        node.launch()
        eventually(lambda: (node.folder / "staging/boot_id").read_text() != "synced\n")
        eventually(lambda: (node.folder / "staging/boot_id").read_text() == "synced\n", 120)
        node.stop()
    node.start()
    assert_resumes(box)


def test_a_collection_spares_what_a_pause_on_an_absent_node_needs(cluster, fleet, busybox, s3):
    node, _ = cluster.nodes
    box = marked(fleet, busybox, node)
    box.pause(durability="repository").get()
    box.resume().get()
    eventually(lambda: not cluster.saved())
    with s3.down():
        box.pause(durability="node").get()
        with cluster.redis_down():
            assert node.stop() < PROMPTLY
    eventually(lambda: box.refresh().get(propagate=False) and box.info.state == State.FAILED, 60)
    patiently(fleet.store.gc)
    node.start()
    assert_resumes(box)


def lose_disk(node):
    settings = (node.home / "agentenv.yaml").read_text()
    node.destroy()
    node.home.mkdir()
    (node.home / "agentenv.yaml").write_text(settings)


class Round:
    """Faults begin and end at random, and sandboxes are paused and snapshotted in between."""

    def __init__(self, cluster, s3, rng, boxes):
        self.cluster, self.s3, self.rng = cluster, s3, rng
        self.unused = boxes
        self.faults = {}
        """For each part that is out, what brings it back."""
        self.paused, self.snapshots = {}, {}
        """What was reported, with its durability."""
        self.story = []

    def play(self):
        self.cluster.redis.save()
        try:
            self.save()
            for _ in range(12):
                self.rng.choices((self.save, self.flip, self.wait), (4, 5, 1))[0]()
        finally:
            for part in self.rng.sample(list(self.faults), len(self.faults)):
                self.mend(part)

    def flip(self):
        part = self.rng.choice(["redis", "s3", *(node.id for node in self.cluster.nodes)])
        if part in self.faults:
            return self.mend(part)
        if part == "redis":
            kind = self.rng.choice(("stop", "freeze", "empty", "rewind"))
            fault = self.redis_fault(kind)
        elif part == "s3":
            kind = self.rng.choice(("kill", "freeze"))
            fault = self.s3.down() if kind == "kill" else self.s3.frozen()
        else:
            kind = self.rng.choice(("stop", "stop", "kill", "freeze", "destroy"))
            fault = self.node_fault(part, kind)
        self.story.append(f"{kind} {part}")
        self.faults[part] = ExitStack()
        return self.faults[part].enter_context(fault)

    def mend(self, part):
        self.story.append(f"mend {part}")
        self.faults.pop(part).close()

    def wait(self):
        self.story.append("wait")
        time.sleep(LOST_AFTER + 2)

    def redis_fault(self, kind):
        if kind == "freeze":
            return self.cluster.redis_server.frozen()
        if kind == "empty":
            self.cluster.redis.flushall()
            self.cluster.redis.save()
        return self.cluster.redis_down(keep_data=kind == "stop")

    @contextmanager
    def node_fault(self, name, kind):
        (node,) = (node for node in self.cluster.nodes if node.id == name)
        doomed = {"stop": (), "destroy": ("memory", "node")}.get(kind, ("memory",))
        for promises in (self.paused, self.snapshots):
            for item, (on, durability) in list(promises.items()):
                if on == name and durability in doomed:
                    del promises[item]
                elif on == name and durability == "memory":
                    promises[item] = on, "node"  # a stop saves it
        if kind == "freeze":
            with node.frozen():
                yield
            return
        if kind == "stop":
            assert node.stop() < PROMPTLY
        elif kind == "kill":
            node.crash()
        else:
            lose_disk(node)
        yield
        node.launch()

    def save(self):
        candidates = [box for box in self.unused if box.info.node not in self.faults]
        if "redis" in self.faults or not candidates:
            return
        self.unused.remove(box := self.rng.choice(candidates))
        durability = self.rng.choice(("memory", "node", "repository"))
        reachable = "node" if durability == "repository" and "s3" in self.faults else durability
        with suppress(AenvError):
            if self.rng.random() < 0.4:
                snapshot = box.snapshot().get(20)
                snapshot.secret = box.secret
                self.promise(self.snapshots, snapshot, box, "node")
                if reachable == "repository":
                    snapshot.uploaded().get(20)
                    self.promise(self.snapshots, snapshot, box, reachable)
            box.pause(durability=reachable).get(20)
            self.promise(self.paused, box, box, reachable)

    def promise(self, promises, item, box, durability):
        self.story.append(f"save {item.id} on {box.info.node} at {durability}")
        promises[item] = box.info.node, durability


@pytest.mark.parametrize("number", range(ROUNDS))
def test_nothing_that_was_reported_as_saved_is_lost(cluster, fleet, busybox, s3, number):
    rng = random.Random(f"{SEED}/{number}")
    boxes = [marked(fleet, busybox, node) for node in cluster.nodes for _ in range(2)]
    played = Round(cluster, s3, rng, boxes)
    try:
        played.play()
    finally:
        print(f"seed {SEED}, round {number}:", "; ".join(played.story))
    await_nodes(cluster)
    fleet.store.gc().get(propagate=False)  # it may refuse, but must take nothing that is wanted
    for box in played.paused:
        assert_resumes(box)
    for snapshot in played.snapshots:
        restored = patiently(lambda snapshot=snapshot: fleet.create(snapshot.id))
        assert secrets_in(restored) == [snapshot.secret] * 2
    print(f"checked {len(played.paused)} pauses and {len(played.snapshots)} snapshots")
