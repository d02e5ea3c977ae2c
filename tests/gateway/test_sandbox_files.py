"""Files through the E2B SDK."""

import asyncio
import gzip
import io
import random
from datetime import UTC, datetime

import e2b
import pytest
from e2b import FileType

from tests.rigs.sandbox_api import sandbox_client
from tests.rigs.transfer import measure

CONTENT = random.Random(5).randbytes(600_000)


@pytest.fixture
def folder(request):
    return f"/home/user/{request.node.name[:40]}"


def sh(sandbox, script, **options):
    return sandbox.commands.run(script, shell=["/bin/sh", "-ec"], timeout=600, **options).stdout


def test_every_form_of_upload_comes_back_whole(sandbox, folder):
    files, path = sandbox.files, f"{folder}/deep/file"
    for data, options in [
        (CONTENT, {}),
        (io.BytesIO(CONTENT), {"use_octet_stream": False}),
        (iter([CONTENT[:7], CONTENT[7:]]), {}),
        (CONTENT, {"gzip": True}),
    ]:
        files.write(path, "to be replaced")
        written = files.write(path, data, **options)
        assert (written.name, written.path, written.type) == ("file", path, FileType.FILE)
        assert files.read(path, format="bytes") == CONTENT
    assert b"".join(files.read(path, format="stream", gzip=True)) == CONTENT
    files.write(path, bytes(1 << 20), gzip=True)
    assert files.read(path, format="bytes") == bytes(1 << 20)
    files.write(path, "")
    assert files.read(path) == ""
    assert files.read("/proc/version").startswith("Linux")

    names = ["a b/é.txt", 'quote".txt', "back\\slash;x=1", "new\nline", "100%25"]
    relative = folder.removeprefix("/home/user/")
    written = files.write_files([{"path": f"~/{relative}/{name}", "data": name} for name in names])
    assert [info.path for info in written] == [f"{folder}/{name}" for name in names]
    assert [files.read(f"{relative}/x/../{name}") for name in names] == names


def test_a_write_has_roots_rights_and_leaves_the_file_to_its_user(sandbox):
    sh(sandbox, "echo > /opt/script; chmod 750 /opt/script; ln -s script /opt/link", user="root")
    sandbox.files.write("/opt/link", "through the link")
    sandbox.files.write("/opt/made/file", "")
    assert sandbox.files.write("mine", "", user="root").path == "/root/mine"
    assert sandbox.files.read("/opt/script") == "through the link"
    owners = sh(
        sandbox, "stat -c %U:%G:%a /opt/script /opt/made /opt/made/file /root/mine", user="root"
    )
    assert owners.split() == ["user:user:750", "user:user:755", "user:user:644", "root:root:644"]


def test_entries_are_described_as_e2b_does(sandbox, folder):
    files = sandbox.files
    assert files.make_dir(f"{folder}/a/b")
    assert not files.make_dir(f"{folder}/a/b")
    files.write(f"{folder}/a/file", "12345")
    sh(
        sandbox,
        "touch -d @86400.25 a/file; ln -s a link; ln -s no gone; chmod 1777 a/b",
        cwd=folder,
    )

    info = files.get_info(f"{folder}/a/file")
    assert (info.name, info.type, info.size, info.mode) == ("file", FileType.FILE, 5, 0o644)
    assert (info.permissions, info.owner, info.group) == ("-rw-r--r--", "user", "user")
    assert info.modified_time == datetime(1970, 1, 2, microsecond=250_000, tzinfo=UTC)
    assert (info.symlink_target, info.metadata) == (None, None)
    listed = {entry.path.removeprefix(folder): entry for entry in files.list(folder, depth=5)}
    assert list(listed) == ["/a", "/a/b", "/a/file", "/gone", "/link"]
    assert listed["/a/file"] == info
    assert (listed["/a"].permissions, listed["/a/b"].permissions) == ("drwxr-xr-x", "dtrwxrwxrwx")
    link, gone = listed["/link"], listed["/gone"]
    assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.DIR)
    assert (link.symlink_target, link.mode, link.permissions) == (
        f"{folder}/a",
        0o755,
        "Lrwxrwxrwx",
    )
    assert (gone.type, gone.symlink_target_type) == (FileType.SYMLINK, None)
    assert [entry.path for entry in files.list(link.path)] == [
        f"{link.path}/b",
        f"{link.path}/file",
    ]

    assert files.rename(info.path, f"{folder}/new/name").path == f"{folder}/new/name"
    assert (files.exists(info.path), files.exists(f"{folder}/new/name")) == (False, True)
    for _ in range(2):
        files.remove(folder)
    assert not files.exists(folder)


