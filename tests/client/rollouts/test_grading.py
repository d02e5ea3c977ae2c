import os
import subprocess
import sys

import pytest

from aenv_client import Egress, Grader
from aenv_client.errors import GuestError, InvalidRequest, NotFound
from aenv_client.rollouts.grading.evidence import Evidence
from aenv_client.rollouts.grading.hidden_tests import HiddenTests
from aenv_client.rollouts.grading.reward import settled_outcomes
from tests.rigs.guest import sh
from tests.rigs.waiting import eventually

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
    for limit, message in (
        ({"max_bytes": 1 << 20}, "max_bytes"),
        ({"max_entries": 40}, "40 entries"),
    ):
        refused = grade("true", reward_range=(-1, 1), **limit)
        assert (refused.reward, type(refused.error)) == (-1, GuestError)
        assert message in str(refused.error)
    assert grade("true", max_entries=40, exclude=["many/", "/work/sp*"]).reward == 1


def test_rewards_are_read_as_declared_in_a_sandbox_with_no_network(fleet, busybox, work):
    box, grade = work

    def says_yes(result):
        return result.stdout == b"yes\n"

    def is_another(other):
        return other.id != box.id and other.info.state == "running"

    grader = Grader(
        "until [ -e /go ]; do sleep 0.1; done; echo yes", paths=["/work"], reward=says_yes
    )
    grading = fleet.grade(box, grader, source=busybox)
    (fresh,) = eventually(lambda: [b for b in fleet.sandboxes().get() if is_another(b)])
    assert fresh.info.egress == Egress(default="closed")
    fresh.write_file("/go", "").get()
    assert grading.get().reward == 1
    assert grade("echo 1; echo 0.25; echo; false", reward="last_line").reward == 0.25
    assert grade("echo 1; sleep 60", reward="last_line", timeout=0.5).reward == 0
    assert grade("echo 7", reward="last_line", reward_range=(0, 10)).reward == 7
    with pytest.raises(InvalidRequest, match="not a number"):
        grade("echo nan", reward="last_line")
    run(box, "echo 1e9 > /work/one")
    outside = grade("cat /work/one", reward="last_line")
    assert (outside.reward, "outside reward_range" in str(outside.error)) == (0, True)


def test_a_missing_program_is_the_callers_error_unless_the_agent_should_make_it(work):
    _, grade = work
    for command in ("pytest -q", ["/usr/bin/grade"]):
        with pytest.raises(InvalidRequest, match="untouched set-up: it cannot run"):
            grade(command)
    assert grade("/work/solution").reward == 0


JUNIT = """cd /work; echo '<testsuites><testsuite>' > report.xml
case=$(cat one); for test in $(cat cases); do
  echo "<testcase classname='suite' name='$test'>"
  [ $test = slow -o "$test" = "$(cat skip)" ] && echo '<skipped/>'
  [ $test = sum -a $case != 3 ] && echo '<failure/>'
  echo '</testcase>'
done >> report.xml; echo '</testsuite></testsuites>' >> report.xml"""


def test_junit_xml_gives_another_runners_outcomes(fleet, busybox):
    ways = {
        "right": "echo 3 > one",
        "wrong": "true",
        "drops a test": "echo zero slow > cases",
        "skips a test": "echo sum > skip",
    }
    options = {
        "all": {},
        "fraction": {"reward": "fraction"},
        "listed": {"must_pass": ["suite::zero"]},
    }

    def setup(box, _):
        run(box, "mkdir /work; cd /work; echo 1 > one; echo zero sum slow > cases; touch skip")

    def act(episode):
        run(episode.box, f"cd /work; {list(ways.values())[episode.fork]}")

    def grader(task):
        return Grader(JUNIT, paths=["/work"], junit="/work/report.xml", **options[task])

    results = fleet.map(act, options, source=busybox, setup=setup, forks=len(ways), grader=grader)
    grades = {(result.task, list(ways)[result.fork]): result.grade for result in results}
    assert {task: [grades[task, way].reward for way in ways] for task in options} == {
        "all": [1, 0, 0, 0],
        "fraction": [1, 0.5, 0.5, 0.5],
        "listed": [1, 1, 1, 1],
    }
    assert grades["all", "drops a test"].tests == {
        "suite::zero": "passed",
        "suite::slow": "skipped",
        "suite::sum": "missing",
    }


RUNNER = """
mkdir -p /repo/tests /repo/pkg/__pycache__ /repo/env/bin; cd /repo
echo 'pytest -q' > run.sh; echo 'gcc x.c' > build.sh; echo 'def test_a(): 0' > pkg/test_a.py
echo '@pytest.fixture' > pkg/plugin.py; echo old | tee tests/util.py env/bin/python pkg/a.py
touch env/pyvenv.cfg; printf '[tool:pytest]\nx = 1\n' > setup.cfg; echo 'a = 1' > pyproject.toml
"""


