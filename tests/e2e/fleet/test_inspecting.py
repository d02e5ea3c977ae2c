"""Looking into a guest: its files, their changes, its processes and its load."""

import os
import random
import stat
from itertools import islice

import pytest

from aenv_client import errors
from aenv_tasks.data_port import CHUNK_BYTES
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually


def test_files_are_described_listed_moved_and_removed(box):
    odd = os.fsdecode(b"latin-\xe9\n")
    box.write_file(f"top/a/{odd}", "12345", mode=0o640, user="user").get()
    box.set_attributes(f"/home/user/top/a/{odd}", {"user.one": b"\0\xff", "user.two": b""}).get()
    sh(box, "cd ~user/top; ln -s a/lat* link; ln -s a folder; ln -s no dangling; touch -d @7.5 a-b")

    file = box.stat(f"top/a/{odd}", user="user").get()
    assert (file.path, file.size, file.mode) == (f"/home/user/top/a/{odd}", 5, 0o100640)
    assert (file.owner, file.group, file.uid, file.gid) == ("user", "user", 1000, 1000)
    assert file.attributes == {"user.one": b"\0\xff", "user.two": b""}
    assert f"{file.inode} {file.changed_ns}" == sh(box, "stat -c '%i %.9Z' ~user/top/a/* | tr -d .")
    found = {info.name: info for info in box.list_files("/home/user/top", depth=9).get()}
    assert list(found) == ["a", odd, "a-b", "dangling", "folder", "link"]
    assert found[odd] == file
    assert (found["a-b"].modified_ns, found["a-b"].owner) == (7_500_000_000, "root")
    assert (found["link"].target, found["link"].resolved) == (f"a/{odd}", file.path)
    assert (found["dangling"].target, found["dangling"].resolved_mode) == ("no", None)
    assert found["folder"].is_link
    assert stat.S_ISDIR(found["folder"].resolved_mode)
    assert len(box.list_files("/home/user/top").get()) == 5

    box.set_attributes(file.path, {"user.one": None, "user.absent": None}).get()
    box.move(file.path, "/new/place/file").get()
    assert box.stat("/new/place/file").get().attributes == {"user.two": b""}
    sh(box, "ln -s /new /home/user/top/a/out; ln -s /new /tmp/out")
    for path in ("/tmp/out/", "/home/user/top", "/home/user/top"):
        box.remove(path).get()
    assert sh(box, "find /new /tmp ~user -type l -o -name file -o -name top") == "/new/place/file"

    for attempt, error in [
        (box.stat("/missing"), errors.NotFound),
        (box.list_files("/missing"), errors.NotFound),
        (box.list_files("/etc/passwd"), errors.NotAFolder),
        (box.list_files("/etc", max_entries=5), errors.FileError),
        (box.list_files("/root", user="user"), errors.FileError),
        (box.stat("/", user="nobody-here"), errors.UnknownUser),
        (box.move("/missing", "/unmade/file"), errors.NotFound),
        (box.remove("/new", user="user"), errors.FileError),
        *((box.remove(path), errors.FileError) for path in ("/", "/new/..", "/dev")),
        (box.set_attributes("/new", {"security.capability": b""}), errors.InvalidRequest),
    ]:
        with pytest.raises(error):
            attempt.get()
    assert sh(box, "test ! -e /unmade; ls /dev/null /new/place/file").split()


@pytest.mark.long
def test_a_walk_finds_what_find_does_and_stays_on_its_filesystem(box):
    sh(box, "mkdir /many; cd /many; seq 3000 | xargs touch; touch /dev/shm/hidden")
    listed = sh(box, r"find / -xdev -mindepth 1 -printf '%p %i\n'", max_output=16 << 20)
    walked = [f"{info.path} {info.inode}" for info in box.walk("/", one_filesystem=True)]
    mounts = ("/dev ", "/proc ", "/sys ")  # find may give the inode that a mount covers
    assert sorted(line for line in walked if not line.startswith(mounts)) == sorted(
        line for line in listed.splitlines() if not line.startswith(mounts)
    )
    assert "/dev/shm/hidden" in [info.path for info in box.walk("/dev")]
    box.remove("/many").get()
    assert sh(box, "test ! -e /many") == ""


def test_files_are_streamed_and_a_privileged_user_owns_what_it_writes(box):
    content = random.Random(1).randbytes(2 * CHUNK_BYTES)
    sh(box, "echo old > /srv/file; chmod 700 /srv/file; ln -s file /srv/link")
    with pytest.raises(KeyError), box.writer("/srv/file") as writer:
        writer.write(content).get()
        raise KeyError
    assert sh(box, "ls -A /srv; cat /srv/file").split() == ["file", "link", "old"]
    with pytest.raises(errors.IllegalState):
        writer.write("more").get()

    with box.writer("/srv/link", in_place=True, user="+user") as writer:
        for start in range(0, len(content), 100_000):
            writer.write(content[start : start + 100_000])
    assert b"".join(box.reader("/srv/file")) == content
    assert b"".join(box.reader("/srv/file", offset=len(content) - 3)) == content[-3:]
    with box.writer("/root/new/file", mode=0o600, user="+user") as writer:
        writer.write("text")
    assert sh(box, "stat -c %U:%a /srv/file /root/new /root/new/file").split() == [
        *("user:700", "user:755", "user:600")
    ]
    with pytest.raises(errors.FileError, match="Permission denied"):
        list(box.reader("/root/new/file", user="user"))
    with pytest.raises(errors.NotAFolder), box.writer("/etc/passwd/file") as writer:
        writer.write(content)