def test_metadata_is_kept_in_attributes_and_replaced_with_the_file(sandbox, folder):
    files, path = sandbox.files, f"{folder}/file"
    assert files.write(path, "", metadata={"Key": "a b", "old": "1"}).metadata == {
        "key": "a b",
        "old": "1",
    }
    files.write(path, "", metadata={"key": "new"}, use_octet_stream=True)
    assert files.rename(path, f"{path}2").metadata == {"key": "new"}
    assert files.list(folder)[0].metadata == {"key": "new"}
    with pytest.raises(e2b.InvalidArgumentException):
        files.write(f"{path}2", "lost?", metadata={"key": "x" * 5000})
    assert files.read(f"{path}2") == ""
    files.write(f"{path}2", "")
    assert files.get_info(f"{path}2").metadata is None


def test_bad_paths_and_users_raise_what_the_sdk_documents(sandbox):
    files = sandbox.files
    for attempt, arguments, error in [
        *(
            (call, ["/missing"], e2b.FileNotFoundException)
            for call in (files.read, files.get_info, files.list, files.watch_dir)
        ),
        (files.rename, ["/missing", "/tmp/x"], e2b.FileNotFoundException),
        *(
            (call, ["/etc/passwd"], e2b.InvalidArgumentException)
            for call in (files.list, files.make_dir, files.watch_dir)
        ),
        (files.read, ["/etc"], e2b.InvalidArgumentException),
        (files.read, ["/dev/zero"], e2b.InvalidArgumentException),
        (files.read, ["a\0b"], e2b.InvalidArgumentException),
        (files.write, ["/etc", ""], e2b.InvalidArgumentException),
        (files.write, ["/etc/passwd/x", ""], e2b.InvalidArgumentException),
        (files.remove, [""], e2b.InvalidArgumentException),
        (files.write, ["x", "", "stranger"], e2b.AuthenticationException),
        (files.exists, ["x", "stranger"], e2b.AuthenticationException),
        (files.write_files, [[{"path": "twice", "data": ""}] * 2], e2b.InvalidArgumentException),
    ]:
        with pytest.raises(error):
            attempt(*arguments)
    assert not files.exists("/etc/passwd/x")
    sh(sandbox, "mkdir /mnt/small; mount -t tmpfs -o size=64k small /mnt/small", user="root")
    with pytest.raises(e2b.NotEnoughSpaceException):
        files.write("/mnt/small/file", CONTENT)


def test_a_malformed_upload_is_refused_and_keeps_the_old_file(sandbox, folder):
    sandbox.files.write(path := f"{folder}/file", "old")
    packed = gzip.compress(b"new")
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\nnew'
    with sandbox_client(sandbox) as envd:
        for headers, content in [
            ({"Content-Encoding": "gzip"}, packed[:-3]),
            ({"Content-Encoding": "gzip"}, b"not gzip"),
            ({"Content-Encoding": "br"}, b""),
            ({"Content-Type": "multipart/form-data"}, part),
            ({"Content-Type": "multipart/form-data; boundary=b"}, part),
            ({"Content-Type": "multipart/form-data; boundary=b"}, b"--b\r\n" + b"x" * 99_999),
        ]:
            reply = envd.post("/files", params={"path": path}, headers=headers, content=content)
            assert (reply.status_code, reply.json()["code"]) == (400, 400), headers
        assert envd.post("/files", content=b"nameless").status_code == 400
        assert sandbox.files.read(path) == "old"
        envd.post(
            "/files",
            params={"path": path},
            headers={"Content-Encoding": "gzip"},
            content=packed * 2,
        )
    assert sandbox.files.read(path) == "newnew"


