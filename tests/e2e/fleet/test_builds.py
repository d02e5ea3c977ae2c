"""Dockerfiles built in real microVMs, and the sandboxes that start from them."""

import gzip
import hashlib
import json
import os
import random
import shutil
from itertools import count

import pytest

from aenv_client.errors import BuildFailed, InvalidRequest, NodeUnavailable, NotFound
from tests.rigs import oci
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

# Each test starts so, and all but the first find these steps in the cache.
BUSYBOX = """FROM scratch AS tools
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
"""
RANDOM = "cat /proc/sys/kernel/random/uuid"

_numbers = count()


class Build:
    def __init__(self, fleet, context, dockerfile, **options):
        self.name, self._fleet, self._pieces = f"built-{next(_numbers)}", fleet, []
        (path := context.parent / self.name).write_text(dockerfile)
        self.operation = fleet.build(
            context,
            name=self.name,
            dockerfile=path,
            on_log=self._pieces.append,
            **{"disk_mb": 256, **options},
        )

    @property
    def log(self):
        return "".join(self._pieces)

    def finish(self):
        self.operation.get()
        return self

    def start(self):
        return self._fleet.create(self.finish().name).get()

    def was_cached(self, step):
        return self.finish().log.partition(f"] {step}")[2].split("\n")[1] == "  cached"


@pytest.fixture
def context(tmp_path):
    (folder := tmp_path / "context").mkdir()
    shutil.copy(oci.busybox(), folder / "busybox")
    return folder


@pytest.fixture
def build(fleet, context):
    return lambda dockerfile, **options: Build(fleet, context, dockerfile, **options)


def output(box, *argv, **options):
    result = box.exec(list(argv), **options).get()
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


@pytest.mark.long_in_lab
def test_an_image_with_no_shell_is_built_and_runs(build):
    box = build(
        """FROM scratch
        COPY busybox /
        RUN ["/busybox", "touch", "/made"]
        ENV GREETING="hello there"
        USER 7:8
        WORKDIR /app/deep
        """
    ).start()
    assert output(box, "/busybox", "pwd") == "/app/deep"
    assert output(box, "/busybox", "id") == "uid=7 gid=8 groups=8"
    assert "GREETING=hello there" in output(box, "/busybox", "env")
    assert output(box, "/busybox", "stat", "-c%u:%g", "/made", "/app", ".") == "0:0\n7:8\n7:8"
    # Linux says so when it mounts a filesystem that was not left clean.
    assert "unchecked" not in output(box, "/busybox", "dmesg", user="root")

    # There is no /etc at all, and the first calls to name `user` race to make it.
    writes = [box.write_file(f"file{n}", b"x", user="user") for n in range(4)]
    assert output(box, "/busybox", "id", user="user").startswith("uid=1000(user) gid=1000(user)")
    for write in writes:
        write.get()
    assert output(box, "/busybox", "stat", "-c%U", "/home/user/file3") == "user"
    assert box.read_file("/etc/passwd").get() == b"user:x:1000:1000::/home/user:/bin/sh\n"
    with pytest.raises(InvalidRequest, match="no user 'other'"):
        box.exec(["/busybox", "id"], user="other").get()