def succeeds(operation):
    return not isinstance(operation.get(propagate=False), errors.AenvError)


def changes(events):
    return [f"{event.kind} {event.name}" for event in events]


@pytest.mark.long_in_lab
def test_a_watch_follows_folders_and_outlives_a_pause_and_a_fork(box):
    box.make_folder("/w/old").get()
    deep, flat = box.watch("/w", recursive=True).get(), box.watch("/w").get()
    sh(box, "cd /w; echo > old/f; chmod 600 old/f; mv old new")
    assert changes(deep.poll().get()) == [
        *("created old/f", "written old/f", "attributes old/f", "moved_from old", "moved_to new")
    ]
    assert changes(flat.poll().get()) == ["moved_from old", "moved_to new"]
    assert box.watching(deep.id).poll().get() == []

    sh(box, "rm /w/new/f")
    box.pause().get()
    box.resume().get()
    (child,) = box.fork().get()
    sh(child, "mkdir -p /w/a/b/c; touch /w/a/b/c/last")
    assert [event.path for event in islice(deep, 1)] == ["/w/new/f"]
    assert set(changes(child.watching(deep.id).poll().get())) >= {
        *("removed new/f", "created a", "created a/b", "created a/b/c", "created a/b/c/last")
    }
    deep.close().get()
    assert list(deep) == []
    for attempt, error in [
        (box.watching(deep.id).poll(), errors.NotFound),
        (box.watch("/missing"), errors.NotFound),
        (box.watch("/etc/passwd"), errors.NotAFolder),
        (box.watch("/root", user="user"), errors.FileError),
    ]:
        with pytest.raises(error):
            attempt.get()


@pytest.mark.long_in_lab
def test_watches_are_bounded_and_abandoned_ones_end(box):
    flooded = box.watch("/srv").get()
    sh(box, "echo 100 > /proc/sys/fs/inotify/max_queued_events")
    overrun = box.watch("/srv").get()
    sh(box, "cd /srv; seq -f %0200g 1000 | xargs mkdir")
    assert len({event.name for event in islice(flooded, 1000)}) == 1000
    assert "overflow" in (event.kind for event in overrun)

    kept = [box.watch("/tmp").get() for _ in range(61)]
    abandoned = box.watch("/tmp", lease=5).get()
    with pytest.raises(errors.IllegalState, match="too many"):
        box.watch("/tmp").get()
    eventually(lambda: succeeds(box.watch("/tmp")), interval=1)
    with pytest.raises(errors.NotFound):
        abandoned.poll().get()
    assert kept[0].poll().get() == []


@pytest.mark.long_in_lab
def test_any_client_finds_the_running_processes_and_their_unread_output(fleet, box):
    echo = box.spawn(["cat"], stdin=True, env={"A": "é"}, cwd="/tmp", user="user", tag="echo").get()
    big = [box.spawn(["sleep", "999"], env={"BIG": "x" * 100_000}).get() for _ in range(2)]
    box.spawn("true").get().wait().get()
    echo.write("seen").get()
    assert next(iter(echo.stream())).data == b"seen"
    echo.write("seen too").get()
    assert next(iter(echo.stream())).data == b"seen too"

    first, *others = fleet.sandbox(box.id).get().processes().get()
    assert [info.pid for info in others] == [process.pid for process in big]
    assert (first.pid, first.tag, first.command) == (echo.pid, "echo", ["cat"])
    assert (first.env, first.cwd, first.user, first.terminal) == ({"A": "é"}, "/tmp", "user", False)
    first.process.close_stdin().get()
    assert b"".join(chunk.data for chunk in first.process.stream()) == b"seen too"
    assert box.processes(pid=echo.pid).get() == []
    with pytest.raises(errors.WaitTimeout):
        box.spawn(["sleep", "999"], stdin=True).get().write(bytes(1 << 20), timeout=1).get()

    flood = "head -c 1000000 /dev/zero; touch /done; read; head -c 1000000 /dev/zero"
    unread = box.spawn(flood, stdin=True, max_output=4096, patience=3).get()
    eventually(lambda: succeeds(box.stat("/done")), interval=0.5)
    chunks = iter(unread.stream())
    assert next(chunks).skipped > 0
    unread.write("\n")
    assert [chunk.skipped for chunk in chunks if chunk.skipped] == []


def test_metrics_follow_what_the_guest_does(box):
    before = box.metrics().get()
    assert before.vcpu == box.info.resources.vcpu
    assert 0.6 < before.memory_bytes / (box.info.resources.memory_mb << 20) <= 1
    sh(box, "fallocate -l 100M /file; fallocate -l 40M /dev/shm/file")
    box.spawn("while :; do :; done").get()
    eventually(lambda: box.metrics().get().cpu_percent > 80 / before.vcpu)
    after = box.metrics().get()
    assert 100 <= (after.disk_used_bytes - before.disk_used_bytes) >> 20 < 110
    assert 25 <= (after.memory_used_bytes - before.memory_used_bytes) >> 20 < 60