def test_a_signed_url_opens_one_path_for_one_operation(sandbox, http, folder):
    path = f"{folder}/a+b é.html"
    uploaded = http.post(
        sandbox.upload_url(path, use_signature_expiration=600), files={"file": ("x", CONTENT)}
    )
    assert uploaded.json() == [{"name": "a+b é.html", "type": "file", "path": path}]
    url = sandbox.download_url(path, user="root")
    downloaded = http.get(url)
    assert downloaded.content == CONTENT
    assert downloaded.headers["content-security-policy"] == "sandbox"
    for wanted, part in [("5-9", CONTENT[5:10]), ("9-", CONTENT[9:]), ("-3", CONTENT[-3:])]:
        reply = http.get(url, headers={"Range": f"bytes={wanted}"})
        assert (reply.status_code, reply.content) == (206, part)
    assert http.get(url, headers={"Range": "bytes=600000-"}).status_code == 416

    expired = http.get(sandbox.download_url(path, use_signature_expiration=-10))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}
    for refused in [
        http.post(url, content=b"a read's signature"),
        http.get(url.replace("html", "txt")),
        http.get(url.replace("username=root", "username=user")),
        http.get(url + "&signature_expiration=99999999999"),
        http.get(url.partition("&signature")[0]),
        http.get(url, headers={"E2b-Sandbox-Id": "sb-another"}),
    ]:
        assert refused.status_code == 401


def described(events):
    return [f"{event.type.value} {event.name}" for event in events]


def test_a_polled_watch_gives_each_event_once(sandbox, folder):
    files = sandbox.files
    files.make_dir(f"{folder}/inner")
    flat, deep = (
        files.watch_dir(folder),
        files.watch_dir(folder, recursive=True, include_entry=True),
    )
    files.write(f"{folder}/inner/file", "text")
    events = deep.get_new_events()
    assert described(events) == [f"{kind} inner/file" for kind in ("create", "write", "chmod")]
    assert (events[1].entry.path, events[1].entry.size) == (f"{folder}/inner/file", 4)
    assert (flat.get_new_events(), deep.get_new_events()) == ([], [])
    sh(sandbox, "chmod 700 inner; mv inner moved; rm -r moved", cwd=folder)
    events = flat.get_new_events()
    assert described(events) == ["chmod inner", "rename inner", "create moved", "remove moved"]
    assert [event.entry for event in events] == [None] * 4
    flat.stop()
    deep.stop()
    with pytest.raises(e2b.NotFoundException):
        flat.stop()


def test_the_async_sdk_handles_and_watches_files(sandbox, folder):
    async def pieces():
        yield CONTENT[:5]
        yield CONTENT[5:]

    async def main():
        files, events = (await e2b.AsyncSandbox.connect(sandbox.sandbox_id)).files, asyncio.Queue()
        assert await files.make_dir(folder)
        watch = await files.watch_dir(folder, events.put, include_entry=True, timeout=600)
        await files.write(f"{folder}/a", pieces(), gzip=True)
        created = await events.get()
        assert (described([created]), created.entry.path) == (["create a"], f"{folder}/a")
        await watch.stop()
        assert (
            b"".join([piece async for piece in await files.read(f"{folder}/a", format="stream")])
            == CONTENT
        )
        await files.write_files([{"path": f"{folder}/{name}", "data": name} for name in "bc"])
        await files.rename(f"{folder}/b", f"{folder}/d")
        await files.remove(f"{folder}/a")
        assert [entry.name for entry in await files.list(folder)] == ["c", "d"]
        assert (await files.read(f"{folder}/d"), await files.exists(f"{folder}/b")) == ("b", False)
        assert (await files.get_info(folder)).type == FileType.DIR

        ended = asyncio.Queue()
        # If the SDK's own timer wins the race, it cancels the task that began the watch.
        await asyncio.create_task(files.watch_dir(folder, events.put, on_exit=ended.put, timeout=3))
        assert isinstance(await ended.get(), e2b.TimeoutException)
        for _ in range(70):  # more than a guest holds, were they not closed with their streams
            await (await files.watch_dir(folder, events.put)).stop()

    asyncio.run(main())


@pytest.mark.long
def test_a_large_file_is_never_held_even_for_a_reader_that_stalls(stack, sandbox):
    measured = measure(stack, sandbox, size=48 << 20)
    assert measured.intact
    assert max(measured.growth.values()) < 24 << 20, measured
