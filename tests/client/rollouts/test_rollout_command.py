import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.rigs.embedded import Embedded
from tests.rigs.paths import CHECKOUT
from tests.rigs.waiting import eventually

EXAMPLE = CHECKOUT / "examples/rollout/tasks.jsonl"
CRASH = "echo 1 > /proc/sys/kernel/sysrq; echo c > /proc/sysrq-trigger"


@pytest.fixture
def command(target, fleet, tmp_path):
    (command := Embedded(tmp_path / "home")).env["AENV_REDIS_URL"] = target.redis_url
    return command


def write_tasks(folder, *tasks):
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))


def results_in(folder):
    lines = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    results = {(line["task"], line["variant"], line["repeat"]): line for line in lines}
    assert len(results) == len(lines)
    return results


def test_the_example_rewards_each_variant_rightly(command, tmp_path):
    summary = command.json("rollout", EXAMPLE, "--out", "results.jsonl")
    results = results_in(tmp_path)
    assert {key[:2]: result["reward"] for key, result in results.items()} == {
        ("slug", "words"): 2 / 3,
        ("slug", "accents"): 1,
        ("slug", "cheat"): 0,
        ("unique", "1"): 0,
        ("unique", "2"): 1,
    }
    assert (summary["episodes"], summary["mean_reward"]) == (5, 0.5333)
    collected = results["slug", "accents", 1]["files"]["/work/slug.py"]
    assert "unicodedata" in (tmp_path / collected).read_text()


def test_the_guests_failure_counts_in_the_mean(command, busybox, tmp_path):
    grade = {"command": "true", "paths": ["/work"], "reward_range": [-1, 3]}
    write_tasks(tmp_path, {"template": busybox.name, "variants": ["true", CRASH], "grade": grade})
    summary = command.json("rollout", "tasks.jsonl")
    assert (summary["graded"], summary["mean_reward"], summary["guest_errors"]) == (2, 1, 1)
    crashed = results_in(tmp_path)["1", "2", 1]
    assert (crashed["reward"], crashed["error"]["code"]) == (-1, "guest_crashed")

    as_first_released = results_in(tmp_path) | {("1", "2", 1): crashed | {"reward": None}}
    lines = (json.dumps(result) + "\n" for result in as_first_released.values())
    (tmp_path / "results.jsonl").write_text("".join(lines))
    assert command.json("rollout", "tasks.jsonl") == summary | {"from_earlier_runs": 2}


def test_a_kernel_that_the_work_crashes_after_a_score_was_printed_earns_nothing(
    command, busybox, tmp_path
):
    grade = {"command": "echo 1; sh /work/it", "paths": ["/work"], "reward": "last_line"}
    variants = [{"files": {"/work/it": script}} for script in ("true", CRASH)]
    write_tasks(tmp_path, {"template": busybox.name, "variants": variants, "grade": grade})
    done = command.aenv("rollout", "tasks.jsonl")
    assert [results_in(tmp_path)["1", variant, 1]["reward"] for variant in "12"] == [1, 0]
    assert (b"Kernel panic" in done.stderr, b"Call Trace" in done.stderr) == (True, False)


def test_an_interrupted_run_carries_on(command, fleet, busybox, tmp_path):
    task = {"id": "../é", "template": busybox.name, "collect": ["/made", "/absent"]}
    quick = "hostname | tee /made"
    write_tasks(tmp_path, task | {"variants": [quick, "sleep 600"]})
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [command.program, "rollout", "tasks.jsonl"],
        cwd=tmp_path,
        env=command.env | {"TERM": "xterm"},
        stderr=terminal,
    ) as first:
        os.close(terminal)
        try:
            shown = b""
            while b"1/2" not in shown:
                shown += os.read(screen, 1 << 16)
            assert b"another run is writing" in command.aenv("rollout", "tasks.jsonl").stderr
            eventually(lambda: len(fleet.sandboxes().get()) == 1)
        finally:
            first.send_signal(signal.SIGTERM)
            with suppress(OSError), os.fdopen(screen, "rb") as rest:
                rest.read()
    assert (first.returncode, fleet.sandboxes().get()) == (130, [])
    (kept,) = results_in(tmp_path).values()

    with (tmp_path / "results.jsonl").open("a") as torn:
        torn.write('{"format":1,"task":"..')
    write_tasks(tmp_path, task | {"variants": [quick, "echo $ROLLOUT_REPEAT"], "repeats": 2})
    assert command.json("rollout", "tasks.jsonl")["from_earlier_runs"] == 1
    results = results_in(tmp_path)
    assert (len(results), results["../é", "1", 1]) == (4, kept)
    assert results["../é", "2", 2]["act"]["stdout"] == "2\n"
    made = (tmp_path / kept["files"]["/made"]).resolve()
    assert made.is_relative_to(tmp_path / "results.jsonl.files")
    assert (made.read_text(), kept["files"]["/absent"]) == (kept["act"]["stdout"], None)


def test_a_bad_line_stops_all_and_a_bad_set_up_only_its_task(command, busybox, tmp_path):
    broken = {"template": busybox.name, "setup": "echo no such package >&2; exit 3"}
    write_tasks(tmp_path, broken, {"vcpu": 0})
    done = command.aenv("rollout", "tasks.jsonl")
    assert (done.returncode, b"line 2: vcpu" in done.stderr) == (1, True)
    assert not (tmp_path / "results.jsonl").exists()

    write_tasks(tmp_path, broken, {"template": busybox.name})
    done = command.aenv("rollout", "tasks.jsonl")
    assert (done.returncode, b"exited with 3: no such package" in done.stderr) == (1, True)
    errors = {key[0]: result["error"] for key, result in results_in(tmp_path).items()}
    assert (errors["1"]["blame"], errors["1"]["stage"], errors["2"]) == ("caller", "setup", None)
