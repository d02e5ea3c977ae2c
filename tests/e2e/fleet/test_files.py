import os
import random
import stat

import pytest

from aenv_client import errors
from aenv_tasks.data_port import CHUNK_BYTES
from tests.rigs.guest import sh


def describe(folder):
    def one(path):
        if path.is_symlink():
            return "link", path.readlink()
        return stat.S_IMODE(path.stat().st_mode), path.is_file() and path.read_bytes()

    return {path.relative_to(folder): one(path) for path in folder.rglob("*")}


def test_a_folder_goes_up_and_comes_down_unchanged(box, tmp_path):
    source, rng = tmp_path / "source", random.Random(3)
    (source / "deep/er").mkdir(parents=True)
    (source / "empty").mkdir(0o700)
    names = ["a b", "-rf", "$(id)", "new\nline", "世界", os.fsdecode(b"latin-\xe9"), "x" * 255]
    for name, size in zip(names, [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 600_000, 5, 5], strict=True):
        (source / "deep" / name).write_bytes(rng.randbytes(size))
    (source / "run.sh").write_text("#!/bin/sh\necho ran")
    (source / "run.sh").chmod(0o755)
    (source / "link").symlink_to("deep/er")
    (source / "dangling").symlink_to("/no/where")

    sent = box.upload(source, "/work/project").get()
    assert sh(box, "/work/project/run.sh") == "ran"
    assert box.download("/work/project", tmp_path / "copy").get() == sent
    assert describe(tmp_path / "copy") == describe(source)


def test_a_file_copied_to_a_folder_goes_inside_it(box, tmp_path):
    (tmp_path / "note").write_text("hello")
    box.upload(tmp_path / "note", "/tmp").get()
    (tmp_path / "out").mkdir()
    box.download("/tmp/note", tmp_path / "out").get()
    assert (tmp_path / "out/note").read_text() == "hello"


def test_files_are_handled_with_the_users_rights(box):
    box.write_file("notes/today", "mine", user="user").get()
    assert sh(box, "stat -c %U /home/user/notes /home/user/notes/today").split() == ["user"] * 2
    assert box.read_file("/home/user/notes/today").get() == b"mine"
    with pytest.raises(errors.FileError, match="Permission denied"):
        box.read_file("/etc/shadow", user="user").get()


def test_bad_paths_are_named(box, tmp_path):
    sh(box, "mkfifo /tmp/pipe")
    for attempt, error, cause in [
        (box.read_file("/missing"), errors.NotFound, "/missing"),
        (box.read_file("/etc"), errors.FileError, "Is a directory"),
        (box.read_file("/tmp/pipe"), errors.FileError, "not a regular file"),
        (box.read_file("/dev/zero"), errors.FileError, "not a regular file"),
        (box.read_file("/bin/bash", max_bytes=10), errors.FileError, "max_bytes"),
        (box.read_file("a\0b"), errors.InvalidRequest, "NUL"),
        (box.write_file("/etc/passwd/x", ""), errors.FileError, "Not a directory"),
        (box.write_file("/etc", ""), errors.FileError, "Is a directory"),
        (box.upload(tmp_path / "absent", "/x"), errors.NotFound, "absent"),
    ]:
        with pytest.raises(error, match=cause):
            attempt.get()
    assert sh(box, "find / /etc -maxdepth 1 -name '.aenv-*'") == ""


def test_a_full_guest_disk_is_named_and_keeps_the_old_file(box):
    box.write_file("/srv/file", "old").get()
    sh(box, "fallocate -l 100G /filler || true")
    with pytest.raises(errors.GuestDiskFull, match="/srv/file"):
        box.write_file("/srv/file", bytes(4 << 20)).get()
    assert sh(box, "ls -A /srv; cat /srv/file").split() == ["file", "old"]


@pytest.mark.only("qemu")
def test_a_guests_link_cannot_lead_a_later_download_astray(box, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    (outside / "file").write_text("precious")
    sh(box, f"mkdir /out; ln -s {outside} /out/folder; ln -s {outside}/file /out/file")
    box.download("/out", target).get()
    sh(box, "cd /out; rm *; mkdir folder; echo a > folder/file; echo b > file; chmod 6777 file")
    box.download("/out", target).get()
    assert describe(outside) == {(outside / "file").relative_to(outside): (0o644, b"precious")}
    assert (target / "folder/file").read_text() == "a\n"
    assert stat.S_IMODE((target / "file").stat().st_mode) == 0o755
