import time

import pytest

from aenv_client import Durability, State, errors
from tests.rigs.guest import Interpreter, sh
from tests.rigs.waiting import eventually


def reaches(box, state):
    return eventually(lambda: (info := box.refresh().get()).state == state and info)


def leftovers(target):
    """VMM folders, disk tops and captured layers."""
    target.settle()
    return target.sh('find "$NODE"/{vms,tops} -mindepth 1; find "$NODE/staging" -name "layer-*"')


@pytest.mark.long
def test_the_size_is_the_callers_choice(fleet):
    box = fleet.create(vcpu=2, memory_mb=384).get()
    (child,) = box.fork().get()
    cpus, total_kb = sh(child, "nproc; grep MemTotal /proc/meminfo").split()[0:3:2]
    assert cpus == "2"
    assert 300 < int(total_kb) >> 10 <= 384


def test_impossible_requests_are_named_and_make_nothing(fleet):
    for arguments, error, cause in [
        ({"vcpu": 0}, errors.InvalidRequest, "vcpu"),
        ({"vcpu": 999}, errors.InvalidRequest, "vcpu"),
        ({"memory_mb": 1}, errors.InvalidRequest, "memory_mb"),
        ({"memory_mb": 1 << 20}, errors.InvalidRequest, "no suitable node has the memory"),
        ({"timeout": -1}, errors.InvalidRequest, "timeout"),
        ({"on_timeout": "explode"}, errors.InvalidRequest, "on_timeout"),
        ({"source": "misspelt"}, errors.NotFound, "misspelt"),
        ({"source": "no/such:thing"}, errors.ImageDenied, "allowed_registries"),
        ({"disk_mb": 16}, errors.InvalidRequest, "base needs 1024"),
    ]:
        with pytest.raises(error, match=cause):
            fleet.create(**arguments).get()
    with pytest.raises(errors.NotFound, match="sb-unknown"):
        fleet.sandbox("sb-unknown").get()
    assert fleet.sandboxes().get() == []


def test_resume_works_from_every_stage_of_a_pause(target, box):
    ask = Interpreter.start(box)
    secret = ask("(secret := os.urandom(8).hex())")
    for epoch, durability in enumerate(Durability, start=2):
        paused = box.pause(durability=durability).get()
        assert paused.state == State.PAUSED
        assert paused.durability in list(Durability)[list(Durability).index(durability) :]
        has_vmm = box.memory_usage().get().private_bytes > 0
        assert has_vmm == (durability == Durability.MEMORY)
        resumed = box.resume().get()
        assert (resumed.state, resumed.durability, resumed.epoch) == (State.RUNNING, None, epoch)
        assert ask("secret") == secret
    assert sh(box, "echo $HOSTNAME") == box.id


@pytest.mark.parametrize("durability", ["memory", "node"])
@pytest.mark.long_in_lab
def test_the_clock_is_right_after_a_resume_and_a_pause_is_no_timeout(box, durability):
    command = box.spawn("read; echo $EPOCHREALTIME", stdin=True, timeout=6).get()
    box.pause(durability=durability).get()
    time.sleep(7)  # the gap that the guest's clock must jump
    earliest = time.time()
    box.resume().get()
    command.write("\n").get()
    result = command.wait().get()
    assert not result.timed_out
    assert earliest - 1 < float(result.stdout) < time.time() + 1


def test_illegal_changes_are_refused_and_harm_nothing(box):
    with pytest.raises(errors.IllegalState, match="cannot resume: it is running"):
        box.resume().get()
    box.pause().get()
    attempts = (
        box.pause(),
        box.fork(),
        box.snapshot(),
        box.exec("true"),
        box.read_file("/etc/hosts"),
    )
    for attempt in attempts:
        with pytest.raises(errors.SandboxPaused, match=box.id):
            attempt.get()
    box.resume().get()
    assert sh(box, "echo fine") == "fine"

    assert [box.kill().get().state for _ in range(2)] == [State.KILLED] * 2
    for attempt in (box.resume(), box.pause(), box.exec("true"), box.set_timeout(5)):
        with pytest.raises(errors.SandboxKilled, match=box.id):
            attempt.get()


