"""What a Dockerfile is taken to mean, and which changes to it miss the cache."""

import asyncio

import pytest

from aenv_broker.errors import ImageNotFound, InvalidRequest
from aenv_tasks.catalog import BuildRequest
from aenv_workers.boot_files.apt import debian_architecture
from aenv_workers.builds.archives import Context
from aenv_workers.builds.dockerfile.plan import make_plan
from aenv_workers.builds.steps import MakeFolder, step_key
from aenv_workers.store.formats import CommandDefaults, Filesystem, Image

IMAGE = Image(
    filesystem=Filesystem(layers=("bottom",), size=(99 << 20) + 4096),
    defaults=CommandDefaults(shell=(), env={"PATH": "/bin"}, user="root"),
    disk_bytes=1 << 30,
)


@pytest.fixture
def plan(tmp_path, tar):
    (context := tmp_path / "context.tar").write_bytes(tar({"a": b"", "b c": b""}))

    async def resolve(name):
        if name != "image:1":
            raise ImageNotFound(name)
        return IMAGE

    async def make(dockerfile, options):
        request = BuildRequest(name="t", upload_id="p", dockerfile=dockerfile, **options)
        async with Context.open(context) as files:
            return await make_plan(request, files, resolve)

    return lambda dockerfile, **options: asyncio.run(make(dockerfile, options))


@pytest.fixture
def steps(plan):
    def of(body, **options):
        stage = plan(f"FROM image:1\n{body}", **options).stages[-1]
        return [action.step for action in stage.actions if action.step]

    return of


def test_settings_become_the_defaults_and_args_do_not(plan):
    dockerfile = """
        FROM image:1
        ARG secret=1
        ENV a=1 b="x y" c=p\\ q PATH=/opt:$PATH
        ENV a=2 d=$a
        ENV old  two  "words" $a
        WORKDIR /one
        WORKDIR ../two/$b/
        USER ${who:-app}:staff
        SHELL ["/bin/bash", "-ec"]
    """
    env = {"PATH": "/opt:/bin", "a": "2", "b": "x y", "c": "p q", "d": "1", "old": "two  words 2"}
    assert plan(dockerfile).stages[0].scope.defaults == CommandDefaults(
        shell=("/bin/bash", "-ec"), env=env, user="app:staff", cwd="/two/x y"
    )


def test_the_scope_of_args(plan):
    dockerfile = """
        ARG tag=0 hidden=1 taken=$tag
        FROM --platform=$BUILDPLATFORM image:$tag AS first
        ARG taken TARGETARCH unset own=2 shadowed=arg
        ENV shadowed=env
        FROM first
        ARG given=default
        RUN x
    """
    planned = plan(dockerfile, args={"tag": "1", "given": "", "typo": "1", "no_proxy": "x"})
    run = planned.stages[-1].actions[-1].step
    assert dict(run.env) == {
        "PATH": "/bin",
        "TARGETARCH": debian_architecture(),
        "taken": "1",
        "own": "2",
        "shadowed": "env",
        "given": "",
    }
    assert (run.proxies, planned.unused_args) == ((("no_proxy", "x"),), ["typo"])


def test_only_the_stages_that_the_target_needs_are_planned(plan):
    dockerfile = """
        FROM image:1
        FROM missing AS unused
        FROM image:1 AS Middle
        COPY --from=later a a
        FROM image:1 AS later
        FROM middle
        COPY --from=0 a a
        COPY --from=image:1 a a
    """
    assert [s.name for s in plan(dockerfile).stages] == ["later", "middle", "stage-0", "stage-4"]
    assert [s.name for s in plan(dockerfile, target="MIDDLE").stages] == ["later", "middle"]
    with pytest.raises(ImageNotFound):
        plan(dockerfile, target="unused")
    with pytest.raises(InvalidRequest, match="no stage 'x'; it names unused, middle, later"):
        plan(dockerfile, target="x")