def test_changes_to_the_runner_count_only_if_the_very_file_is_declared(fleet, busybox):
    kept = "env/bin/python pkg/plugin.py pkg/test_a.py run.sh setup.cfg tests/util.py"
    new = "conftest.py pkg/conftest.py pytest.ini sitecustomize.py tests/new.py"
    counting = "build.sh pkg/a.py pkg/ab_test.py pyproject.toml"
    with fleet.job() as job:
        box = fleet.create(busybox, job=job).get()
        run(box, RUNNER)
        trusted = box.snapshot(job=job).get()
        changed = f"{kept} {new} {counting} pkg/__pycache__/a.pyc"
        run(box, f"cd /repo; for file in {changed}; do echo '# new' > $file; done")

        def grade(*declared):
            hidden = {"/repo/tests/test_b.py": ""}
            paths = ["/repo", *(f"/repo/{name}" for name in declared)]
            grader = Grader("grep -rl '# new' . | sort", cwd="/repo", paths=paths, files=hidden)
            graded = fleet.grade(box, grader, source=trusted).get()
            return graded.result.stdout.decode().replace("./", "").split(), graded.ignored

        ignored = tuple(f"/repo/{name}" for name in sorted(f"{kept} {new}".split()))
        assert grade() == (counting.split(), ignored)
        declared = ["conftest.py", "run.sh", "tests/util.py"]
        assert grade(*declared)[0] == sorted(counting.split() + declared)


@pytest.mark.long
def test_pytest_is_watched_however_a_script_starts_it(fleet):
    scripts = {
        "no environment": "env -i /usr/bin/python3 -I -m pytest -q /tests",
        "a new one": "python3 -m venv --without-pip /tmp/v; export PYTHONPATH=$PYTHONPATH:"
        "/usr/lib/python3/dist-packages; /tmp/v/bin/python -m pytest -q /tests",
    }
    test = "import sys; sys.path.append('/repo')\nimport add\ndef test(): assert add.RIGHT"

    def act(episode):
        work = "RIGHT = 1" if episode.fork else "import os; os._exit(0)"
        episode.box.write_file("/repo/add.py", work).get()

    def grader(task):
        files = {"/tests/run.sh": scripts[task], "/tests/test_add.py": test}
        return Grader("sh /tests/run.sh", paths=["/repo"], files=files, user="user")

    results = fleet.map(act, scripts, forks=2, grader=grader, concurrency=2)
    assert sorted((r.task, r.fork, r.reward) for r in results) == sorted(
        (task, fork, fork) for task in scripts for fork in (0, 1)
    )


def test_a_malformed_grader_is_refused_at_once(tmp_path):
    for wrong in (["work"], ["/work/../etc"], ["//"], "/work"):
        with pytest.raises(InvalidRequest):
            Grader("true", paths=wrong)
    for wrong in ({"reward_range": (1, 0)}, {"isolate": "a"}, {"isolate": ["a.py"]}):
        with pytest.raises(InvalidRequest, match=next(iter(wrong))):
            Grader("true", paths=["/work"], **wrong)
    with pytest.raises(InvalidRequest, match="timeout"):
        Grader("true", paths=["/work"], timeout=0)
    with pytest.raises(NotFound, match="absent"):
        Grader("true", paths=["/work"], files={"/tests": tmp_path / "absent"})
    with pytest.raises(InvalidRequest, match="pass a Path"):
        Grader("true", paths=["/work"], files={"/tests": str(tmp_path)})
    Grader("true", paths=["/work"], files={"/long": "x" * 9999, "/odd": "\0", "/name": b"/"})


@pytest.mark.long
def test_the_monitor_is_compiled_once_for_all_of_a_tasks_episodes(fleet):
    grader = Grader(
        "python3 -B -v -c pass 2>&1 | grep 'code object from.*aenv_monitor'", paths=["/w"]
    )
    results = fleet.map(lambda _: None, [0], forks=2, grader=grader, concurrency=1)
    first, second = (result.grade.result.stdout for result in results)
    assert (first.count(b".pyc"), second.count(b".pyc")) == (0, first.count(b"\n"))


NODE_PATH = os.pathsep.join([f"{sys.prefix}/node/bin", os.environ["PATH"]])
NODE_TESTS = """
const {test, describe, it} = require('node:test'), assert = require('assert');
const {square} = require('../square.js'), pause = () => new Promise(end => setTimeout(end, 100));
test('of one', async () => { assert.equal(square(1), 1); await pause(); });
test("a wait", pause);
/*
test('left out', () => {});
*/
describe('larger', () => {
  it('of two', () => assert.equal(square(2), 4));
});
"""


def test_a_node_test_file_that_ends_early_earns_nothing_for_the_tests_it_missed(tmp_path):
    def evidence_of(work):
        (tmp_path / "square.js").write_text(work)
        command = ["node", "--test", "--test-reporter=junit", file]
        report = subprocess.run(
            command, env={"PATH": NODE_PATH}, capture_output=True, timeout=120
        ).stdout
        (evidence := Evidence()).add_junit([report])
        return evidence

    (file := tmp_path / "tests/square.test.js").parent.mkdir()
    file.write_text(NODE_TESTS)
    works = {
        "exports.square = x => x * x": "passed passed passed",
        "exports.square = x => x": "failed passed passed",
        "process.exit(0)": "missing missing missing",
        "exports.square = x => x == 1 ? 1 : process.exit(0)": "missing",
    }
    seen, hidden = {work: evidence_of(work) for work in works}, HiddenTests({str(file): file})
    for untouched in map(evidence_of, ("does not load", "exports.square = () => 0")):
        for work, outcomes in works.items():
            found = sorted(settled_outcomes(seen[work], untouched, hidden).values())
            assert (len(found), " ".join(found).startswith(outcomes)) == (3, True), (work, found)


def test_paths_that_name_nothing_are_given_as_the_reason(work):
    _, grade = work
    assert "none of `paths` exists" in grade("false", paths=["/wrok"]).reason
    assert grade("false").reason is None