def test_changes_run_in_the_order_of_the_calls(box):
    calls = [box.pause(durability="node"), box.resume(), box.pause(), box.resume()]
    assert [call.get().state for call in calls] == ["paused", "running"] * 2


@pytest.mark.only("qemu")
def test_an_emulated_kernel_avoids_the_instruction_that_qemu_gets_wrong(fleet, box):
    emulated = fleet.nodes().get()[0].platform.accelerator == "tcg"
    assert not emulated or "cx16" not in sh(box, "cat /proc/cpuinfo")


def test_a_timeout_pauses_and_pauses_again(box):
    box.set_timeout(1).get()
    reaches(box, State.PAUSED)
    assert box.resume().get().expires_at
    assert reaches(box, State.PAUSED).epoch == 2
    box.set_timeout(None).get()
    assert box.resume().get().expires_at is None
    assert sh(box, "sleep 2; echo fine") == "fine"


def test_a_timeout_kills_on_request(fleet):
    box = fleet.create(timeout=1, on_timeout="kill").get()
    assert "timeout" in reaches(box, State.KILLED).cause.message
    assert [line.split()[1] for line in box.logs().get().splitlines()] == [
        *("creating", "running", "killing:", "killed:")
    ]


@pytest.mark.parametrize(
    "begin",
    [
        lambda box: box.snapshot(),
        lambda box: box.fork(2),
        lambda box: box.pause(durability="repository"),
        lambda box: box.pause(durability="node").get() and box.resume(),
        lambda box: box.pause(durability="repository").get() and box.refresh(),
    ],
    ids=["snapshotting", "forking", "pausing", "resuming", "paused"],
)
@pytest.mark.long_in_lab
def test_kill_works_in_the_middle_of_anything_and_leaves_nothing(target, fleet, box, begin):
    sh(box, "echo data > /file; sync")
    interrupted = begin(box)
    assert box.kill().get().state == State.KILLED
    if isinstance(outcome := interrupted.get(propagate=False), Exception):
        assert isinstance(outcome, errors.SandboxKilled)
    for survivor in fleet.sandboxes().get():  # the children of a fork that got there first
        survivor.kill().get()
    eventually(lambda: not leftovers(target))
    assert box.refresh().get().state == State.KILLED
    assert not target.sh('find "$NODE/../../repository" -name "paused-*"')


@pytest.mark.only("qemu")
def test_kill_works_while_it_is_being_created(target, fleet):
    creation = fleet.create(memory_mb=200)  # a new size, so its template has to boot
    (box,) = eventually(lambda: fleet.sandboxes().get(), interval=0.01)
    assert box.info.state == State.CREATING
    assert box.kill().get().state == State.KILLED
    with pytest.raises(errors.SandboxKilled):
        creation.get()
    eventually(lambda: not leftovers(target))


def test_a_kernel_panic_is_blamed_on_the_guest(box):
    with pytest.raises(errors.GuestCrashed, match="Kernel panic") as crash:
        box.exec("echo c > /proc/sysrq-trigger").get()
    assert crash.value.blame == "guest"
    info = box.refresh().get()
    assert (info.state, info.cause.code) == (State.FAILED, "guest_crashed")


@pytest.mark.long_in_lab
def test_a_restarted_worker_adopts_running_and_paused_sandboxes(target, fleet, box):
    ask = Interpreter.start(box)
    secret = ask("(secret := os.urandom(8).hex())")
    frozen, released = box.fork(2).get()
    frozen.pause().get()
    released.pause(durability="node").get()
    ask("secret += '!'")

    target.restart_worker()
    assert [b.info.state for b in fleet.sandboxes().get()] == ["running", "paused", "paused"]
    assert ask.inherited_by(box.fork().get()[0])("secret") == secret + "!"
    for paused in (frozen, released):
        paused.resume().get()
        assert ask.inherited_by(paused)("secret") == secret


@pytest.mark.only("qemu")
def test_a_fork_that_the_worker_dies_in_leaves_no_child(target, fleet, box):
    forking = box.fork(16)
    eventually(lambda: len(fleet.sandboxes().get()) == 17, interval=0.01)
    target.restart_worker()
    with pytest.raises(errors.NodeUnavailable, match="restarted during fork"):
        forking.get()
    assert [each.id for each in fleet.sandboxes().get()] == [box.id]
    assert sh(box, "echo fine") == "fine"
