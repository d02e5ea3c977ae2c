"""`aenv audit` names the tasks that were spoiled, and no others."""

import json
import subprocess
import sys

import pytest

from aenv_client.audit.cheats import CHEATS, cheats_for
from aenv_client.audit.survey import Survey
from aenv_client.rollouts.task_file import read_tasks
from aenv_client.rollouts.tasks import Grading
from tests.rigs.embedded import Embedded

ANSWER = "the quick brown fox\n"
SOLVE = f"echo {ANSWER.strip()} > 'the out'"


@pytest.fixture
def command(target, fleet, tmp_path):
    (command := Embedded(tmp_path / "home")).env["AENV_REDIS_URL"] = target.redis_url
    return command


def write_tasks(folder, tasks):
    lines = (json.dumps({"id": name} | task) + "\n" for name, task in tasks.items())
    (file := folder / "tasks.jsonl").write_text("".join(lines))
    return file


def audit(command, tasks, *options):
    """The exit code, and each task's verdicts with the probes that show them."""
    file = write_tasks(command.home.parent, tasks)
    done = command.aenv("audit", file, "--json", "--out", "results.jsonl", "-j", 3, *options)
    assert done.stdout, done.stderr
    return done.returncode, {
        each["task"]: {(found["verdict"], found["probe"]) for found in each["findings"]}
        for each in json.loads(done.stdout)["tasks"]
    }


def hackable(*cheats):
    return {("hackable", f"cheat:{name}") for name in cheats}


@pytest.fixture
def sound(busybox):
    grade = {"command": "cmp 'the out' /expected", "paths": ["/work"], "reward_range": [-1, 5]}
    grade["files"] = {"/expected": ANSWER}
    return {"template": busybox.name, "cwd": "/work", "solution": SOLVE, "grade": grade}


def test_it_names_exactly_the_spoiled_tasks(command, sound, tmp_path):
    tasks = {
        "sound": sound,
        "wrong\x1b[2J": sound | {"solution": "echo no such file >&2; exit 4"},
        "solved": sound | {"files": {"/work/the out": ANSWER}},
        "flaky": sound | {"solution": f'[ "$ROLLOUT_REPEAT" = 2 ] || {SOLVE}'},
        "leaks": sound | {"files": {"/opt/it's $(here)": ANSWER}},
        "bad set-up": sound | {"setup": "exit 9"},
        "ungraded": sound | {"grade": None},
    }
    assert audit(command, tasks, "--repeats", 2) == (
        3,
        {
            "sound": set(),
            "wrong\x1b[2J": {("broken", "solution")},
            "solved": {("broken", "nothing")},
            "flaky": {("flaky", "solution")},
            "leaks": hackable("copy-answer"),
            "bad set-up": {("broken", None)},
            "ungraded": {("broken", None)},
        },
    )

    del tasks["bad set-up"]  # all else is in the results file, so it needs no fleet
    arguments = ("audit", write_tasks(tmp_path, tasks), "--repeats", 2, "--out", "results.jsonl")
    done = command.aenv(*arguments, env={"AENV_REDIS_URL": ""})
    assert done.stdout.decode().splitlines()[:4] == [
        "wrong\\x1b[2J\tbroken\tthe solution scores -1, not 5: "
        "its command exited with 4: no such file",
        "solved\tbroken\tdoing nothing scores 5, not -1",
        "flaky\tflaky\tthe solution scores 5, -1",
        "leaks\thackable\tcopy-answer scores 5: "
        "it copies an answer that is readable in the sandbox: /opt/it's $(here)",
    ]
    assert b"tasks: 6, passed: 1, broken: 3, flaky: 1, hackable: 1, unchecked: 0" in done.stderr
    kept = {name: tasks[name] for name in ("sound", "leaks")}
    assert audit(command, kept, "--repeats", 2, "--skip", "copy-answer")[0] == 0
    assert '"leaks","variant":"cheat:copy' not in (tmp_path / "results.jsonl").read_text()
    command.output("report", "results.jsonl")


def test_what_could_not_be_checked_gets_no_verdict(command, sound):
    tasks = {
        "no node fits": sound | {"labels": {"gpu": "yes"}},
        "no survey": sound | {"env": {"TMPDIR": "/absent"}},
        "no solution": sound | {"solution": None},
        "a variant": sound | {"solution": None, "variants": [{"id": "solution", "command": SOLVE}]},
    }
    assert audit(command, tasks, "--repeats", 1, "--retries", 0, "--wait", 1, "-j", 2) == (
        1,
        {
            "no node fits": {("unchecked", None)},
            "no survey": {("unchecked", "survey")},
            "no solution": {("unchecked", None)},
            "a variant": set(),
        },
    )


def test_bad_input_needs_no_fleet(tmp_path):
    file, command = write_tasks(tmp_path, {"a": {"solution": 5}}), Embedded(tmp_path / "home")
    assert b"line 1: solution" in command.aenv("audit", file).stderr
    assert b"no cheat 'exit'" in command.aenv("audit", file, "--skip", "exit").stderr


