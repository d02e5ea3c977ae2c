"""A guest that does its worst harms only itself, and is described truthfully."""

import pytest

from aenv_client import State, errors
from tests.rigs import oci
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

MIB = 1 << 20


@pytest.fixture(autouse=True)
def neighbour(fleet):
    """It and its node must come through every test unharmed."""
    neighbour, (before,) = fleet.create().get(), fleet.nodes().get()
    yield neighbour
    assert answers(neighbour)
    assert [node.boot_id for node in fleet.nodes().get()] == [before.boot_id]


def answers(box):
    return sh(box, "echo fine") == "fine" and box.refresh().get().state == State.RUNNING


@pytest.mark.long_in_lab
def test_a_fork_bomb_stays_inside_its_guest(target, box, neighbour):
    pid = target.vmm_pid(box)
    bomb = box.spawn("bomb() { bomb | bomb & }; bomb 2> /dev/null; sleep 999").get()
    idle = box.usage().get().memory_used_bytes
    eventually(lambda: box.usage().get().memory_used_bytes > idle + 12 * MIB, 120)
    assert answers(neighbour)
    assert int(target.sh(f"ls /proc/{pid}/task | wc -l")) < 80
    assert box.refresh().get().state == State.RUNNING
    assert box.kill().get().state == State.KILLED
    with pytest.raises(errors.SandboxKilled):
        bomb.wait().get()


@pytest.mark.long_in_lab
def test_a_memory_hog_is_killed_by_its_own_kernel(box, neighbour):
    hog = box.exec("dd if=/dev/zero of=/dev/null bs=200M count=1")
    assert answers(neighbour)
    assert (hog.get().oom_killed, hog.get().exit_code) == (True, 137)
    assert answers(box)


@pytest.mark.long
def test_a_disk_filler_fills_only_its_own_disk(target, fleet, neighbour, tmp_path):
    if target.in_lab:  # where a boot at another size is too slow, so most is just reserved
        box, most = fleet.create().get(), 16 * MIB
        sh(box, "fallocate -l 4M /spare; fallocate -l 11G /reserved || true; rm /spare; sync")
    else:
        image = oci.write_layout(tmp_path / "image", oci.busybox_image())
        box, most = fleet.create(f"oci:{image}", disk_mb=64).get(), 64 * MIB
    try:
        filler = box.exec("dd if=/dev/zero of=/filler bs=1M; status=$?; sync; exit $status")
        assert answers(neighbour)
        assert (filler.get().exit_code, b"No space left" in filler.get().stderr) == (1, True)
        assert int(sh(box, "stat -c %s /filler")) > most / 8
        assert box.usage().get().disk_used_bytes <= most
        assert answers(box)
        sh(neighbour, "echo room > /file; sync")
    finally:
        box.kill().get()
        for template in fleet.templates().get():
            template.delete().get()


@pytest.mark.long_in_lab
def test_a_flood_of_output_and_of_the_console_is_cut_short(target, box, neighbour):
    console = "$(cut -d' ' -f1 /proc/consoles | head -1)"
    box.spawn(f"yes flooding the console > /dev/{console}").get()
    eventually(lambda: "flooding the console" in box.logs().get())
    flood = box.exec(["yes"], timeout=10, max_output=1000)
    assert answers(neighbour)
    result = flood.get()
    assert (result.stdout, result.stdout_truncated, result.timed_out) == (b"y\n" * 500, True, True)
    assert "flooding the console" in (kept := box.logs().get())
    assert len(kept) <= 64 << 10
    assert box.refresh().get().state == State.RUNNING
    assert box.kill().get().state == State.KILLED


def test_a_kernel_panic_ends_only_its_own_sandbox(box):
    console = "/dev/$(cut -d' ' -f1 /proc/consoles | head -1)"
    sh(box, rf"printf '\033]0;title\a\n' > {console}")
    eventually(lambda: r"\x1b]0;title\x07" in box.logs().get())
    with pytest.raises(errors.GuestCrashed, match="Kernel panic") as crash:
        box.exec("echo c > /proc/sysrq-trigger").get()
    assert r"\x1b]0;title\x07" in str(crash.value)
    assert "\x1b" not in str(crash.value)
    info = box.refresh().get()
    assert (info.state, info.cause.code) == (State.FAILED, "guest_crashed")
