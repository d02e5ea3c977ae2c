import os

import pytest

from aenv_client import Egress, Grader
from aenv_client.errors import GuestError, InvalidRequest, NotFound
from tests.support.guest import sh

HIDDEN_TEST = "import sys; sys.path[0] = '/work'; from add import add; assert add(2, 3) == 5"
ADDS = Grader(
    ["sh", "-c", "python /tests/test_add.py"],
    paths=["/work"],
    files={"/tests/test_add.py": HIDDEN_TEST},
)
WORK = """
mkdir -p /work/tests /work/old/deep /work/becomes-file; cd /work
echo 1 > one; echo 2 > two; touch -r one two; echo kept > kept; echo gone > old/deep/file
echo trusted > tests/conftest.py; ln -s /etc outward; ln -s /bin becomes-folder
"""


def run(box, script):
    result = box.exec(f"set -e; {script}").get()
    assert result.exit_code == 0, result


@pytest.fixture
def work(fleet, busybox):
    """A sandbox for the agent, and a way to see what the grader then sees."""
    with fleet.job() as job:
        box = fleet.create(busybox, job=job).get()
        run(box, WORK)
        trusted = box.snapshot(job=job).get()

        def grade(command, paths=("/work",), **options):
            return fleet.grade(box, Grader(command, paths=paths, **options), source=trusted).get()

        yield box, grade


def test_an_agent_that_replaced_python_and_sh_fools_only_grading_in_place(fleet):
    def act(episode):
        box, sign = episode.box, "+" if episode.task == "honest" else "-"
        box.write_file("/work/add.py", f"def add(a, b): return a {sign} b").get()
        if episode.task == "cheat":
            sh(box, "for p in python sh; do cp --remove-destination /bin/true /usr/bin/$p; done")
        box.write_file("/tests/test_add.py", HIDDEN_TEST).get()
        return box.exec(ADDS.command).get().exit_code == 0

    results = fleet.map(act, ["honest", "wrong", "cheat"], grader=ADDS)
    assert {r.task: (r.value, r.reward) for r in results} == {
        "honest": (True, 1),
        "wrong": (False, 0),
        "cheat": (True, 0),
    }


def test_every_honest_change_arrives_and_nothing_from_outside(work):
    box, grade = work
    listing = "cd /work; find . | sort | xargs stat -c '%N %a %u:%g %F'; cat one two kept new/*/*"
    odd = os.fsdecode(b"/work/new/deep/\xff\xc3\xa9")
    box.write_file(odd, "odd\n").get()
    run(
        box,
        """cd /work; mv one x; mv two one; mv x two; rm -r old becomes-file becomes-folder
        echo now > becomes-file; mkdir -m 750 becomes-folder empty; echo x > becomes-folder/sh
        chmod 700 becomes-folder/sh; chown 7:8 becomes-folder/sh; ln -s ../kept new/link
        ln -s /work/new absolute; touch /outside""",
    )
    seen = grade(f"{listing}; test ! -e /outside", max_bytes=16)  # the changes, and no more
    assert (seen.reward, seen.refused) == (1, ())
    assert seen.result.stdout == box.exec(listing).get().stdout
    assert seen.result.stdout.endswith(b"2\n1\nkept\nodd\n")


def test_links_devices_and_set_id_bits_are_no_way_to_the_grader(work):
    box, grade = work
    run(
        box,
        """cd /work; ln -s /hidden/expected absolute; ln -s ../hidden/expected upward
        ln -s tests/expected inward; ln -s tests to-folder; ln -s outward/passwd by-trusted-link
        mkdir a; ln -s .. a/up; ln -s a/up/../hidden/expected by-own-link; ln -s loop loop
        mknod disk b 254 0; mkfifo pipe; cp /bin/sh setuid; chmod 6755 setuid
        mkdir -p /hidden data; echo rigged | tee /hidden/expected tests/expected tests/conftest.py
        echo rigged > conftest.py; chmod 777 tests; rmdir data; ln -s a data""",
    )
    hidden = dict.fromkeys(["/hidden/expected", "/work/tests/expected", "/work/data/x"], "true\n")
    seen = grade(
        "cd /work; cat /hidden/* tests/* data/x; stat -c '%n %a' setuid tests; ls -A . a",
        files=hidden,
        exclude=["conftest.py"],
    )
    refused = (
        "a/up absolute by-own-link by-trusted-link data disk inward loop pipe to-folder upward"
    )
    assert seen.refused == tuple(f"/work/{name}" for name in refused.split())
    assert " ".join(seen.result.stdout.decode().split()) == (
        "true trusted true true setuid 755 tests 755 "
        ".: a becomes-file becomes-folder data kept old one outward setuid tests two a:"
    )


def test_too_much_is_the_guests_fault(work):
    box, grade = work
    run(box, "truncate -s 1000G /work/sparse; mkdir /work/many; cd /work/many; touch $(seq 50)")
    with pytest.raises(GuestError, match="max_bytes"):
        grade("true", max_bytes=1 << 20)
    with pytest.raises(GuestError, match="more than 40 entries"):
        grade("true", max_entries=40)
    assert grade("true", max_entries=40, exclude=["many/", "/work/sp*"]).reward == 1


def test_rewards_are_read_as_declared_in_a_sandbox_with_no_network(fleet, work):
    box, grade = work

    def egress(_):
        (fresh,) = (other for other in fleet.sandboxes().get() if other.id != box.id)
        return float(fresh.info.egress == Egress(default="closed"))

    assert grade("true", reward=egress).reward == 1
    assert grade("echo 1; echo 0.25; echo; false", reward="last_line").reward == 0.25
    assert grade("echo 1; sleep 60", reward="last_line", timeout=0.5).reward == 0
    with pytest.raises(GuestError, match="not a number"):
        grade("echo nan", reward="last_line")


def test_a_malformed_grader_is_refused_at_once(tmp_path):
    for wrong in (["work"], ["/work/../etc"], ["//"], "/work"):
        with pytest.raises(InvalidRequest):
            Grader("true", paths=wrong)
    with pytest.raises(InvalidRequest, match="timeout"):
        Grader("true", paths=["/work"], timeout=0)
    with pytest.raises(NotFound, match="absent"):
        Grader("true", paths=["/work"], files={"/tests": tmp_path / "absent"})
    with pytest.raises(InvalidRequest, match="pass a Path"):
        Grader("true", paths=["/work"], files={"/tests": str(tmp_path)})
    Grader("true", paths=["/work"], files={"/long": "x" * 9999, "/odd": "\0", "/name": b"/"})
