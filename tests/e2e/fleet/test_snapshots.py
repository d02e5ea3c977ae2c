import hashlib
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_client import Durability, State, errors
from tests.rigs.guest import Interpreter, sh, sh_each

MIB = 1 << 20


@pytest.mark.long
def test_twenty_generations_keep_memory_and_disk_intact(fleet, box):
    """The expected bytes are kept here, apart from anything that a snapshot could damage."""
    rng, size = random.Random(4), MIB
    expected = {path: bytearray(rng.randbytes(size)) for path in ("/dev/shm/memory", "/disk")}
    for path, content in expected.items():
        box.write_file(path, bytes(content)).get()

    for generation in range(20):
        script, patch = "cat > /dev/shm/patch", rng.randbytes(rng.randrange(1, 60_000))
        for path, content in expected.items():
            offset = rng.randrange(size - len(patch))
            content[offset : offset + len(patch)] = patch
            script += f"; dd if=/dev/shm/patch of={path} bs=64K seek={offset}B conv=notrunc,fsync"
        sh(box, script, stdin=patch)
        snapshot = box.snapshot().get()
        if generation % 7 == 3:  # some generations come from the repository, most from staging
            snapshot.uploaded().get()
        box.kill().get()
        box = fleet.create(snapshot).get()

    found = sh(box, "sha256sum < /dev/shm/memory; dd if=/disk iflag=direct bs=1M | sha256sum")
    assert found.split()[::2] == [hashlib.sha256(c).hexdigest() for c in expected.values()]


@pytest.mark.long_in_lab
def test_zeros_written_over_data_are_restored_as_zeros(fleet, box):
    ask = Interpreter.start(box)
    ask(f"pages = bytearray(b'\\xff') * {4 * MIB}")
    ones = box.snapshot().get()
    ask("pages[:] = bytes(len(pages))")
    zeros = box.snapshot().get()
    for snapshot, byte in ((zeros, 0), (ones, 255)):
        assert ask.inherited_by(fleet.create(snapshot).get())(f"pages.count({byte})") == str(
            4 * MIB
        )


@pytest.mark.long_in_lab
def test_a_snapshot_that_fails_after_the_stop_loses_nothing(target, fleet, box, request):
    if not target.in_lab:
        request.getfixturevalue("root")
    box.snapshot().get()
    target.settle()
    checksum = sh(box, "head -c 2M /dev/urandom | tee /dev/shm/data /data | md5sum; sync")
    target.sh('mount --bind -o ro "$NODE/staging" "$NODE/staging"')
    try:
        with pytest.raises(errors.AenvError, match="Read-only") as failure:
            box.snapshot().get()
        assert failure.value.blame == "infrastructure"
        assert box.refresh().get().state == State.RUNNING
        sh(box, "echo after > /dev/shm/later")
    finally:
        target.sh('umount "$NODE/staging"')

    restored = fleet.create(box.snapshot().get()).get()
    sh(restored, "echo 3 > /proc/sys/vm/drop_caches")
    check = "md5sum < /dev/shm/data; md5sum < /data; cat /dev/shm/later"
    assert sh(restored, check).splitlines() == [checksum, checksum, "after"]
    assert len(fleet.snapshots().get()) == 2


@pytest.mark.long_in_lab
def test_a_stream_loses_and_repeats_nothing_through_snapshots_and_a_pause(box):
    count = "i=0; until [ -e /tmp/stop ]; do seq $((i + 1)) $((i += 2000)); done; echo $i >&2"
    process = box.spawn(count, max_output=20_000).get()
    waiting = box.exec("until [ -e /tmp/stop ]; do sleep 0.2; done; echo waited")
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(list, process.stream())
        try:
            box.snapshot().get()
            (child,) = box.fork().get()
            box.snapshot().get()
            box.pause(durability="node").get()
            box.resume().get()
            assert sh_each([box, child], "touch /tmp/stop; echo works") == ["works"] * 2
            chunks = reading.result(120)
        except BaseException:
            box.kill().get()
            raise
    out, last = (b"".join(c.data for c in chunks if c.stream == s) for s in ("stdout", "stderr"))
    assert list(map(int, out.split())) == list(range(1, int(last) + 1))
    assert int(last) >= 2000
    assert waiting.get().stdout == b"waited\n"


@pytest.mark.long
def test_a_further_snapshot_stores_only_what_changed_and_forks_share_the_rest(target, fleet):
    """The lab runs this at a quarter of the size."""
    memory_mb, filled_mb = (256, 128) if target.in_lab else (1024, 512)
    box = fleet.create(memory_mb=memory_mb).get()
    sh(box, f"mount -o remount,size=90% /dev/shm; head -c {filled_mb}M /dev/urandom > /dev/shm/a")
    first = box.snapshot().get()
    assert first.info.added_bytes > filled_mb * MIB
    first.uploaded().get()
    target.settle()
    before = target.stored_bytes()

    sh(box, "head -c 16M /dev/urandom | dd of=/dev/shm/a bs=1M conv=notrunc 2>&1")
    second = box.snapshot().get()
    second.uploaded().get()
    target.settle()
    assert 16 * MIB < second.info.added_bytes < 32 * MIB
    assert 16 * MIB < target.stored_bytes() - before < 32 * MIB
    assert box.snapshot().get().info.added_bytes < 8 * MIB

    children = box.fork(target.forks).get()
    sh_each(children, "true")
    assert max(child.memory_usage().get().private_bytes for child in children) < 48 * MIB


def test_snapshots_are_named_listed_and_deleted(fleet, box):
    old = box.snapshot("ready").get()
    sh(box, "echo new > /marker")
    new = box.snapshot(name="ready").get()
    assert [(s.id, s.name) for s in fleet.snapshots().get()] == [(old.id, None), (new.id, "ready")]
    assert old.uploaded().get().durability == Durability.REPOSITORY
    old.delete().get()

    restored = fleet.create("ready").get()
    new.delete().get()
    box.kill().get()
    assert sh(restored, "cat /marker") == "new"
    for gone in (old.id, "ready"):
        with pytest.raises(errors.NotFound, match=gone):
            fleet.create(gone).get()


def test_a_snapshot_fixes_the_size(fleet, box):
    for name in ("base", "snap-1", "a/b", ""):
        with pytest.raises(errors.InvalidRequest, match="name"):
            box.snapshot(name)
    snapshot = box.snapshot().get()
    with pytest.raises(errors.IncompatibleSnapshot, match=r"256 MiB.*512 MiB"):
        fleet.create(snapshot, memory_mb=512).get()
    assert fleet.create(snapshot, memory_mb=256, vcpu=1).get().info.source == snapshot.id


@pytest.mark.only("qemu")
def test_a_guest_that_is_captured_again_and_again_lets_go_of_what_it_overwrote(target, fleet, box):
    def mapped_layers():
        maps = target.sh(f"cat /proc/{target.vmm_pid(box)}/maps")
        return set(re.findall(r"layer-\w+", maps))

    write = "for i in $(seq 70); do cat /dev/shm/part; done"
    mapped = [mapped_layers()]
    for _ in range(4):  # which is more than its whole memory
        sh(box, f"head -c 1M /dev/urandom > /dev/shm/part; {write} 1<> /dev/shm/whole")
        snapshot = box.snapshot().get()
        mapped.append(mapped_layers())
    inherited, (first,) = mapped[0], mapped[1] - mapped[0]
    assert inherited < mapped[-1] and first in mapped[-2] - mapped[-1]
    for each in (box, fleet.create(snapshot).get()):
        sh(each, f"{write} | cmp - /dev/shm/whole")