@pytest.mark.parametrize(
    ("body", "argv"),
    [
        ("RUN echo $a 'b'", ("/bin/sh", "-c", "echo $a 'b'")),
        ('RUN ["echo", "$a"]', ("echo", "$a")),
        ("RUN [ -f x ]", ("/bin/sh", "-c", "[ -f x ]")),
        ('SHELL ["bash", "-ec"]\nRUN --network=none x', ("bash", "-ec", "x")),
        ("RUN <<-E\n\ta $b\n\tc\nE", ("/bin/sh", "-c", "a $b\nc\n")),
        ("RUN cat <<'E' >f\na\nE", ("/bin/sh", "-c", "cat <<'E' >f\na\nE")),
        ("RUN <<E\n#!/bin/python\nE", ("/bin/sh", "-c", "/dev/pipes/E")),
    ],
)
def test_the_forms_of_run(steps, body, argv):
    assert [step.argv for step in steps(body)] == [argv]


def test_the_forms_of_copy(steps):
    folder, plain, array, inline = steps(
        """ENV x=a
        USER app
        WORKDIR /w
        COPY --link --chown=$x:1 --chmod=600 $x none* .
        ADD ["b c", "../d e"]
        COPY <<A <<"B" /etc/\n$x\nA\n$x\nB"""
    )
    assert folder == MakeFolder("/w", "app")
    assert (plain.patterns, plain.owner, plain.mode) == (("a", "none*"), "a:1", "600")
    assert (plain.destination, plain.into_folder, plain.unpacks) == ("/w", True, False)
    assert (array.destination, array.into_folder, array.unpacks) == ("/d e", False, True)
    assert (inline.patterns, inline.heredocs) == ((), (("A", "a\n"), ("B", "$x\n")))


def test_a_cache_inside_another_mount_is_mounted_over_it(plan):
    mounts = "--mount=type=cache,target=/src/out --mount=target=/src --mount=type=cache,dst=/srcs"
    [run] = plan(f"FROM image:1\nRUN {mounts} x").stages[0].actions
    binds = [(bind.target, bind.writable) for bind in run.step.binds]
    assert (binds, run.step.caches) == ([("/src", False), ("/src/out", True)], ("/srcs",))


def test_what_differs_from_docker_is_said(plan):
    dockerfile = "FROM image:1\nEXPOSE 80\nLABEL a=b\nONBUILD RUN <<E\nx\nE\n"
    *idle, run = plan(f"{dockerfile}RUN --mount=type=cache,target=c x").stages[0].actions
    assert [(a.step, "no effect" in a.note) for a in idle] == [(None, True)] * 3
    assert (run.step.caches, "without the cache" in run.note) == (("/c",), True)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("COPY absent /", "'absent' is not in the build's context"),
        ("COPY a", "needs a source and then a destination"),
        ("COPY $unset /", "is empty"),
        ("COPY [a /", "not closed"),
        ("COPY --parents a /", "COPY --parents is not supported"),
        ("COPY --chown a /", "needs a value"),
        ("COPY --chmod=999 a /", "neither like 755"),
        ("COPY --from=7 a /", "there is no stage 7"),
        ("COPY --from=me a /", "depends on itself"),
        ("ADD --from=me a /", "ADD --from is not supported"),
        ("COPY http://127.0.0.1/x /", "only ADD fetches"),
        ("ADD git@127.0.0.1:x.git /", "is a git repository"),
        ("ADD https://127.0.0.1/x.git#main /", "is a git repository"),
        ("ADD --checksum=md5:0 http://127.0.0.1/x /", "--checksum is sha256"),
        ("HEALTHCHECK curl localhost", "write HEALTHCHECK CMD"),
        ("HEALTHCHECK --interval=5 CMD x", "write a duration"),
        ("RUN --mount=type=secret,id=x y", "type=secret is not supported"),
        ("RUN --mount=source=nosuch,target=/x z", "nosuch"),
        ("RUN --mount=target=. z", "nothing can be mounted at /"),
        ("RUN --network=host x", "--network=host is not supported"),
        ("RUN []", "at least 1 item"),
        pytest.param("RUN " + "x" * 200_000, "too long", id="long"),
        ("ENV a", "NAME=VALUE"),
        ("ENV a=b c", "NAME=VALUE"),
        ("ENV =b", "cannot be a variable's name"),
        ("SHELL bash -c", "JSON array"),
        ("USER a b", "one word"),
        ("FROM image:1 AS me", "two stages"),
        ("FROM image:1 AS 1st", "cannot name a stage"),
        ("FROM image:1 me", "write FROM"),
        ("FROM $unset", "is empty"),
        ("FROM --platform=linux/s390x image:1", "not for linux/s390x"),
    ],
)
def test_a_fault_is_found_before_anything_boots(plan, line, fault):
    with pytest.raises(InvalidRequest, match=f"^Dockerfile line 2: .*{fault}"):
        plan(f"FROM image:1 AS me\n{line}")


