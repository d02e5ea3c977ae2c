"""A real node that is short of memory."""

import os
import signal

import pytest

from aenv_client import SandboxSpec, State, errors
from benchmarks.peaks import watching_memory
from tests.rigs.guest import sh, sh_each
from tests.rigs.small_node import node_with
from tests.rigs.waiting import eventually

MIB = 1 << 20
LIMIT_MB = 500
READ = "dd if=/dev/shm/a of=/dev/null bs=1M && stat -c '%n %s' /dev/shm/a"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    limits = {"memory_limit_mb": LIMIT_MB, "release_after_seconds": 3600}
    with node_with(tmp_path_factory.mktemp("pressure"), **limits) as node:
        yield node


@pytest.fixture
def fleet(node):
    yield node.fleet
    for box in node.fleet.sandboxes().get():
        box.kill().get()


def used_mb(box):
    return box.usage().get().memory_used_bytes / MIB


def filling(size_mb, name="a"):
    """No page of it is zeros, which a capture would leave out."""
    return (
        "mount -o remount,size=100% /dev/shm; dd if=/dev/urandom of=/dev/shm/m bs=1M count=1; "
        f"cat $(yes /dev/shm/m | head -{size_mb}) > /dev/shm/{name}"
    )


def crowd(fleet, image):
    """Two busy guests that do not fit together. Returns the one that runs and the one held."""
    boxes = [fleet.create(image, memory_mb=400).get() for _ in range(2)]
    for box in boxes:
        busy = f"{filling(260)}; while [ ! -e /stop ]; do :; done; {READ}"
        box.work = box.exec(f"echo once >> /ran; {busy}; cat /ran", timeout=200)
    (held,) = eventually(lambda: [b for b in boxes if b.usage().get().memory_bytes == 0])
    return next(box for box in boxes if box is not held), held


@pytest.mark.parametrize(
    ("episodes", "peak_mb"), [(4, 200), pytest.param(8, 393, marks=pytest.mark.long)]
)
def test_peaks_take_turns_within_the_limit_and_none_is_killed(node, fleet, episodes, peak_mb):
    def act(episode):
        ran = episode.box.exec(f"{filling(peak_mb)}; {READ}", timeout=300).get()
        return int(ran.stdout.split()[1]) >> 20, episode.box.usage().get().waited_seconds

    source = SandboxSpec(node.image, memory_mb=512)
    with watching_memory(node.stack) as samples:
        results = list(fleet.map(act, range(episodes), source=source, concurrency=4))
    assert [(r.failure, r.retried, r.value[0]) for r in results] == [(None, (), peak_mb)] * episodes
    assert max(result.value[1] for result in results) > 0
    assert max(samples) <= LIMIT_MB * MIB


def test_a_swapped_guest_outlasts_its_worker_and_its_callers_see_only_a_delay(node, fleet):
    running, held = crowd(fleet, node.image)
    assert (held.refresh().get().state, held.usage().get().is_waiting) == (State.RUNNING, True)
    with pytest.raises(errors.NoCapacity, match="wait for their turn"):
        fleet.create(node.image, wait=0).get()
    held.update(metadata={"seen": "held"}).get(10)
    quick, snapshot = held.exec("touch /stop", timeout=5), held.snapshot()
    held.set_timeout(20, on_timeout="kill").get(10)
    running.kill().get()
    assert not quick.get().timed_out
    assert held.work.get().stdout.split()[1:] == [b"%d" % (260 * MIB), b"once"]
    snapshot.get().delete().get()
    held.kill().get()

    running, held = crowd(fleet, node.image)
    (before,) = fleet.nodes().get()
    waited = eventually(lambda: held.refresh().get().waited_seconds)
    os.kill(before.pid, signal.SIGKILL)
    eventually(lambda: [each for each in fleet.nodes().get() if each.boot_id != before.boot_id])
    assert held.usage().get().waited_seconds >= waited
    assert (held.refresh().get().expires_at - held.info.started_at).total_seconds() >= 600 + waited
    sh_each([running], "touch /stop")
    running.work.get()
    running.kill().get()
    sh(held, "touch /stop")
    assert held.work.get().stdout.split()[1:] == [b"%d" % (260 * MIB), b"once"]


def test_a_swapped_guest_is_killed_at_once_and_leaves_nothing(node, fleet):
    running, held = crowd(fleet, node.image)
    assert held.kill().get(20).state == State.KILLED
    running.kill().get()
    staging = node.stack.home / "nodes/node-1/staging"
    eventually(lambda: not [*staging.glob("*.swapped"), *staging.glob("layer-*")])


def test_a_guest_that_could_never_fit_is_to_blame_and_earns_no_retry(node, fleet):
    def act(episode):
        episode.box.exec(f"{filling(800)}; sleep 60", timeout=300).get()

    (result,) = fleet.map(act, [0], source=SandboxSpec(node.image, memory_mb=1000))
    assert (result.failure.blame, result.retried) == ("guest", ())
    assert isinstance(result.failure.error, errors.GuestTooLarge)


@pytest.mark.long
def test_a_guest_that_hangs_earns_no_retry_by_having_been_held(node, fleet):
    def act(episode):
        try:
            episode.box.exec(f"{filling(260)}; while :; do :; done").get(timeout=20)
        finally:
            waits.append(episode.box.usage().get().waited_seconds)

    waits, source = [], SandboxSpec(node.image, memory_mb=400)
    results = list(fleet.map(act, range(2), source=source))
    assert [(each.failure.blame, each.retried) for each in results] == [("guest", ())] * 2
    assert max(waits) > 2


@pytest.mark.long
def test_paused_guests_and_idle_page_cache_go_before_anything_that_works(node, fleet):
    paused, caching, growing = (fleet.create(node.image, memory_mb=400).get() for _ in range(3))
    sh(paused, filling(100))
    paused.pause().get()
    checksum = sh(caching, "dd if=/dev/zero of=/f bs=1M count=160; echo end >> /f; sync; md5sum /f")
    assert paused.refresh().get().durability == "memory"
    sh(growing, filling(280))
    eventually(lambda: not used_mb(paused) and used_mb(caching) < 100)
    paused.resume().get()
    assert sh(paused, "stat -c %s /dev/shm/a") == str(100 * MIB)
    assert sh(caching, "md5sum /f") == checksum