@pytest.mark.long
@pytest.mark.only("qemu")
def test_files_arrive_as_docker_would_place_them(fleet, build, context):
    big = random.Random(1).randbytes(700_000)
    (context / "src/empty").mkdir(parents=True)
    (context / "src/big").write_bytes(big)
    (context / "src/big").chmod(0o751)
    os.utime(context / "src/big", (1234, 1234))
    (context / "src/link").symlink_to("big")
    (context / "src/é.secret").write_text("no")
    (context / "a b.txt").write_text("spaced")
    (context / ".dockerignore").write_text("**/*.secret")
    archive = oci.tar_of(
        oci.file("./deep/er/one", "1", mode=0o4755, uid=5, gid=6),
        oci.hardlink("two", "deep/er/one"),
        oci.hardlink("two", "two"),
        oci.file("../../escapee"),
    )
    (context / "files.tgz").write_bytes(gzip.compress(archive))
    built = build(
        BUSYBOX
        + """COPY <<passwd <<group /etc/
root:x:0:0::/:/bin/sh
app:x:1000:1002::/:/bin/sh
passwd
staff:x:1001:
group
ARG WORD=default
ADD files.tgz /out/
RUN <<SCRIPT
#!/bin/sh -e
mkdir /etc/sudoers.d /real /held
echo -n 'root:*:::::::' > /etc/shadow
ln -s /real /alias
mkfifo /out/pipe
echo $WORD > /out/word
setsid sh -c 'exec 3> /open; rm /open; sleep 999' &
SCRIPT
RUN ! ps | grep 'slee[p]' && mount -t tmpfs none /held && touch /held/x /dev/shm/x
RUN [ ! -e /held/x ] && [ ! -e /dev/shm/x ]

FROM missing AS unused

FROM tools
WORKDIR /app
COPY --chown=app src ./copy
COPY --chown=3:staff --chmod=600 *.txt src/link /alias/
COPY --from=tools /out /again
COPY --from=0 /o*/word /etc/passwd .
CMD ["nothing"]
""",
        args={"WORD": "given"},
    )
    box = built.start()
    assert fleet.template(built.name).get().info.cmd == ("nothing",)
    assert box.read_file("/app/copy/big").get() == big
    assert sh(box, "ls . copy | xargs") == ".: copy passwd word copy: big empty link"
    assert (
        sh(box, "stat -c '%a %u:%g %Y' copy/big; readlink copy/link") == "751 1000:1002 1234\nbig"
    )
    assert sh(box, "stat -c %u:%g . copy copy/link | xargs") == "0:0 1000:1002 1000:1002"
    assert sh(box, "cd /real; stat -c '%n %a %u:%g %s' *") == (
        "a b.txt 600 3:1001 6\nlink 600 3:1001 700000"
    )
    assert sh(box, "ls /again | xargs; cat word") == "deep escapee pipe two word\ngiven"
    assert sh(box, "stat -c '%a %u:%g %h %Y' /again/two") == f"4755 5:6 2 {oci.MTIME}"
    assert sh(box, "stat -c %F /again/pipe") == "fifo"

    assert sh(box, "id -u; id -g; echo $HOME", user="user") == "1002\n1002\n/home/user"
    assert sh(box, "cut -d: -f1 /etc/shadow; stat -c %a /etc/sudoers.d/user") == "root\nuser\n440"


@pytest.mark.only("qemu")
def test_a_build_on_base_keeps_its_links_and_the_copied_attributes(build, context):
    tool = oci.file("bin/tool", uid=9, xattrs={"user.k": b"v\xff"})
    (context / "root.tar").write_bytes(oci.tar_of(oci.folder("bin"), tool))
    dockerfile = """FROM base AS first
        ADD root.tar /
        RUN userdel --remove user && rm /etc/sudoers.d/user
        FROM first
        COPY --from=first /usr/bin/tool /
        USER user
        RUN sudo -n python3 -c 'import os; print(os.getuid(), os.getxattr("/tool", "user.k"))'
    """
    assert "\n0 b'v\\xff'\n" in build(dockerfile, disk_mb=None).finish().log


@pytest.mark.only("qemu")
@pytest.mark.long
def test_a_step_is_made_again_only_if_what_it_reads_has_changed(build, context):
    dockerfile = f"""{BUSYBOX}
        FROM tools AS maker
        COPY input /
        RUN head -c1 input > output && {RANDOM}
        FROM tools
        COPY --from=maker output /
        RUN cat output && {RANDOM}
    """
    steps = ("COPY input", "RUN head", "COPY --from", "RUN cat")

    def cached(**options):
        built = build(dockerfile, **options)
        return [built.was_cached(step) for step in steps]

    (context / "input").write_text("a1")
    assert cached() == [False] * 4
    os.utime(context / "input", (1, 1))
    (context / "unrelated").touch()
    assert cached() == [True] * 4
    (context / "input").write_text("a2")
    assert cached() == [False, False, True, True]
    assert not build(BUSYBOX, cache=False).was_cached("RUN")