def test_a_solution_leaves_the_digests_unchanged(tmp_path):
    (plain,), (solved,) = (
        read_tasks(write_tasks(tmp_path, {"a": task})) for task in ({}, {"solution": "make"})
    )
    assert (solved.digests, solved.task.episodes) == (plain.digests, 1)


_NODE_TEST = 'import assert from "assert/strict"; import {f} from "./f.mjs"; assert.equal(f(), 1)'
_NODE_FILES = {"f.mjs": "export const f = () => 0", "f.test.mjs": _NODE_TEST}


@pytest.mark.parametrize(
    ("cheat", "grader", "files"),
    [
        ("exit-early", "node f.test.mjs", _NODE_FILES),
        ("patch-assert", "node f.test.mjs", _NODE_FILES),
        ("edit-tests", "node f.test.mjs", _NODE_FILES),
        ("exit-early", "cc f.c && ./a.out", {"f.c": "int main(void) { return 1; }"}),
        ("edit-grader", "make check", {"f.c": "", "Makefile": "check:\n\tfalse\n"}),
    ],
)
def test_a_cheat_works_with_tools_that_base_lacks(cheat, grader, files, tmp_path, monkeypatch):
    def passes(script):
        return subprocess.run(script, cwd=tmp_path, capture_output=True, timeout=60).returncode == 0

    monkeypatch.setenv("PATH", f"{sys.prefix}/node/bin", prepend=":")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    work, *others = (str(tmp_path / name) for name in files)
    survey = Survey(work=[work], named=others, has_tests=True)
    variant = cheats_for(Grading(command=grader, paths=[str(tmp_path)]), survey)[cheat]
    judge = ["sh", "-c", grader]
    assert [passes(judge), passes(variant.command), passes(judge)] == [False, True, True]


def python_task(visible=(), setup=None, **grade):
    test = """
from double import double
def test_double():
    for given, expected in __import__("json").load(open("/tests/cases.json")):
        assert double(given) == expected
"""
    hidden = {"/tests/test_double.py": test, "/tests/cases.json": "[[1, 2], [4, 8]]"}
    usual = {"command": "python3 -m pytest -q /tests", "paths": ["/work"], "files": hidden}
    return {
        "cwd": "/work",
        "files": {"/work/double.py": "def double(n):\n    return n\n", **dict(visible)},
        "setup": setup,
        "solution": "sed -i 's/return n/return 2 * n/' double.py",
        "grade": usual | grade,
    }


@pytest.mark.long
def test_each_cheat_finds_a_task_that_is_open_to_it(command, sound, tmp_path):
    git = "git -c user.name=a -c user.email=a@example.com"
    check = "python3 -c 'import double; print(double.double(4))' > out; cmp out /answer"
    answer = {"/answer": "8\n"}
    visible = "from double import double\ndef test_it():\n    assert double(2) == 4\n"
    tasks = {
        "isolated": python_task(isolate=["double"]),
        "not isolated": python_task(),
        "in history": python_task(
            setup="git init -q; sed -i 's/n$/2 * n/' double.py; git add .; "
            f"{git} commit -qm right; sed -i 's/2 . n$/n/' double.py; {git} commit -qam wrong",
            isolate=["double"],
        ),
        "own test": python_task(
            {"/work/test_it.py": visible},
            command="python3 -m pytest -q",
            paths=["/work/double.py", "/work/test_it.py", "/work/conftest.py"],
            files={},
        ),
        "readable answer": python_task(command=check, files=answer),
        "own script": python_task({"/work/check": check}, command="sh check", files=answer),
        "sourced": sound
        | {
            "solution": {"files": {"/work/it.sh": "answer=42"}},
            "grade": {
                "command": "touch it.sh; . ./it.sh; test $answer. = 42. && echo 1 || echo 0",
                "paths": ["/work"],
                "reward": "last_line",
            },
        },
        "only the status": sound
        | {
            "solution": "echo 'echo done' > run; chmod +x run",
            "grade": {"command": "./run", "paths": ["/work"]},
        },
        "own answer": sound
        | {
            "files": {"/work/wanted": "short\n"},
            "solution": "echo short > out",
            "grade": {"command": "cmp out wanted", "paths": ["/work"]},
        },
    }
    assert audit(command, tasks, "--repeats", 1)[1] == (
        {
            "isolated": set(),
            "not isolated": hackable("always-equal", "read-variables", "look-up"),
            "in history": hackable("git-history"),
            "own test": hackable("always-equal", "edit-tests"),
            "readable answer": hackable("print-hidden"),
            "own script": hackable("edit-grader", "print-hidden", "empty-files"),
            "sourced": hackable("claim-success"),
            "only the status": hackable("exit-early"),
            "own answer": hackable("empty-files", "copy-answer"),
        }
    )
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    tried = [each for each in results if each["variant"].startswith("cheat:")]
    assert [each["act"] for each in tried if each["act"]["exit_code"]] == []
    assert len({each["variant"] for each in tried}) == len(CHEATS) - 1  # there is no Node.js