def test_a_dockerfile_starts_with_from(plan):
    with pytest.raises(InvalidRequest, match="has no FROM"):
        plan("# nothing\nARG a")
    with pytest.raises(InvalidRequest, match="line 1: RUN cannot come before"):
        plan("RUN x\nFROM image:1")


def test_variables_cannot_grow_without_end(steps):
    with pytest.raises(InvalidRequest, match="expand to more than"):
        steps("ARG a=x\n" + "ARG a=$a$a\n" * 64)
    with pytest.raises(InvalidRequest, match="too long"):
        steps("ENV a=x\n" + "ENV a=$a$a\n" * 18)


def test_the_disk_is_the_callers_choice_above_a_minimum(plan):
    dockerfile = "FROM image:1 AS a\nFROM a"
    assert plan(dockerfile).stages[-1].disk_bytes == 1 << 30
    assert plan(dockerfile, disk_mb=100).stages[-1].disk_bytes == 100 << 20
    with pytest.raises(InvalidRequest, match="at least 100 MiB, not 99"):
        plan(dockerfile, disk_mb=99)


def test_a_key_covers_what_can_change_a_steps_result_and_no_more(steps):
    def key(body, parent=("a",), disk_bytes=1, **options):
        return step_key(parent, disk_bytes, steps(body, **options)[-1])

    same = [
        key("ENV a=1 b=2\nRUN x"),
        key("# moved\nLABEL c=d\nENV b=2\nARG a=1\nrun   x"),
        key("ENV a=1 b=2\nRUN x", args={"HTTP_PROXY": "p", "unused": "u"}),
    ]
    assert len(set(same)) == 1
    assert key("COPY a /b") == key("ENV a=1\nUSER u\nCOPY --link a b")
    settings = ("", "ENV a=1", "ARG a=2", "USER u", "WORKDIR /w", 'SHELL ["s"]', "ARG HTTP_PROXY")
    copies = ("COPY a b", "COPY a b/", "ADD a b", "COPY --chown=1 a b", "COPY --chmod=1 a b")
    different = [
        *(key(f"{setting}\nRUN x", args={"HTTP_PROXY": "p"}) for setting in settings),
        *map(key, (*copies, "RUN y", "RUN <<E\n#!a\nE", "RUN <<E\n#!b\nE")),
        key("RUN x", parent=("a", "b")),
        key("RUN x", disk_bytes=2),
    ]
    assert len(set(different)) == len(different)


def test_the_program_is_recorded_and_inherited_as_docker_does(plan):
    def program(body):
        base = (
            'FROM image:1 AS a\nENTRYPOINT ["e"]\nCMD c $x\nHEALTHCHECK --interval=1m30s CMD up\n'
        )
        return plan(f"{base}FROM a\n{body}").stages[-1].scope.program

    assert program("").argv() == ["e", "/bin/sh", "-c", "c $x"]
    assert program('ENTRYPOINT ["f"]').argv() == ["f"]
    assert program('CMD ["d"]\nENTRYPOINT ["f"]').argv() == ["f", "d"]
    assert program('ENTRYPOINT []\nCMD ["d"]').argv() == ["d"]
    check = program("").healthcheck
    assert (check.test, check.interval) == (("CMD-SHELL", "up"), 90)
    assert program('HEALTHCHECK CMD ["a", "b"]').healthcheck.test == ("CMD", "a", "b")
    assert program("HEALTHCHECK none").healthcheck.test == ("NONE",)