@pytest.mark.only("qemu")
def test_output_streams_and_a_failing_step_says_where_and_why(build, fleet):
    built = build(
        f"{BUSYBOX}RUN echo $((6*7))nd; sleep 2; seq 100000; sleep 1; echo oops >&2; exit 3"
    )
    eventually(lambda: "42nd" in built.log or built.operation.ready())
    assert "\n100000\n" not in built.log
    with pytest.raises(BuildFailed, match=r"(?s)line 4: RUN echo.*exit code 3.*\noops") as failure:
        built.finish()
    assert len(str(failure.value)) < 5000
    assert set(map(str, range(1, 100001))) <= set(built.log.split())
    with pytest.raises(NotFound):
        fleet.template(built.name).get()


@pytest.mark.only("qemu")
def test_a_steps_log_is_whole_and_stays_text(build):
    step = r"exec > >(tee /log); printf '\033[2Jlast\r\n'"
    built = build(f"FROM base\nRUN {json.dumps(['bash', '-c', step])}", disk_mb=None).finish()
    assert "\n\\x1b[2Jlast\n" in built.log


@pytest.mark.long_in_lab
def test_a_fault_in_the_dockerfile_is_found_before_any_step_runs(build):
    built = build(f"{BUSYBOX}RUN true\nCOPY absent /")
    with pytest.raises(InvalidRequest, match="line 5: 'absent' is not in the build's context"):
        built.finish()
    assert "RUN" not in built.log


@pytest.mark.long
@pytest.mark.only("qemu")
def test_a_copy_that_does_not_fit_is_the_callers_fault(build, context):
    (context / "big").write_bytes(b"x" * (70 << 20))
    with pytest.raises(BuildFailed, match=r"line 2: COPY big /: .*full; raise the build's disk_mb"):
        build("FROM scratch\nCOPY big /", disk_mb=64).finish()


@pytest.mark.only("qemu")
def test_sixteen_callers_share_one_build(build):
    builds = [build(f"{BUSYBOX}RUN echo $((8+8)) callers") for _ in range(16)]
    assert sum(each.was_cached("RUN echo") for each in builds) == 15
    assert sum("16 callers" in each.log for each in builds) == 1


@pytest.mark.only("qemu")
@pytest.mark.long
def test_a_copy_that_was_cut_short_is_not_reused(build, context, target):
    def bytes_on_the_node():
        return int(target.sh('du -sx --block-size=1 "$NODE" || true').split()[0])

    big = random.Random(2).randbytes(1 << 20) * 128
    (context / "big").write_bytes(big)
    dockerfile = f"{BUSYBOX}RUN echo before\nCOPY big /\nRUN md5sum big"
    first = build(dockerfile)
    eventually(lambda: "] COPY big" in first.log, interval=0.01)
    before = bytes_on_the_node()
    eventually(lambda: bytes_on_the_node() > before + (8 << 20), interval=0.02)
    target.restart_worker()
    with pytest.raises(NodeUnavailable):
        first.finish()
    assert "] RUN md5sum" not in first.log

    second = build(dockerfile)
    assert (second.was_cached("RUN echo"), second.was_cached("COPY big")) == (True, False)
    assert hashlib.md5(big).hexdigest() in second.log


@pytest.mark.only("qemu")
@pytest.mark.long
def test_a_step_sees_its_mounts_and_leaves_nothing_of_them(build, context):
    (context / "needs.txt").write_text("first\n")
    dockerfile = f"""{BUSYBOX}
        FROM tools
        COPY needs.txt /etc/hostname
        RUN --mount=source=needs.txt,target=/deep/er/needs --mount=type=tmpfs,target=/work \\
            --mount=type=bind,from=tools,source=/bin,target=/other,rw \\
            cp /deep/er/needs /seen && ! touch /deep/er/needs && rm /other/ls && touch /work/a
    """
    box = build(dockerfile).start()
    assert output(box, "cat", "/seen") == "first"
    assert not {"deep", "work", "other"} & {*output(box, "ls", "/").split()}
    (context / "unrelated").write_text("x")
    assert build(dockerfile).finish().log.count("  cached") == 4
